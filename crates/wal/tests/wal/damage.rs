//! Damage ends reading at the right place, and never yields a record that was not written.

use pgreel_wal::layout::{LongPageHeader, PageHeader, RecordHeader};
use pgreel_wal::write::{Assembler, NewBlock, Signedness};
use pgreel_wal::{Lsn, Major, PAGE_SIZE, Problem, ReadError, Reader, RelFile};
use proptest::proptest;
use zerocopy::FromBytes;

use crate::craft::*;

/// Two segments in which a record crosses every page boundary, and the LSNs of the records.
fn sample() -> (Vec<u8>, Vec<Lsn>) {
    let (mut writer, mut lsns) = (writer(), Vec::new());
    for page in 0..130 {
        lsns.extend(approach(&mut writer, PAGE_SIZE, 200));
        lsns.push(writer.append(&noop(&[page; 400])).unwrap());
    }
    lsns.push(writer.switch().unwrap());
    (writer.finish().unwrap(), lsns)
}

/// Checks that reading yields exactly the records before `lsn` and stops there for good, and returns why.
#[track_caller]
fn stops_at(wal: &[u8], lsns: &[Lsn], lsn: Lsn) -> Problem {
    let mut reader = Reader::new();
    let (read, error) = scan(&mut reader, wal);
    assert_eq!(read, lsns[..lsns.partition_point(|&other| other < lsn)]);
    assert_eq!(scan(&mut reader, wal), (vec![], error.clone()));
    let error = error.expect("the damage is noticed");
    assert_eq!(error.lsn, lsn);
    error.problem
}

#[test]
fn each_field_of_a_record_is_checked() {
    type Damage = fn(&mut RecordHeader, &mut [u8]);
    let (wal, lsns) = sample();
    let cases: [(Damage, Problem); 9] = [
        (|header, _| header.len = 0.into(), Problem::Unwritten),
        (|header, _| header.len = 23.into(), Problem::Length(23)),
        (|header, _| header.len = u32::MAX.into(), Problem::Length(u32::MAX)),
        (|header, _| header.len -= 1, Problem::Crc),
        (|header, _| header.prev -= 8, Problem::BrokenChain),
        (|header, _| header.xid += 1, Problem::Crc),
        (|header, _| header.info ^= 0x60, Problem::Crc),
        (|header, _| header.crc ^= 1, Problem::Crc),
        (|_, body| body[100] ^= 1, Problem::Crc),
    ];
    for (damage, problem) in cases {
        let mut wal = wal.clone();
        let (header, body) = RecordHeader::mut_from_prefix(&mut wal[offset(lsns[2])..]).unwrap();
        damage(header, body);
        assert_eq!(stops_at(&wal, &lsns, lsns[2]), problem);
    }
}

#[test]
fn a_huge_length_holds_no_more_memory_than_the_page() {
    let (mut wal, lsns) = sample();
    RecordHeader::mut_from_prefix(&mut wal[offset(lsns[2])..]).unwrap().0.len = 1_000_000_000.into();
    assert!(matches!(stops_at(&wal, &lsns, lsns[2]), Problem::PageHeader(_)));
    let mut reader = Reader::new();
    scan(&mut reader, &wal);
    assert!(reader.unfinished().unwrap().1.len() < PAGE_SIZE);
}

