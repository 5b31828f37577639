//! Our lz4 compressor beside liblz4 and real servers, and frames with its images.

#[path = "../../src/lz4.rs"]
mod frozen;

use fastrand::Rng;
use frozen::Compressor;
use pgreel_codec::{Codec, Coder};
use pgreel_testkit::{Corpus, Options, newest_with_compression, workloads};
use pgreel_wal::write::{NewBlock, NewRecord};
use pgreel_wal::{Block, Compression, Fork, Image, PAGE_SIZE, Reader, Record, Rmgr};

use crate::{make, round_trip, shrinks};

/// What a server does.
fn liblz4(input: &[u8]) -> Vec<u8> {
    liblz4::block::compress(input, None, false).unwrap()
}

/// Noise, runs and copies, of lengths on both sides of every threshold. Golden vectors depend on every byte.
fn sample(seed: u64, len: usize) -> Vec<u8> {
    let mut state = seed;
    let mut below = move |limit: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % limit
    };
    let (alphabet, scale) = ([2, 4, 16, 256][seed as usize % 4], [8, 24, 80, 300, 3000][seed as usize % 5]);
    let mut bytes = Vec::new();
    while bytes.len() < len {
        let (count, distance) = (1 + below(scale), below(bytes.len() + 1));
        match below(5) {
            0 => bytes.resize(bytes.len() + count, below(2) as u8),
            1 | 2 if distance > 0 => (0..count).for_each(|_| bytes.push(bytes[bytes.len() - distance])),
            _ => bytes.extend((0..count).map(|_| below(alphabet) as u8)),
        }
    }
    bytes.truncate(len);
    bytes
}

/// If a new liblz4 fails this, keep the old one: the compressor must not follow it.
#[test]
fn the_output_is_that_of_liblz4() {
    let mut compressor = Compressor::new();
    let lengths = (0..=PAGE_SIZE).chain((0..400).cycle().take(8000)).chain([PAGE_SIZE; 2000]);
    for (seed, len) in (0..).zip(lengths) {
        let input = sample(seed, len);
        assert!(compressor.compress(&input) == liblz4(&input), "seed {seed}, {len} bytes");
    }
}

#[test]
fn the_output_is_that_of_the_golden_vectors() {
    let mut compressor = Compressor::new();
    let lines: Vec<_> =
        include_str!("../golden/lz4.txt").lines().filter(|line| !line.starts_with('#')).collect();
    assert!(lines.len() >= 100);
    for line in lines {
        let fields: Vec<_> = line.split_whitespace().collect();
        let image = compressor.compress(&sample(fields[0].parse().unwrap(), fields[1].parse().unwrap()));
        assert_eq!(
            [image.len().to_string(), format!("{:08x}", pgreel_wal::crc32c(image))],
            fields[2..],
            "{line}"
        );
    }
}

#[test]
fn every_image_of_a_real_server_is_reproduced() {
    let Some(postgres) = newest_with_compression("lz4") else { return };
    let options = Options { wal_compression: "lz4".into(), ..Options::default() };
    let corpus = Corpus::record(&workloads::PAGES, &postgres, &options);
    let (mut compressor, mut reader, mut count) = (Compressor::new(), Reader::new(), 0);
    for path in corpus.segments() {
        let segment = std::fs::read(path).unwrap();
        let mut records = reader.feed(&segment);
        while let Ok(Some(record)) = records.next_record() {
            for image in lz4_images(&record) {
                let page = lz4_flex::block::decompress(image.bytes, PAGE_SIZE - image.hole.len()).unwrap();
                assert!(compressor.compress(&page) == image.bytes, "the record at {}", record.lsn());
                count += 1;
            }
        }
    }
    assert!(count > 1000, "{count} images");
}

fn lz4_images<'a>(record: &Record<'a>) -> impl Iterator<Item = Image<'a>> {
    let images = record.blocks().filter_map(|block| block.image);
    images.filter(|image| image.compression == Some(Compression::Lz4))
}

/// Ordinary records, and among them `count` images, of which `compress` is given the number and the page.
pub fn frame(count: u32, compress: impl Fn(u32, &[u8]) -> Vec<u8>) -> Vec<u8> {
    let (mut rng, mut wal) = (Rng::with_seed(13), make::new_wal());
    for number in 0..count {
        let make::Page { bytes, hole } = make::page(&mut rng, number, number % 4 == 3);
        let bytes = compress(number, &[&bytes[..hole.start], &bytes[hole.end..]].concat());
        let image = Some(Image { bytes: &bytes, hole, compression: Some(Compression::Lz4), apply: true });
        let rel = make::rel(10 + number % 4 / 3);
        let block = Block { id: 0, rel, fork: Fork::Main, number, will_init: false, image, data: &[] };
        wal.append(&NewRecord::new(Rmgr::XLOG, 0xb0).blocks(&[NewBlock::from(block)])).unwrap();
        make::workload(&mut rng, &mut wal, 10, false);
    }
    wal.finish_page().unwrap()
}

pub fn servers_frame(count: u32) -> Vec<u8> {
    frame(count, |_, page| liblz4(page))
}

/// How many images a reader of records gets still compressed.
fn left_compressed(codec: Codec, frame: &[u8]) -> usize {
    let (packed, mut count) = (shrinks(&mut Coder::new(), codec, frame, 1.0), 0);
    let visit =
        |lsn, end, bytes: &[u8]| count += lz4_images(&Record::parse(lsn, end, bytes).unwrap()).count();
    assert!(Coder::new().decode_records(codec, &packed, frame.len(), visit).unwrap().is_some());
    count
}

#[test]
fn images_are_expanded_by_the_codec_that_knows_lz4() {
    let frame = servers_frame(40);
    assert_eq!([Codec::Wal, Codec::WalLz4].map(|codec| left_compressed(codec, &frame)), [40, 0]);
    let packed = shrinks(&mut Coder::new(), Codec::WalLz4, &frame, 0.55);
    assert!(Coder::new().decode(Codec::Wal, &packed, &mut frame.clone()).is_err());
}

#[test]
fn images_that_cannot_be_reproduced_stay_as_they_are() {
    let harder = Some(liblz4::block::CompressionMode::HIGHCOMPRESSION(9));
    let frame = frame(40, |number, page| match number % 8 {
        0 => liblz4::block::compress(page, harder, false).unwrap(),
        1 => liblz4(&page[1..]),
        2 => liblz4(&[page, b"!"].concat()),
        3 => liblz4(page)[1..].to_vec(),
        4 => [&liblz4(page)[..], &[0]].concat(),
        _ => liblz4(page),
    });
    assert_eq!(left_compressed(Codec::WalLz4, &frame), 25);
}

#[test]
fn a_frame_without_such_images_is_recorded_with_the_older_codec() {
    let (mut coder, plain) = (Coder::new(), make::frame(&mut Rng::with_seed(14), 1000, false));
    assert_eq!(coder.encode(Codec::WalLz4, &servers_frame(5), &mut Vec::new()), Codec::WalLz4);
    assert_eq!(coder.encode(Codec::WalLz4, &plain, &mut Vec::new()), Codec::Wal);
    assert!(round_trip(&mut coder, Codec::WalLz4, &plain) == round_trip(&mut coder, Codec::Wal, &plain));
}
