//! The files under `data/` were written by `initdb --data-checksums --wal-segsize=1`. The control files are cut
//! after their last field, and the page is the first of `pg_authid`.

use pgreel_datadir::page::{self, Page};
use pgreel_datadir::{
    BackupLabel, ClusterState, ControlError, ControlFile, LabelError, Layout, PROVEN, RelationPath, Release,
    Tablespace, tablespace_map,
};
use pgreel_wal::{Fork, Lsn, Major, RelFile, SegmentSize, Timeline};
use proptest::prelude::*;

const PAGE: &Page = include_bytes!("data/page");
const CONTROL_18: &[u8] = include_bytes!("data/pg_control-18");

#[test]
fn control_files_read_as_pg_controldata_reads_them() {
    for (bytes, major, system_id, checkpoint) in [
        (&include_bytes!("data/pg_control-15")[..], Major::V15, 7723182587963917309, 0x7D3E48),
        (include_bytes!("data/pg_control-16"), Major::V16, 7723182594032014365, 0x7C2DD8),
        (include_bytes!("data/pg_control-17"), Major::V17, 7723182598738871358, 0x83A518),
        (CONTROL_18, Major::V18, 7723182604317619296, 0x865D98),
        (include_bytes!("data/pg_control-19"), Major::V19, 7724603993766125205, 0x85D130),
    ] {
        let control = ControlFile::parse(bytes).unwrap();
        assert_eq!((control.major(), control.system_id()), (major, system_id));
        assert_eq!((control.checkpoint_lsn().0, control.checkpoint().redo.get()), (checkpoint, checkpoint));
        assert_eq!(control.state(), ClusterState::ShutDown);
        assert_eq!(control.segment_size().bytes(), 1 << 20);
        assert!(control.checksums_enabled());
        let locks = if major == Major::V19 { 128 } else { 64 };
        assert_eq!(control.limits().map(|(_, value)| value), [100, 8, 10, 0, locks]);
        assert_eq!(control.to_bytes()[..bytes.len()], *bytes);
    }
}

#[test]
fn foreign_and_damaged_control_files_are_refused_by_name() {
    let altered = |offset: usize, value: [u8; 4]| {
        let mut bytes = CONTROL_18.to_vec();
        bytes[offset..][..4].copy_from_slice(&value);
        bytes
    };
    let error = |bytes: &[u8]| ControlFile::parse(bytes).unwrap_err();
    assert_eq!(error(&CONTROL_18[..100]), ControlError::Short(100));
    assert_eq!(error(&altered(8, 1800u32.to_be_bytes())), ControlError::ByteOrder);
    assert!(matches!(error(&altered(8, 1900u32.to_le_bytes())), ControlError::Version { control: 1900, .. }));

    let mut large_pages = altered(216, 16384u32.to_le_bytes());
    assert_eq!(error(&large_pages), ControlError::Crc);
    let crc = pgreel_wal::crc32c(&large_pages[..292]);
    large_pages[292..].copy_from_slice(&crc.to_le_bytes());
    assert_eq!(error(&large_pages), ControlError::Setting { name: "the page size", found: 16384 });
}

#[test]
fn every_major_is_proven_in_the_releases_that_the_manual_names() {
    let majors: Vec<u32> = Major::ALL.iter().map(|&major| major.into()).collect();
    assert_eq!(majors, PROVEN.map(|minors| minors.major));

    let rows: String = PROVEN
        .iter()
        .map(|it| format!("| {0} | {0}.{1} | {0}.{2} |\n", it.major, it.oldest, it.newest))
        .collect();
    let table = format!("| Major | Oldest | Newest |\n|---|---|---|\n{rows}\n");
    assert!(include_str!("../../../docs/recovery.md").contains(&table), "docs/recovery.md must say\n{table}");
    let range = format!("PostgreSQL {} to {}", Major::OLDEST, Major::NEWEST);
    assert!(include_str!("../../../README.md").contains(&range), "README.md must say {range}");
}