#[test]
fn each_field_of_a_page_header_is_checked() {
    let (wal, lsns) = sample();
    let on_any_page: [fn(&mut LongPageHeader); 9] = [
        |header| header.page.magic = Major::V17.page_magic().into(),
        |header| header.page.flags ^= PageHeader::CONTINUES,
        |header| header.page.flags ^= PageHeader::LONG,
        |header| header.page.flags ^= PageHeader::OVERWRITES,
        |header| header.page.flags ^= 0x10,
        |header| header.page.timeline -= 1,
        // As in a recycled segment.
        |header| header.page.address -= MB as u64,
        |header| header.page.remaining += 8,
        |header| header.page.remaining -= 1,
    ];
    let on_a_first_page: [fn(&mut LongPageHeader); 3] = [
        |header| header.system_id += 1,
        |header| header.segment_size *= 2,
        |header| header.segment_size += 1,
    ];
    for (page, cases) in [(PAGE_SIZE, &on_any_page[..]), (MB, &on_any_page), (MB, &on_a_first_page)] {
        for damage in cases {
            let mut wal = wal.clone();
            damage(LongPageHeader::mut_from_prefix(&mut wal[page..]).unwrap().0);
            let problem = stops_at(&wal, &lsns, Lsn(START + page as u64 - 200));
            assert!(matches!(problem, Problem::PageHeader(_)), "{problem}");
        }
    }
}

#[test]
fn foreign_wal_is_refused_by_name() {
    let first_error = |damage: fn(&mut LongPageHeader)| {
        let mut writer = writer();
        writer.switch().unwrap();
        let mut wal = writer.finish_page().unwrap();
        damage(LongPageHeader::mut_from_prefix(&mut wal).unwrap().0);
        Reader::new().feed(&wal).next_record().unwrap_err().problem
    };
    assert_eq!(first_error(|header| header.page.magic = 0xD10D.into()), Problem::UnknownMagic(0xD10D));
    assert_eq!(first_error(|header| header.page_size = 16384.into()), Problem::UnknownPageSize(16384));
    assert_eq!(first_error(|header| *header = LongPageHeader::default()), Problem::Unwritten);
    assert!(matches!(first_error(|header| header.page.address += 8192), Problem::PageHeader(_)));
}

#[test]
fn lost_repeated_and_torn_pages_are_noticed() {
    let (wal, lsns) = sample();
    let (before, after) = wal.split_at(3 * PAGE_SIZE);
    let cut = Lsn(START + before.len() as u64 - 200);
    let stop = |rest: &[u8]| stops_at(&[before, rest].concat(), &lsns, cut);
    assert!(matches!(stop(&after[PAGE_SIZE..]), Problem::PageHeader(_)));
    assert!(matches!(stop(&wal[2 * PAGE_SIZE..]), Problem::PageHeader(_)));
    assert_eq!(stop(&[0; PAGE_SIZE]), Problem::Unwritten);
    assert_eq!(stop(&after[..PAGE_SIZE - 1]), Problem::PartialPage);
    assert_eq!(stop(&[&after[..100], &[0; PAGE_SIZE - 100]].concat()), Problem::Crc);
}

#[test]
fn a_lost_segment_is_noticed_after_a_switch() {
    let mut writer = writer();
    let lsns = [(); 3].map(|()| writer.switch().unwrap());
    let wal = writer.finish().unwrap();
    let problem = stops_at(&[&wal[..MB], &wal[2 * MB..]].concat(), &lsns, Lsn(START + MB as u64));
    assert!(matches!(problem, Problem::PageHeader(_)));
}

/// The error for a record whose body is `damage`d before it gets a good CRC. Whatever is accepted is walked.
fn read_sealed(record: &[u8], damage: impl FnOnce(&mut Vec<u8>)) -> Option<ReadError> {
    let (mut record, mut writer) = (record.to_vec(), writer());
    damage(&mut record);
    writer.append_bytes(&mut record).unwrap();
    let wal = writer.finish_page().unwrap();
    let mut reader = Reader::new();
    let mut records = reader.feed(&wal);
    let read = match records.next_record() {
        Ok(read) => read.unwrap(),
        Err(error) => return Some(error),
    };
    let mut payload = read.main_data().len();
    for block in read.blocks() {
        payload += block.data.len() + block.image.as_ref().map_or(0, |image| image.bytes.len());
        assert!(block.image.is_none_or(|image| image.hole.end <= PAGE_SIZE));
    }
    assert!(payload <= record.len() - RecordHeader::LEN);
    None
}

