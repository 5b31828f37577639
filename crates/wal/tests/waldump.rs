//! The reader agrees with `pg_waldump`, record for record.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use pgreel_testkit::process::Background;
use pgreel_testkit::{Corpus, Options, Postgres, newest_with, test_each_major, workloads};
use pgreel_wal::{Block, Lsn, PAGE_SIZE, Reader, Record};

/// A record's line in `pg_waldump`, up to its description.
fn record_line(record: &Record) -> String {
    let lsn = |lsn: Lsn| format!("{:X}/{:08X}", lsn.0 >> 32, lsn.0 as u32);
    let total = record.bytes().len();
    let images: usize = record.blocks().filter_map(|block| block.image).map(|image| image.bytes.len()).sum();
    format!(
        "rmgr: {:11} len (rec/tot): {:6}/{total:6}, tx: {:>10}, lsn: {}, prev {}",
        record.rmgr().to_string(),
        total - images,
        record.xid().to_string(),
        lsn(record.lsn()),
        lsn(record.prev()),
    )
}

/// A block reference's line in `pg_waldump --bkp-details`.
fn block_line(block: &Block) -> String {
    let fork = block.fork.name();
    let mut line = format!("\tblkref #{}: rel {} fork {fork} blk {}", block.id, block.rel, block.number);
    if let Some(image) = &block.image {
        let purpose = if image.apply { "" } else { " for WAL verification" };
        line += &format!(" (FPW{purpose}); hole: offset: {}, length: {}", image.hole.start, image.hole.len());
        if let Some(method) = image.compression {
            let saved = PAGE_SIZE - image.hole.len() - image.bytes.len();
            line +=
                &format!(", compression saved: {saved}, method: {}", format!("{method:?}").to_lowercase());
        }
    }
    line
}

/// Compares the two on a corpus, and shows each record to `inspect`.
fn compare(corpus: &Corpus, mut inspect: impl FnMut(&Record)) {
    let segments = corpus.segments();
    let mut waldump = corpus.postgres().command("pg_waldump");
    waldump.arg("--bkp-details").args([&segments[0], &segments[segments.len() - 1]]).stdout(Stdio::piped());
    let mut waldump = Background(waldump.spawn().unwrap());
    let mut lines = BufReader::new(waldump.0.stdout.take().unwrap())
        .split(b'\n')
        .map(|line| String::from_utf8_lossy(&line.unwrap()).into_owned())
        // A description can hold line breaks of its own.
        .filter(|line| line.starts_with("rmgr: ") || line.starts_with("\tblkref #"));

    let mut reader = Reader::new();
    for segment in &segments {
        let bytes = std::fs::read(segment).unwrap();
        let mut records = reader.feed(&bytes);
        while let Some(record) = records.next_record().unwrap() {
            let theirs = lines.next().unwrap_or_default();
            assert_eq!(record_line(&record), theirs.split(", desc: ").next().unwrap());
            for block in record.blocks() {
                assert_eq!(Some(block_line(&block)), lines.next(), "in {theirs}");
            }
            inspect(&record);
        }
    }
    assert_eq!(lines.next(), None, "pg_waldump found more");
    assert!(waldump.0.wait().unwrap().success());
}

fn agrees_on_the_regression_suite(postgres: &Postgres) {
    if postgres.lacks("pg_waldump") {
        return;
    }
    let (mut records, mut rmgrs) = (0, BTreeSet::new());
    compare(&Corpus::cached(&workloads::REGRESS, postgres, &Options::default()), |record| {
        records += 1;
        rmgrs.insert(record.rmgr().to_string());
    });
    assert!(records > 1_000_000 && rmgrs.len() >= 17, "the suite wrote only {records} records of {rmgrs:?}");
}
test_each_major!(agrees_on_the_regression_suite);

#[test]
fn agrees_on_compressed_images_in_small_segments() {
    let Some(postgres) = newest_with("pg_waldump") else { return };
    let options =
        Options { size: 1, segment_size_mb: 1, wal_compression: "pglz".into(), ..Options::default() };
    let mut compressed = 0;
    compare(&Corpus::cached(&workloads::BULK, &postgres, &options), |record| {
        compressed += record.blocks().filter_map(|block| block.image?.compression).count();
    });
    assert!(compressed > 100, "only {compressed} images were compressed");
}
