//! Damaged input gives an error or other bytes, never a panic, and leaves the coder fit for use.

use fastrand::Rng;
use pgreel_codec::{Codec, Coder};
use pgreel_wal::write::Signedness;

use crate::{lz4, make, round_trip, shrinks};

struct Sample {
    codec: Codec,
    original: Vec<u8>,
    packed: Vec<u8>,
}

fn samples() -> [Sample; 3] {
    let (mut rng, mut wal) = (Rng::with_seed(11), make::new_wal().with_pglz(Signedness::Signed));
    make::workload(&mut rng, &mut wal, 600, false);
    [
        (Codec::Wal, wal.finish_page().unwrap()),
        (Codec::Pages, make::pages(&mut rng, 8)),
        (Codec::WalLz4, lz4::servers_frame(4)),
    ]
    .map(|(codec, original)| Sample {
        codec,
        packed: shrinks(&mut Coder::new(), codec, &original, 1.0),
        original,
    })
}

/// Decodes `rounds` variants of each sample, of which many must be refused.
fn survives(rounds: usize, damage: impl Fn(&mut Rng, &Sample) -> Vec<u8>) {
    let (mut coder, mut rng) = (Coder::new(), Rng::with_seed(12));
    for sample in samples() {
        let (mut out, mut read_back) = (sample.original.clone(), sample.original.clone());
        coder.encode(sample.codec, &sample.original, &mut Vec::new());
        let refused = (0..rounds).filter(|_| {
            let damaged = damage(&mut rng, &sample);
            // It may take what the other refuses, such as a wrong CRC.
            let _ = coder.decode_records(sample.codec, &damaged, out.len(), |_, _, _| {});
            let result = coder.decode(sample.codec, &damaged, &mut out);
            // What the encoder remembers of the sound frame must not hide damage.
            assert_eq!(coder.read_back(sample.codec, &damaged, &mut read_back), result);
            assert!(result.is_err() || read_back == out);
            result.is_err()
        });
        assert!(refused.count() > rounds / 10);
        assert!(round_trip(&mut coder, sample.codec, &sample.original) == sample.packed);
    }
}

fn take_number(bytes: &mut &[u8]) -> usize {
    let len = bytes.iter().position(|&byte| byte < 0x80).unwrap() + 1;
    bytes.split_off(..len).unwrap().iter().rfold(0, |number, byte| number << 7 | usize::from(byte & 0x7f))
}

fn number(number: usize) -> [u8; 4] {
    [0, 1, 2, 3].map(|i| (number >> (7 * i)) as u8 & 0x7f | if i < 3 { 0x80 } else { 0 })
}

#[test]
fn changed_bytes() {
    survives(6000, |rng, sample| {
        let mut packed = sample.packed.clone();
        let from = if rng.u8(..8) == 0 { 0 } else { rng.usize(..packed.len()) };
        make::scribble(rng, &mut packed[from..]);
        packed
    });
}

/// zstd refuses most damage to the text, so this puts it inside, where the directory and the shapes are.
#[test]
fn changed_text() {
    survives(4000, |rng, sample| {
        let (skipped, numbers) = if sample.codec == Codec::Pages { (1, 5) } else { (17, 6) };
        let mut rest = &sample.packed[skipped..];
        (0..numbers).for_each(|_| _ = take_number(&mut rest));
        let front = &sample.packed[..sample.packed.len() - rest.len()];
        let len = take_number(&mut rest);
        let mut text = zstd::bulk::decompress(&rest[..len], 1 << 20).unwrap();
        let from =
            [rng.usize(..500), rng.usize(..text.len()), text.len() - rng.usize(1..100)][rng.usize(..3)];
        make::scribble(rng, &mut text[from..]);
        let text = zstd::bulk::compress(&text, -5).unwrap();
        [front, &number(text.len()), &text, &rest[len..]].concat()
    });
}

#[test]
fn a_cut_or_lengthened_input_is_refused() {
    let mut coder = Coder::new();
    for Sample { codec, mut original, packed } in samples() {
        for len in (0..packed.len()).step_by(7).chain([packed.len() - 1]) {
            assert!(coder.decode(codec, &packed[..len], &mut original).is_err(), "{codec:?} cut to {len}");
        }
        assert!(coder.decode(codec, &[&packed[..], &[0]].concat(), &mut original).is_err());
    }
}

#[test]
fn a_wrong_length_or_codec_is_refused() {
    let mut coder = Coder::new();
    for Sample { codec, original, packed } in samples() {
        for len in [0, 1, 8192, original.len() - 1, original.len() + 1, original.len() * 2] {
            assert!(coder.decode(codec, &packed, &mut vec![0; len]).is_err(), "{codec:?} into {len}");
        }
        for other in [Codec::Zstd, Codec::Wal, Codec::Pages].into_iter().filter(|&other| other != codec) {
            assert!(coder.decode(other, &packed, &mut original.clone()).is_err());
        }
    }
}

#[test]
fn a_batch_out_of_proportion_is_refused_before_it_is_unpacked() {
    for sizes in [[1, 1 << 20, 0], [1, 0, 1 << 20], [65_536, 8192, 0]] {
        let packed = [&[1, 1][..], sizes.map(number).as_flattened()].concat();
        let error = Coder::new().decode(Codec::Pages, &packed, &mut [0; 8192]).unwrap_err();
        assert_eq!(error.to_string(), "compressed data is damaged: a batch is too large");
    }
}
