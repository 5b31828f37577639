//! What is written is read back.

use std::io::{self, Write};

use pgreel_wal::layout::PageHeader;
use pgreel_wal::write::{Assembler, Framer, NewBlock, Signedness, WriteError, Writer};
use pgreel_wal::{Compression, Crc32c, Lsn, Major, PAGE_SIZE, Problem, Reader, RelFile, Timeline, crc32c};
use proptest::proptest;
use zerocopy::FromBytes;

use crate::craft::*;

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn records_come_back_however_the_pages_are_fed(seed: u64, major in 0..4usize, pglz: bool, most in 1..200usize) {
        let random = &mut Random(seed);
        // The last segment below 4 GB, so that LSNs carry into their high half.
        let mut writer = Writer::new(Vec::new(), identity(Major::ALL[major], MB), 4095);
        if pglz {
            writer = writer.with_pglz(Signedness::Signed);
        }
        let mut written = Vec::new();
        while writer.next_lsn().0 < 4097 * MB as u64 {
            let (expected, parts) = (writer.next_lsn(), Parts::random(random));
            assert_eq!(parts.append_to(&mut writer), expected);
            written.push((expected, parts));
        }
        let last = writer.switch().unwrap();
        let wal = writer.finish().unwrap();

        let (mut reader, mut rest, mut read, mut compressed) = (Reader::new(), &wal[..], Vec::new(), false);
        while !rest.is_empty() {
            let len = rest.len().min(random.below(most + 1) * PAGE_SIZE);
            let mut records = reader.feed(rest.split_off(..len).unwrap());
            while let Some(record) = records.next_record().unwrap() {
                let mut images = record.blocks().filter_map(|block| block.image);
                compressed |= images.any(|image| image.compression == Some(Compression::Pglz));
                read.push((record.lsn(), Parts::of(&record)));
            }
        }
        assert_eq!(read.pop().unwrap().0, last);
        assert!(read == written);
        assert_eq!(compressed, pglz);
        assert_eq!(reader.origin().unwrap().major, Major::ALL[major]);
    }

    #[test]
    fn a_framer_rebuilds_any_run_of_pages(seed: u64) {
        let (random, mut writer) = (&mut Random(seed), writer());
        while offset(writer.next_lsn()) < MB * 3 / 2 {
            Parts::random(random).append_to(&mut writer);
        }
        let wal = writer.finish().unwrap();
        let (mut reader, mut records) = (Reader::new(), Vec::new());
        let mut fed = reader.feed(&wal);
        while let Ok(Some(record)) = fed.next_record() {
            records.push((record.lsn(), record.bytes().to_vec()));
        }

        for first in (1..160).map(|page| page * PAGE_SIZE) {
            let expected = &wal[first..][..(1 + random.below(20)) * PAGE_SIZE];
            let start = Lsn(START + first as u64);
            let next = records.partition_point(|(lsn, _)| *lsn < start);
            let (prev, cut) = &records[next - 1];
            let remaining = PageHeader::ref_from_prefix(expected).unwrap().0.remaining.get() as usize;

            let mut out = vec![0xAA; expected.len()];
            let mut framer = Framer::new(&mut out[..], identity(Major::V18, MB), start, *prev);
            framer.resume(&cut[cut.len() - remaining..], remaining);
            for (_, bytes) in &records[next..] {
                let mut unsealed = bytes.clone();
                [0..4, 8..16, 20..24].into_iter().for_each(|field| unsealed[field].fill(0xAA));
                if framer.push(&mut unsealed) < bytes.len() {
                    break;
                }
            }
            assert_eq!(framer.written(), expected.len());
            assert!(out == expected);
        }
    }

    #[test]
    fn crc_paths_agree_however_the_input_is_cut(seed: u64) {
        let random = &mut Random(seed);
        let bytes: Vec<u8> = (0..20_000).map(|_| random.below(256) as u8).collect();
        let bytes = &bytes[random.below(64)..];
        let mut state = !0u32;
        let mut by_definition = vec![0];
        for &byte in bytes {
            state = (0..8).fold(state ^ u32::from(byte), |crc, _| (crc >> 1) ^ (0x82F6_3B78 * (crc & 1)));
            by_definition.push(!state);
        }
        for len in (0..1100).chain((1100..bytes.len()).step_by(1 + random.below(200))) {
            let (head, tail) = bytes[..len].split_at(random.below(len + 1));
            assert_eq!(crc32c(&bytes[..len]), by_definition[len]);
            assert_eq!(Crc32c::new().update(head).update(tail).finish(), by_definition[len]);
        }
        let (head, tail) = bytes.split_at(random.below(bytes.len()));
        assert_eq!(Crc32c::new().update(head).combine(crc32c(tail), tail.len() as u64).finish(), !state);
    }
}

