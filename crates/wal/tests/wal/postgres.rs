//! PostgreSQL accepts what the writer writes, and the writer can write what PostgreSQL does.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use pgreel_testkit::{Cluster, Postgres, Run, majors, scratch};
use pgreel_wal::typed::xlog;
use pgreel_wal::write::{Identity, Signedness, Writer};
use pgreel_wal::{Lsn, Major, Origin, PAGE_SIZE, Reader, Rmgr, Segment, Timestamp};

use crate::craft::*;

/// Saves `wal`, which begins at segment 1, and returns what `pg_waldump` says of the first `count` records.
fn dump(
    postgres: &Postgres,
    identity: Identity,
    wal: &[u8],
    count: usize,
    images: Option<&Path>,
) -> Vec<String> {
    let (dir, size) = (scratch(), identity.segment_size);
    for (number, bytes) in (1..).zip(wal.chunks(size.bytes() as usize)) {
        let name = Segment { timeline: identity.timeline, number }.name(size);
        let mut file = File::create(dir.path().join(name.to_string())).unwrap();
        file.write_all(bytes).and_then(|()| file.set_len(size.bytes())).unwrap();
    }
    let mut command = postgres.command("pg_waldump");
    command.arg("--path").arg(dir.path()).arg(format!("--start={}", size.start_of(1)));
    command
        .arg(format!("--limit={count}"))
        .args(images.map(|dir| format!("--save-fullpage={}", dir.display())));
    command.succeed().lines().filter(|line| line.starts_with("rmgr:")).map(str::to_owned).collect()
}

fn field<'a>(line: &'a str, name: &str) -> &'a str {
    line.split_once(name).unwrap().1.split(',').next().unwrap().trim()
}

fn lsns(lines: &[String]) -> Vec<Lsn> {
    lines.iter().map(|line| field(line, "lsn:").parse().unwrap()).collect()
}

fn majors_with_waldump() -> impl Iterator<Item = Postgres> {
    majors().into_iter().filter(|postgres| !postgres.lacks("pg_waldump"))
}

fn major(postgres: &Postgres) -> Major {
    postgres.major().try_into().unwrap()
}

#[test]
fn pg_waldump_reads_every_part() {
    for postgres in majors_with_waldump() {
        for segment_size in [MB, 1024 * MB] {
            let identity = identity(major(&postgres), segment_size);
            let mut writer = Writer::new(Vec::new(), identity, 1).with_pglz(Signedness::Unsigned);
            let random = &mut Random(postgres.major().into());
            let parts: Vec<_> = (0..300).map(|_| Parts::random(random)).collect();
            let written: Vec<_> = parts.iter().map(|parts| parts.append_to(&mut writer)).collect();
            // 15 cannot save images.
            let images = (postgres.major() >= 16).then(scratch);
            let images = images.as_ref().map(|dir| dir.path());
            let lines = dump(&postgres, identity, &writer.finish_page().unwrap(), parts.len(), images);

            assert_eq!(lsns(&lines), written);
            for (line, parts) in lines.iter().zip(&parts) {
                assert_eq!(field(line, "tx:"), parts.xid.to_string());
                assert_eq!(line.matches("blkref #").count(), parts.blocks.len());
                for block in &parts.blocks {
                    let found = field(line, &format!("blkref #{}:", block.id)).replace(" fork main", "");
                    let fork = format!(" fork {}", block.fork.name()).replace(" fork main", "");
                    let image = if block.image.is_some() { " FPW" } else { "" };
                    assert_eq!(found, format!("rel {}{fork} blk {}{image}", block.rel, block.number));
                }
            }
            if let Some(dir) = images {
                let mut saved: Vec<_> =
                    fs::read_dir(dir).unwrap().map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
                let blocks = parts.iter().flat_map(|parts| &parts.blocks);
                let mut pages: Vec<_> =
                    blocks.filter_map(|block| Some(block.image.as_ref()?.0.to_vec())).collect();
                saved.sort();
                pages.sort();
                assert!(saved == pages);
            }
        }
    }
}

#[test]
fn pg_waldump_follows_every_kind_of_boundary() {
    for postgres in majors_with_waldump() {
        let identity = identity(major(&postgres), MB);
        let (mut writer, mut written) = (Writer::new(Vec::new(), identity, 1), Vec::new());
        for boundary in [PAGE_SIZE, MB] {
            for gap in [8, 16, 24, 32] {
                written.extend(approach(&mut writer, boundary, gap));
                written.push(writer.append(&noop(b"cut")).unwrap());
                written.extend(approach(&mut writer, boundary, gap));
                written.push(writer.abandon(&noop(&[1; 30_000]), 1 + gap / 24, Timestamp(0)).unwrap().1);
                written.extend(approach(&mut writer, boundary, gap));
                written.push(writer.switch().unwrap());
            }
        }
        written.extend([writer.append(&noop(&vec![2; 3 * MB])).unwrap(), writer.switch().unwrap()]);
        assert!(lsns(&dump(&postgres, identity, &writer.finish().unwrap(), written.len(), None)) == written);
    }
}

#[test]
fn a_servers_segments_are_rebuilt_from_their_parts() {
    for postgres in majors() {
        let builder = Cluster::builder(&postgres).segment_size_mb(1).plain_archive();
        let cluster = builder.set("wal_compression", "pglz").set("wal_level", "logical").start();
        let before = cluster.archive_now();
        cluster.sql(
            "create table t as select n, md5(n::text) from generate_series(1, 10000) n;
             create index on t (md5);
             checkpoint;
             select pg_replication_origin_create('elsewhere'), pg_replication_origin_session_setup('elsewhere');
             begin; savepoint s; update t set n = -n where n % 50 = 0; commit;",
        );
        let last = cluster.archive_now();
        let names = pgreel_testkit::file_names(&cluster.archive_dir());
        let names = names.iter().filter(|&name| *name > before && *name <= last);
        let wal = names
            .map(|name| fs::read(cluster.archive_dir().join(name)).unwrap())
            .collect::<Vec<_>>()
            .concat();

        let origin = Origin::parse(&wal).unwrap();
        let prev = Reader::new().feed(&wal).next_record().unwrap().unwrap().prev();
        let first = origin.segment_size.number_of(origin.start);
        let mut writer = Writer::after(Vec::new(), origin.into(), first, prev).with_pglz(Signedness::NATIVE);
        let (mut reader, mut images, mut origins, mut top_xids) = (Reader::new(), 0, 0, 0);
        let mut records = reader.feed(&wal);
        while let Some(record) = records.next_record().unwrap() {
            let parts = Parts::of(&record);
            images += parts.blocks.iter().filter(|block| block.image.is_some()).count();
            origins += parts.origin.iter().count();
            top_xids += parts.top_xid.iter().count();
            let is_switch = (record.rmgr(), record.kind()) == (Rmgr::XLOG, xlog::SWITCH);
            let lsn = if is_switch { writer.switch().unwrap() } else { parts.append_to(&mut writer) };
            assert_eq!(lsn, record.lsn());
        }
        assert!(images > 100 && origins > 0 && top_xids > 0, "{images} {origins} {top_xids}");
        let rebuilt = writer.finish().unwrap();
        assert_eq!((rebuilt.len(), rebuilt.iter().zip(&wal).position(|(a, b)| a != b)), (wal.len(), None));
    }
}