#[test]
fn parts_that_do_not_fit_are_refused_despite_a_good_crc() {
    let page = [0; PAGE_SIZE];
    let blocks = [
        NewBlock::new(1, RelFile::default(), 0).image(&page, 24..8000),
        NewBlock::new(2, RelFile::default(), 0),
    ];
    let record = Assembler::new().assemble(&noop(b"main").blocks(&blocks)).unwrap().to_vec();
    assert_eq!(read_sealed(&record, |_| ()), None);
    // The first block's header is at 24, its image's at 28, the second block's at 49 and the main data's at 57.
    for (what, at, byte) in [
        ("an unknown part", 24, 33),
        ("an unknown fork", 25, 0x14),
        ("data of no length", 25, 0x30),
        ("the same relation as no block", 25, 0x90),
        ("a length without data", 26, 1),
        ("an image longer than a page", 29, 0x21),
        ("a hole at the start", 30, 0),
        ("a hole past the end", 31, 0x10),
        ("a short image without a hole", 32, 0x02),
        ("two compression methods", 32, 0x0E),
        ("a repeated block", 49, 1),
        ("too much main data", 58, 5),
        ("too little main data", 58, 3),
    ] {
        let error = read_sealed(&record, |record| record[at] = byte);
        assert!(matches!(error, Some(ReadError { problem: Problem::Malformed(_), .. })), "{what}: {error:?}");
    }
    // Cut 6 or 14 bytes short, it is a valid record with fewer parts.
    for len in (RecordHeader::LEN + 1..record.len()).filter(|len| ![6, 14].contains(&(record.len() - len))) {
        assert!(read_sealed(&record, |record| record.truncate(len)).is_some(), "{len}");
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn random_damage_yields_only_records_that_were_written(seed: u64) {
        let (random, mut written) = (&mut Random(seed), Vec::new());
        let mut writer = writer().with_pglz(Signedness::Signed);
        while offset(writer.next_lsn()) < 4 * PAGE_SIZE {
            let parts = Parts::random(random);
            written.push((parts.append_to(&mut writer), parts));
        }
        let wal = writer.finish_page().unwrap();
        for _ in 0..50 {
            let (mut wal, mut reader) = (wal.clone(), Reader::new());
            // Headers are few, so half of the damage is aimed at them.
            let header = [offset(written[random.below(written.len())].0), (1 + random.below(3)) * PAGE_SIZE];
            let at = [random.below(wal.len()), header[random.below(2)] + random.below(24)][random.below(2)];
            match random.below(3) {
                0 => wal[at..].iter_mut().take(512).for_each(|byte| *byte = 0),
                1 => wal[at..].iter_mut().take(16).for_each(|byte| *byte = random.below(256) as u8),
                _ => wal[at..].iter_mut().take(1).for_each(|byte| *byte ^= 1 << random.below(8)),
            }
            let (mut records, mut expected) = (reader.feed(&wal), written.iter());
            while let Ok(Some(record)) = records.next_record() {
                assert!(expected.next() == Some(&(record.lsn(), Parts::of(&record))));
            }
            let whole = written.iter().skip(1).filter(|(next, _)| offset(*next) <= at).count();
            assert!(written.len() - expected.len() >= whole, "records before the damage are lost");
        }
    }

    #[test]
    fn any_body_with_a_good_crc_is_refused_or_can_be_walked(seed: u64) {
        let (random, mut writer) = (&mut Random(seed), writer().with_pglz(Signedness::Signed));
        Parts::random(random).append_to(&mut writer);
        let wal = writer.finish_page().unwrap();
        let record = Reader::new().feed(&wal).next_record().unwrap().unwrap().bytes().to_vec();
        for at in RecordHeader::LEN..record.len().min(90) {
            let error = read_sealed(&record, |record| record[at] ^= 1 << random.below(8));
            assert!(error.is_none_or(|error| matches!(error.problem, Problem::Malformed(_))));
        }
    }
}
