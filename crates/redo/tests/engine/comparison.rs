//! The comparison finds what it must, and passes over only what it says.

use pgreel_datadir::ControlFile;
use pgreel_redo::{Mismatch, compare};
use pgreel_wal::Fork;

use crate::fixture::{Backup, CONTENT, TABLE, control, page_with, path, rel};

/// What differs between two equal directories after `change`, which is given the native one first.
fn differences(minor: u32, change: impl FnOnce(&Backup, &Backup)) -> Vec<Mismatch> {
    let sides = [Backup::new(), Backup::new()];
    for side in &sides {
        side.write(ControlFile::PATH, 0, &control().to_bytes());
        side.put(TABLE, Fork::Main, 0, page_with([1; 4]));
        side.put(rel(5, 2), Fork::Init, 0, page_with([1; 4]));
        side.write("pg_xact/0000", 0, &[0x55; 8192]);
        side.write("pg_multixact/offsets/0000", 8, &[1; 4]);
    }
    change(&sides[0], &sides[1]);
    let comparison = compare(&sides[0].path(""), &sides[1].path(""), minor).unwrap();
    assert_eq!(comparison.different, comparison.differences.len() as u64);
    comparison.differences.into_iter().map(|difference| difference.mismatch).collect()
}

fn at(offset: usize) -> [Mismatch; 1] {
    [Mismatch::Contents { page: 0, offset }]
}

#[test]
fn any_changed_byte_length_or_file_is_a_difference() {
    assert_eq!(differences(6, |_, _| ()), []);
    assert_eq!(differences(6, |ours, _| ours.put(TABLE, Fork::Main, 0, page_with([2; 4]))), at(CONTENT));
    assert_eq!(differences(6, |ours, _| ours.write(&path(TABLE, Fork::Main, 0), 8, &[0, 0])), at(8));
    assert_eq!(differences(6, |ours, _| ours.put(rel(5, 2), Fork::Init, 0, page_with([2; 4]))), at(CONTENT));
    assert_eq!(
        differences(6, |ours, _| ours.put(TABLE, Fork::Visibility, 0, page_with([1; 4]))),
        at(CONTENT)
    );
    assert_eq!(differences(6, |ours, _| ours.write("pg_xact/0000", 9, &[0])), at(9));
    assert_eq!(differences(6, |ours, _| ours.write("pg_commit_ts/0000", 0, &[1; 8192])).len(), 2);
    assert_eq!(differences(6, |ours, _| ours.write("base/5/9", 0, &[])), [Mismatch::OnlyNative]);
    assert_eq!(differences(6, |_, theirs| theirs.write("pg_twophase/01", 0, &[1])), [Mismatch::OnlyStock]);
    assert_eq!(
        differences(6, |ours, _| ours.put(TABLE, Fork::Main, 1, [0; 8192])),
        [Mismatch::Length { native: 16384, stock: 8192 }]
    );
}

#[test]
fn hints_and_leftovers_are_no_difference() {
    let found = differences(6, |ours, theirs| {
        ours.put(TABLE, Fork::FreeSpace, 0, page_with([1; 4]));
        ours.put(TABLE, Fork::Visibility, 3, page_with([0; 4]));
        ours.put(rel(5, 2), Fork::Main, 0, page_with([1; 4]));
        ours.write("base/5/pg_internal.init", 0, &[1]);
        theirs.write(&path(TABLE, Fork::Main, 1), 0, &[]);
    });
    assert_eq!(found, []);
}

#[test]
fn an_exemption_holds_only_for_its_minors_and_its_bytes() {
    let offsets = "pg_multixact/offsets/0000";
    let with = |minor, offset| {
        differences(minor, |ours, theirs| {
            [ours, theirs].iter().for_each(|side| side.write(offsets, 8191, &[0]));
            ours.write(offsets, offset, &[2]);
        })
    };
    assert_eq!(with(1, 12), []);
    assert_eq!(with(2, 12), at(12));
    assert_eq!(with(1, 8), at(8));
    assert_eq!(with(1, 16), at(16));
}

#[test]
fn the_flag_of_a_gist_page_is_excused_for_older_minors_and_nothing_else_is() {
    let with = |minor, page_id: u16, flags: u8| {
        differences(minor, |ours, theirs| {
            for (side, flags) in [(ours, 0x01), (theirs, flags)] {
                let mut page = page_with([1; 4]);
                let header = pgreel_datadir::page::header_mut(&mut page);
                (header.upper, header.special) = (8176.into(), 8176.into());
                page[8188] = flags;
                page[8190..].copy_from_slice(&page_id.to_le_bytes());
                side.put(TABLE, Fork::Main, 0, page);
            }
        })
    };
    assert_eq!(with(6, 0xFF81, 0x05), []);
    assert_eq!(with(7, 0xFF81, 0x05), at(8188));
    assert_eq!(with(6, 0xFF81, 0x07), at(8188));
    assert_eq!(with(6, 0xFF80, 0x05), at(8188));
}
