//! WAL that is rare, or that a server would never write.

use fastrand::Rng;
use pgreel_codec::{Codec, Coder};
use pgreel_wal::layout::{ImageHeader, RecordHeader};
use pgreel_wal::write::{Assembler, Identity, NewBlock, NewRecord, Signedness, Writer};
use pgreel_wal::{Lsn, PAGE_SIZE, Rmgr, Timeline, Timestamp, Xid};

use crate::make::{self, Wal};
use crate::{round_trip, shrinks, trimmed};

/// Checks that WAL with something odd in its middle takes at most `share` of zstd's space. A share of 0.55
/// proves that the records after the oddity were modelled too.
#[track_caller]
fn around(share: f64, oddity: impl FnOnce(&mut Rng, &mut Wal)) {
    let (mut rng, mut wal) = (Rng::with_seed(3), make::new_wal());
    make::workload(&mut rng, &mut wal, 2000, false);
    oddity(&mut rng, &mut wal);
    make::workload(&mut rng, &mut wal, 2000, false);
    shrinks(&mut Coder::new(), Codec::Wal, trimmed(&wal.finish_page().unwrap()), share);
}

fn filler(wal: &mut Wal, len: usize) -> Lsn {
    wal.append(&NewRecord::new(Rmgr::XLOG, 0x20).main_data(&vec![7; len])).unwrap()
}

#[test]
fn records_end_at_every_distance_from_a_page_boundary() {
    around(0.55, |_, wal| {
        for distance in 0..64 {
            let left = PAGE_SIZE - wal.next_lsn().0 as usize % PAGE_SIZE;
            filler(wal, left + PAGE_SIZE - 24 - 29 - distance);
            filler(wal, 0);
        }
    });
}

#[test]
fn a_backup_and_a_promotion_change_page_headers() {
    around(0.55, |_, wal| {
        wal.set_identity(Identity { in_backup: true, timeline: Timeline(9), ..make::identity() })
    });
}

#[test]
fn xids_wrap_around_and_jump() {
    around(0.55, |_, wal| {
        for xid in (u32::MAX - 300..=u32::MAX).chain(0..300).chain([1 << 31, 5, 0, 0, 260, 7]) {
            wal.append(&NewRecord::new(Rmgr::TRANSACTION, 0).xid(Xid(xid))).unwrap();
        }
    });
}

#[test]
fn a_record_has_every_block_with_an_image() {
    around(0.6, |rng, wal| {
        let pages: Vec<_> = (0..33).map(|block| make::page(rng, block, block % 2 == 0)).collect();
        let blocks = (0..).zip(&pages).map(|(id, make::Page { bytes, hole }): (u8, _)| {
            NewBlock::new(id, make::rel(id.into()), u32::MAX - u32::from(id))
                .image(bytes, hole.clone())
                .data(b"data")
        });
        let blocks: Vec<_> = blocks.collect();
        wal.append(&NewRecord::new(Rmgr::GENERIC, 0).blocks(&blocks)).unwrap();
    });
}

#[test]
fn more_relations_than_one_batch_has_tables_for() {
    around(0.55, |_, wal| {
        for number in 0..5000 {
            let blocks = [NewBlock::new(0, make::rel(number), 0).data(b"new")];
            wal.append(&NewRecord::new(Rmgr::HEAP, 0).blocks(&blocks)).unwrap();
        }
    });
}

#[test]
fn what_follows_a_malformed_record_or_a_crash_is_kept() {
    around(0.9, |_, wal| _ = wal.append_bytes(&mut [77; 60]).unwrap());
    around(0.9, |_, wal| {
        let long = vec![1; 5 * PAGE_SIZE];
        wal.abandon(&NewRecord::new(Rmgr::XLOG, 0x20).main_data(&long), 2, Timestamp(0)).unwrap();
    });
}

#[test]
fn junk_in_padding_and_a_wrong_link_are_kept() {
    let (mut rng, mut wal) = (Rng::with_seed(4), make::new_wal());
    make::workload(&mut rng, &mut wal, 2000, false);
    let left = PAGE_SIZE - wal.next_lsn().0 as usize % PAGE_SIZE;
    filler(&mut wal, left);
    let at = filler(&mut wal, 1).0 as usize % (16 << 20);
    make::workload(&mut rng, &mut wal, 500, false);
    let sound = wal.finish_page().unwrap();

    let mut padded = sound.clone();
    padded[at + RecordHeader::LEN + 3] = 1;
    shrinks(&mut Coder::new(), Codec::Wal, &padded, 0.9);
    let mut relinked = sound;
    pgreel_wal::write::seal(&mut relinked[at..][..RecordHeader::LEN + 3], Lsn(8));
    shrinks(&mut Coder::new(), Codec::Wal, &relinked, 0.9);
}

#[test]
fn every_bit_of_a_page_header_is_kept() {
    let (mut coder, sound) = (Coder::new(), make::frame(&mut Rng::with_seed(5), 500, false));
    for bit in (0..40 * 8).chain(3 * PAGE_SIZE * 8..(3 * PAGE_SIZE + 24) * 8) {
        let mut frame = sound.clone();
        frame[bit / 8] ^= 1 << (bit % 8);
        round_trip(&mut coder, Codec::Wal, &frame);
    }
}

