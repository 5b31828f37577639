//! `seed CORPUS [SEGMENT...]` gives each target a corpus to start from.
//!
//! The seeds are made by the record writer. Records of real segments, if any are named, reach much deeper into
//! the codec's models.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use pgreel_codec::Coder;
use pgreel_fuzz::{Script, codecs, writer};
use pgreel_pglz::Compressor;
use pgreel_wal::write::{Assembler, NewBlock, NewRecord, Signedness};
use pgreel_wal::{
    Block, Compression, Fork, Image, Major, Origin, PAGE_SIZE, Reader, RelFile, Rmgr, Timestamp, Xid, crc32c,
};

/// How many seeds begin with each kind of real record.
const PER_KIND: usize = 2;

fn main() {
    let mut args = std::env::args_os().skip(1).map(PathBuf::from);
    let mut corpus =
        Corpus { dir: args.next().expect("usage: seed CORPUS [SEGMENT...]"), coder: Coder::new() };
    add_crafted(&mut corpus);
    let mut seen = HashMap::new();
    for path in args {
        add_real(&mut corpus, &fs::read(path).expect("read a segment"), &mut seen);
    }
}

fn add_crafted(corpus: &mut Corpus) {
    let (page, hole) = heap_page();
    let rel = RelFile { tablespace: 1663, database: 5, number: 16384 };
    let lz4 =
        liblz4::block::compress(&[&page[..hole.start], &page[hole.end..]].concat(), None, false).unwrap();
    let lz4 = Image { bytes: &lz4, hole: hole.clone(), compression: Some(Compression::Lz4), apply: true };
    let block =
        Block { id: 0, rel, fork: Fork::Main, number: 3, will_init: false, image: Some(lz4), data: &[] };
    let lz4_image = [NewBlock::from(block)];
    let image = [NewBlock::new(0, rel, 3).image(&page, hole)];
    let data = [NewBlock::new(0, rel, 3).data(&page[PAGE_SIZE - 22..]), NewBlock::new(2, rel, 4).will_init()];
    for mut assembler in [Assembler::new(), Assembler::with_pglz(Signedness::Signed)] {
        for rmgr in (0..=Rmgr::BTREE.0).map(Rmgr) {
            let records = [0x00, 0x10, 0x20, 0x40, 0x70].map(|kind| {
                let record = NewRecord::new(rmgr, kind).xid(Xid(750)).main_data(&[1; 16]);
                let record = match kind {
                    0x00 => record.blocks(&data[..1]),
                    0x10 => record.blocks(&image),
                    0x20 => record.blocks(&data).origin(1).top_xid(Xid(749)),
                    0x40 => record.blocks(&lz4_image),
                    _ => record,
                };
                assembler.assemble(&record).unwrap().to_vec()
            });
            corpus.add_script(&Script {
                major: Major::V18,
                records: records.iter().map(Vec::as_slice).collect(),
            });
        }
    }
    let mut crashed = writer(Major::V15);
    crashed.abandon(&NewRecord::new(Rmgr::GENERIC, 0).main_data(&page), 1, Timestamp(0)).unwrap();
    crashed.switch().unwrap();
    corpus.add_bytes(&crashed.finish_page().unwrap());
    corpus.add_bytes(&page);
    corpus.save("reader", b"1\t0/3000000\tno recovery target specified\n\n2\t0/4000158\tat restore point\n");
}

/// A heap page of 40 rows of two integers, and its hole.
fn heap_page() -> ([u8; PAGE_SIZE], std::ops::Range<usize>) {
    const ROWS: usize = 40;
    let (mut page, hole) = ([0; PAGE_SIZE], 24 + 4 * ROWS..PAGE_SIZE - 32 * ROWS);
    let mut put = |at: usize, words: &[usize]| {
        let bytes: Vec<_> = words.iter().flat_map(|&word| (word as u16).to_le_bytes()).collect();
        page[at..][..bytes.len()].copy_from_slice(&bytes);
    };
    put(12, &[hole.start, hole.end, PAGE_SIZE, PAGE_SIZE | 4]);
    for row in 1..=ROWS {
        let at = PAGE_SIZE - 32 * row;
        put(20 + 4 * row, &[at | 0x8000, 32 << 1]);
        put(at, &[750, 0, 0, 0, 0, 0, 0, 3, row, 2, 0x0800, 24, row, 0, row * row, 0]);
    }
    (page, hole)
}

/// Adds short runs of records, so that every kind of record, with and without an image, begins some.
fn add_real(corpus: &mut Corpus, segment: &[u8], seen: &mut HashMap<(Rmgr, u8, bool), usize>) {
    let Ok(Origin { major, .. }) = Origin::parse(segment) else { return };
    let (mut reader, mut run) = (Reader::new(), Vec::new());
    let mut records = reader.feed(segment);
    while let Ok(Some(record)) = records.next_record() {
        let image = record.blocks().find_map(|block| block.image);
        let count = seen.entry((record.rmgr(), record.kind(), image.is_some())).or_default();
        if record.bytes().len() > 2 * PAGE_SIZE || run.is_empty() && *count >= PER_KIND {
            continue;
        }
        *count += 1;
        if let Some(image) = image.filter(|image| image.compression.is_none()) {
            let (head, tail) = image.bytes.split_at(image.hole.start);
            corpus.add_bytes(&[head, &vec![0; image.hole.len()], tail].concat());
        }
        run.push(record.bytes().to_vec());
        if run.len() == 20 || run.iter().map(Vec::len).sum::<usize>() > PAGE_SIZE / 2 {
            corpus.add_script(&Script { major, records: run.iter().map(Vec::as_slice).collect() });
            run.clear();
        }
    }
}

struct Corpus {
    dir: PathBuf,
    coder: Coder,
}

impl Corpus {
    fn add_script(&mut self, script: &Script) {
        self.save("reader", &script.to_bytes());
        self.save("round_trip", &script.to_bytes());
        self.add_bytes(&script.frame().0);
    }

    /// Adds pages, of WAL or of a relation, in the form that each target takes.
    fn add_bytes(&mut self, bytes: &[u8]) {
        let len = u16::try_from(bytes.len()).unwrap().to_le_bytes();
        if Origin::parse(bytes).is_ok() {
            self.save("reader", bytes);
        }
        self.save("round_trip", bytes);
        self.save("lz4", &bytes[..bytes.len().min(PAGE_SIZE)]);
        let mut packed = vec![0; bytes.len()];
        if let Some(packed_len) = Compressor::default().compress(bytes, &mut packed) {
            self.save("pglz", &[&len, &packed[..packed_len]].concat());
        }
        for codec in codecs() {
            let mut seed = vec![codec.id(), len[0], len[1]];
            self.coder.encode(codec, bytes, &mut seed);
            self.save("decode", &seed);
        }
    }

    fn save(&self, target: &str, seed: &[u8]) {
        let dir = self.dir.join(target);
        let path = dir.join(format!("seed-{:08x}", crc32c(seed)));
        fs::create_dir_all(dir).and_then(|()| fs::write(path, seed)).expect("save a seed");
    }
}