#[test]
fn a_release_knows_whether_it_is_newer_than_the_proven_ones() {
    let newer = |version: &str| Release::parse(version).unwrap().newer_than_proven();
    for minors in PROVEN {
        let (major, minor) = (minors.major, minors.newest);
        assert_eq!(newer(&format!("{major}.0")), None);
        assert_eq!(newer(&format!("{major}.{minor} (Debian {major}.99-1)")), None);
        assert_eq!(newer(&format!("{major}.{}-custom", minor + 1)), Some(Release { major, minor }));
    }
    assert_eq!(newer("99.0").map(|proven| proven.major), Some(Major::NEWEST.into()));
    for beta in ["19beta1", "19rc1 (Debian 19~rc1-1.pgdg)", ""] {
        assert_eq!(Release::parse(beta), None);
    }
}

#[test]
fn a_page_verifies_only_unchanged_and_in_its_place() {
    assert!(page::verify(PAGE, 0));
    assert!(!page::verify(PAGE, 1));
    let mut changed = *PAGE;
    changed[8000] ^= 1;
    assert!(!page::verify(&changed, 0));
    page::set_checksum(&mut changed, 0);
    assert!(page::verify(&changed, 0));
}

#[test]
fn a_new_page_must_be_all_zeros() {
    let mut new = [0; 8192];
    page::set_checksum(&mut new, 5);
    assert!(page::verify(&new, 5));
    new[4000] = 1;
    assert!(!page::verify(&new, 5));
}

#[test]
fn relation_paths_are_told_from_other_files() {
    let layout = Layout { major: Major::V15, catalog_version: 202209061 };
    for (path, [tablespace, database, number], fork, segment) in [
        ("global/1260", [1664, 0, 1260], Fork::Main, 0),
        ("base/5/16384_vm", [1663, 5, 16384], Fork::Visibility, 0),
        ("pg_tblspc/77/PG_15_202209061/5/9_fsm.12", [77, 5, 9], Fork::FreeSpace, 12),
    ] {
        let expected = RelationPath { rel: RelFile { tablespace, database, number }, fork, segment };
        assert_eq!(RelationPath::parse(path, layout), Some(expected));
        assert_eq!(expected.format(layout), path);
    }
    for path in [
        "global/pg_control",
        "base/5/t3_16384",
        "base/5/016384",
        "base/5/16384.0",
        "base/5/16384.40000",
        "base/5/16384_x",
        "base/pgsql_tmp/1",
        "pg_tblspc/77/PG_16_202307071/5/9",
    ] {
        assert_eq!(RelationPath::parse(path, layout), None, "{path}");
    }
}

#[test]
fn labels_are_read_and_written() {
    let text = "START WAL LOCATION: 1/2000028 (file 0000000A0000000100000002)\nCHECKPOINT LOCATION: 1/2000080\n\
                BACKUP METHOD: streamed\nBACKUP FROM: standby\nLABEL: pgreel\nSTART TIMELINE: 10\n";
    let label = BackupLabel::parse(text.as_bytes()).unwrap();
    let (start, checkpoint) = (Lsn(0x1_0200_0028), Lsn(0x1_0200_0080));
    assert_eq!(label, BackupLabel { start, checkpoint, timeline: Timeline(10), from_standby: true });
    assert_eq!(label.format(SegmentSize::DEFAULT), text);

    let parse = |text: String| BackupLabel::parse(text.as_bytes());
    assert_eq!(parse(text.replace(": 10", ": 9")), Err(LabelError::Line("START TIMELINE")));
    assert_eq!(parse(format!("{text}INCREMENTAL FROM LSN: 0/1\n")), Err(LabelError::Incremental));
}

#[test]
fn tablespace_maps_escape_line_ends_and_backslashes() {
    let bytes = b"16384 /a b\\\\c\\\nd\n16385 /e\n";
    let tablespaces = [(16384, "/a b\\c\nd"), (16385, "/e")]
        .map(|(oid, location)| Tablespace { oid, location: location.into() });
    assert_eq!(tablespace_map::parse(bytes).unwrap(), tablespaces);
    assert_eq!(tablespace_map::format(&tablespaces), bytes);
    for bad in ["1 /a", "1\n", "1 \n", "x /a\n", "1 /a\n\\"] {
        assert!(tablespace_map::parse(bad.as_bytes()).is_err(), "{bad:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn the_vector_checksum_equals_the_plain_one(bytes in prop::collection::vec(any::<u8>(), 8192), block: u32) {
        let page: Page = bytes.try_into().unwrap();
        prop_assert_eq!(page::checksum(&page, block), page::checksum_plain(&page, block));
    }
}