#[test]
fn a_switch_is_followed_by_the_pages_of_a_recycled_segment() {
    let (mut rng, mut wal) = (Rng::with_seed(6), Writer::new(Vec::new(), make::identity(), 9));
    make::workload(&mut rng, &mut wal, 3000, false);
    let mut frame = wal.finish_page().unwrap();
    frame.extend_from_slice(&make::frame(&mut rng, 5000, false)[frame.len()..]);
    shrinks(&mut Coder::new(), Codec::Wal, &frame, 0.9);
}

#[test]
fn a_record_longer_than_a_segment_is_cut_by_both_edges() {
    let (mut rng, mut wal) = (Rng::with_seed(7), make::new_wal());
    filler(&mut wal, 15 << 20);
    make::workload(&mut rng, &mut wal, 2000, false);
    filler(&mut wal, 20 << 20);
    make::workload(&mut rng, &mut wal, 2000, false);
    let (mut coder, wal) = (Coder::new(), wal.finish_page().unwrap());
    let segments: Vec<_> = wal.chunks(16 << 20).collect();
    shrinks(&mut coder, Codec::Wal, segments[0], 0.7);
    assert_eq!(
        round_trip(&mut coder, Codec::Wal, segments[1]),
        zstd::bulk::compress(segments[1], 3).unwrap()
    );
    shrinks(&mut coder, Codec::Wal, segments[2], 0.7);
}

#[test]
fn a_nearly_empty_segment_is_no_larger_than_with_zstd() {
    for records in [0, 2, 20, 100, 200] {
        let mut wal = make::new_wal();
        make::workload(&mut Rng::with_seed(8), &mut wal, records, false);
        wal.switch().unwrap();
        let wal = wal.finish_page().unwrap();
        let size = round_trip(&mut Coder::new(), Codec::Wal, trimmed(&wal)).len();
        assert!(size <= zstd::bulk::compress(trimmed(&wal), 3).unwrap().len());
    }
}

#[test]
fn copies_of_whole_pages_take_no_more_than_with_zstd() {
    let (mut rng, mut wal) = (Rng::with_seed(9), make::new_wal());
    let pages: Vec<_> = (0..60).map(|block| make::page(&mut rng, block, block % 2 == 0)).collect();
    for copy in 0..12 {
        for (block, page) in (0..).zip(&pages) {
            let blocks = [NewBlock::new(0, make::rel(copy), block).image(&page.bytes, page.hole.clone())];
            wal.append(&NewRecord::new(Rmgr::XLOG, 0xb0).blocks(&blocks)).unwrap();
        }
    }
    let wal = wal.finish_page().unwrap();
    assert!(
        round_trip(&mut Coder::new(), Codec::Wal, &wal).len() <= zstd::bulk::compress(&wal, 3).unwrap().len()
    );
}

/// Appends images that pglz compressed on one kind of server, with `tamper` given each record.
fn compressed_images(wal: &mut Wal, count: u32, server: Signedness, tamper: impl Fn(&mut [u8])) {
    let mut rng = Rng::with_seed(10);
    let mut assembler = Assembler::with_pglz(server);
    for block in 0..count {
        let mut page = make::page(&mut rng, block, false);
        // Bytes on which the two kinds of server find different matches.
        page.bytes[PAGE_SIZE - 300..].fill_with(|| [0, 1, 0x80, 0xc0, 0xff][rng.usize(..5)]);
        let blocks = [NewBlock::new(0, make::rel(1), block).image(&page.bytes, page.hole.clone())];
        let record = assembler.assemble(&NewRecord::new(Rmgr::XLOG, 0xb0).blocks(&blocks)).unwrap();
        tamper(record);
        wal.append_bytes(record).unwrap();
    }
}

#[test]
fn pglz_images_of_both_kinds_of_server_are_expanded() {
    let wals = [Signedness::Signed, Signedness::Unsigned].map(|server| {
        let mut wal = make::new_wal();
        compressed_images(&mut wal, 40, server, |_| ());
        wal.finish_page().unwrap()
    });
    assert!(wals[0] != wals[1]);
    let [signed, unsigned] = wals.map(|wal| shrinks(&mut Coder::new(), Codec::Wal, &wal, 0.55).len());
    assert!(signed.abs_diff(unsigned) < signed / 100);
}

#[test]
fn images_that_cannot_be_reproduced_are_kept() {
    const IMAGE_FLAGS: usize = RecordHeader::LEN + 8;
    let tamperings: [fn(&mut [u8]); 3] = [
        |record| record[IMAGE_FLAGS] ^= ImageHeader::PGLZ | ImageHeader::LZ4,
        // A wrong length of the hole, and bytes that no compressor would write.
        |record| record[IMAGE_FLAGS + 1] ^= 4,
        |record| record[100..900].fill(0),
    ];
    for tamper in tamperings {
        around(0.7, |_, wal| compressed_images(wal, 10, Signedness::Signed, tamper));
    }
}