/// Reads what is written to it, and keeps only the LSNs.
#[derive(Default)]
struct Follower {
    reader: Reader,
    lsns: Vec<Lsn>,
    longest_write: usize,
}

impl Write for Follower {
    fn write(&mut self, pages: &[u8]) -> io::Result<usize> {
        let (lsns, error) = scan(&mut self.reader, pages);
        self.lsns.extend(lsns);
        self.longest_write = self.longest_write.max(pages.len());
        error.map_or(Ok(pages.len()), |error| Err(io::Error::other(error)))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn gigabyte_segments_pass_through_a_small_buffer() {
    const GB: u64 = 1 << 30;
    let mut writer = Writer::new(Follower::default(), identity(Major::V17, GB as usize), 3);
    let (data, mut lsns) = (vec![7; 100_000], Vec::new());
    while writer.next_lsn().0 < 4 * GB + MB as u64 {
        lsns.push(writer.append(&noop(&data)).unwrap());
    }
    lsns.extend([writer.switch().unwrap(), writer.switch().unwrap()]);
    assert_eq!(lsns.last(), Some(&Lsn(5 * GB + 40)));
    let follower = writer.finish_page().unwrap();
    assert!(follower.lsns == lsns);
    assert!(follower.longest_write <= MB);
}

#[test]
fn a_writer_can_go_on_after_another() {
    let mut first = writer();
    let switch = first.switch().unwrap();
    let promoted = pgreel_wal::write::Identity { timeline: Timeline(2), ..identity(Major::V18, MB) };
    let mut second = Writer::after(first.finish().unwrap(), promoted, 2, switch);
    let next = second.switch().unwrap();
    assert_eq!(scan(&mut Reader::new(), &second.finish().unwrap()), (vec![switch, next], None));
}

#[test]
fn what_the_format_cannot_hold_is_refused_without_a_trace() {
    let block = |id| NewBlock::new(id, RelFile::default(), 0);
    let (page, long) = ([0; PAGE_SIZE], vec![0; 1 << 16]);
    let mut writer = writer();
    for blocks in [
        &[block(33)][..],
        &[block(1), block(1)],
        &[block(0).data(&long)],
        &[block(0).image(&page, 0..8)],
        &[block(0).image(&page, 8..PAGE_SIZE + 1)],
    ] {
        assert!(matches!(writer.append(&noop(b"").blocks(blocks)), Err(WriteError::Invalid(_))));
    }
    assert!(matches!(writer.append_bytes(&mut [0; 23]), Err(WriteError::Invalid(_))));
    assert!(matches!(writer.abandon(&noop(b"short"), 1, Default::default()), Err(WriteError::Invalid(_))));

    let lsn = writer.append_bytes(Assembler::new().assemble(&noop(b"fine")).unwrap()).unwrap();
    let (lsns, error) = scan(&mut Reader::new(), &writer.finish().unwrap());
    assert_eq!((lsns, offset(lsn), error.unwrap().problem), (vec![lsn], 40, Problem::Unwritten));
}

#[test]
fn a_failing_output_is_reported() {
    let mut full = [0; PAGE_SIZE];
    let mut writer = Writer::new(&mut full[..], identity(Major::V18, MB), 1);
    assert!(matches!(writer.append(&noop(&vec![0; MB])), Err(WriteError::Io(_))));
}
