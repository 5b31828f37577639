//! Seeded round trips. One coder serves all seeds of a test, so state that leaks between frames shows.

use fastrand::Rng;
use pgreel_codec::{Codec, Coder, MAX_INPUT};
use pgreel_wal::write::{Identity, Signedness, Writer};
use pgreel_wal::{Major, PAGE_SIZE, SegmentSize};

use crate::{make, round_trip, shrinks, trimmed};

const CODECS: [Codec; 4] = [Codec::Zstd, Codec::Wal, Codec::Pages, Codec::WalLz4];

fn for_seeds(count: u64, mut test: impl FnMut(&mut Coder, &mut Rng)) {
    let mut coder = Coder::new();
    for seed in 0..count {
        println!("seed {seed}");
        test(&mut coder, &mut Rng::with_seed(seed));
    }
}

#[test]
fn codec_ids_are_stable() {
    assert_eq!(CODECS.map(Codec::id), [1, 2, 3, 4]);
    assert_eq!((0..=255).filter_map(Codec::from_id).collect::<Vec<_>>(), CODECS);
}

#[test]
fn any_bytes_round_trip_through_every_codec() {
    for_seeds(40, |coder, rng| {
        let len = [0, 1, PAGE_SIZE - 1, PAGE_SIZE, PAGE_SIZE + 1, rng.usize(..100_000)][rng.usize(..6)];
        let inputs = [
            make::noise(rng, len),
            vec![rng.u8(..2); len],
            make::pages(rng, 2),
            make::frame(rng, 200, false),
        ];
        for (codec, input) in
            CODECS.into_iter().flat_map(|codec| inputs.iter().map(move |input| (codec, input)))
        {
            let size = round_trip(coder, codec, input).len();
            assert!(size <= zstd::bulk::compress(input, 3).unwrap().len());
        }
    });
}

#[test]
fn the_largest_frame_round_trips() {
    let (mut coder, mut rng) = (Coder::new(), Rng::with_seed(1));
    let noise = make::noise(&mut rng, MAX_INPUT);
    for codec in CODECS {
        assert!(round_trip(&mut coder, codec, &noise).len() < MAX_INPUT + 1024);
    }
    // Pages of nothing but line pointers weigh more than their bytes, and need a second batch.
    let mut page = [0; PAGE_SIZE];
    page[12..18].copy_from_slice(&[0, 0x20, 0, 0x20, 0, 0x20]);
    let pointers = (0..MAX_INPUT / PAGE_SIZE).flat_map(|_| {
        page[24..].chunks_mut(4).for_each(|pointer| pointer.copy_from_slice(&[rng.u8(..), 0, 1, 0]));
        page
    });
    shrinks(&mut coder, Codec::Pages, &pointers.collect::<Vec<_>>(), 0.9);
}

#[test]
fn wal_of_every_major_and_compression_shrinks() {
    for_seeds(24, |coder, rng| {
        let identity = Identity { major: Major::ALL[rng.usize(..Major::ALL.len())], ..make::identity() };
        let mut wal = Writer::new(Vec::new(), identity, rng.u64(1..1 << 30));
        if let Some(&signedness) = [Signedness::Signed, Signedness::Unsigned].get(rng.usize(..3)) {
            wal = wal.with_pglz(signedness);
        }
        make::workload(rng, &mut wal, 3000, false);
        shrinks(coder, Codec::Wal, trimmed(&wal.finish_page().unwrap()), 0.55);
    });
}

#[test]
fn records_with_nonsense_in_them_shrink() {
    for_seeds(60, |coder, rng| _ = shrinks(coder, Codec::Wal, &make::frame(rng, 2000, true), 0.8));
}

#[test]
fn wal_round_trips_from_any_page_to_any_byte_with_any_damage() {
    for_seeds(40, |coder, rng| {
        let wal = make::frame(rng, 1500, true);
        for _ in 0..10 {
            let start = rng.usize(..wal.len() / PAGE_SIZE) * PAGE_SIZE;
            let mut frame = wal[start..rng.usize(start..=wal.len())].to_vec();
            let page = rng.usize(..=frame.len() / PAGE_SIZE) * PAGE_SIZE;
            if rng.bool() {
                make::scribble(rng, &mut frame[page..]);
            }
            round_trip(coder, Codec::Wal, &frame);
        }
    });
}

#[test]
fn frames_of_the_smallest_and_the_largest_segments_shrink() {
    for_seeds(2, |coder, rng| {
        for size in [1 << 20, 1 << 30] {
            let identity = Identity { segment_size: SegmentSize::new(size).unwrap(), ..make::identity() };
            let mut wal = Writer::new(Vec::new(), identity, 1023);
            make::workload(rng, &mut wal, 22_000, false);
            let wal = wal.finish_page().unwrap();
            assert!(wal.len() > 2 << 20);
            for frame in wal.chunks_exact(1 << 20) {
                shrinks(coder, Codec::Wal, frame, 0.5);
            }
        }
    });
}

#[test]
fn pages_shrink_also_when_some_are_damaged_or_cut() {
    for_seeds(60, |coder, rng| {
        let mut pages = make::pages(rng, 20);
        shrinks(coder, Codec::Pages, &pages, 0.7);
        for page in pages.chunks_mut(PAGE_SIZE).step_by(2) {
            make::scribble(rng, page);
        }
        pages.truncate(pages.len() - rng.usize(..PAGE_SIZE));
        shrinks(coder, Codec::Pages, &pages, 0.95);
    });
}

#[test]
fn a_frame_encodes_alike_whatever_came_before() {
    for_seeds(8, |coder, rng| {
        let inputs = [(Codec::Wal, make::frame(rng, 2000, true)), (Codec::Pages, make::pages(rng, 12))];
        for (codec, input) in inputs {
            assert!(round_trip(coder, codec, &input) == round_trip(&mut Coder::new(), codec, &input));
        }
    });
}
