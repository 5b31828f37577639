//! Seeded pages and WAL that look enough like a server's to reach every model.

use std::ops::Range;

use fastrand::Rng;
use pgreel_wal::write::{Identity, NewBlock, NewRecord, Writer};
use pgreel_wal::{Major, PAGE_SIZE, RelFile, Rmgr, Xid};

pub type Wal = Writer<Vec<u8>>;

pub fn identity() -> Identity {
    Identity::new(Major::V18, 0x7654_3210_0123_4567)
}

pub fn new_wal() -> Wal {
    Writer::new(Vec::new(), identity(), 1)
}

pub fn rel(number: u32) -> RelFile {
    RelFile { tablespace: 1663, database: 5, number }
}

pub fn noise(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// A row: a serial number, a random token, some words and a timestamp.
fn body(rng: &mut Rng, id: u64) -> Vec<u8> {
    const WORDS: [&str; 6] = ["reel ", "spool ", "thread ", "of the ", "bobbin ", "unwinding "];
    let words: String = (0..rng.usize(..9)).map(|_| WORDS[rng.usize(..WORDS.len())]).collect();
    let time = id * 1000 + rng.u64(..200);
    [&id.to_le_bytes()[..], &noise(rng, 4), words.as_bytes(), &time.to_le_bytes()].concat()
}

/// The end of a heap tuple's header as records carry it, now and then with a long null bitmap.
fn logged_header(rng: &mut Rng) -> Vec<u8> {
    match rng.u8(..12) {
        0 => vec![40, 0, 3, 8, 32, 0xff, 0x7f, 0xff, 0xfe, 0xff, 0, 0, 0, 0],
        _ => vec![4, 0, 2, 8, 24, 0],
    }
}

fn tid(block: u32, item: u16) -> Vec<u8> {
    [(block >> 16) as u16, block as u16, item].iter().flat_map(|half| half.to_le_bytes()).collect()
}

fn index_tuple(tid: &[u8], key: &[u8], flags: u16) -> Vec<u8> {
    let len = (8 + key.len()).next_multiple_of(8);
    let mut tuple = [tid, &(len as u16 | flags).to_le_bytes(), key].concat();
    tuple.resize(len, 0);
    tuple
}

/// A sorted key, now and then with a posting list.
fn stored_index_tuple(rng: &mut Rng, key: u64) -> Vec<u8> {
    if rng.u8(..10) > 0 {
        return index_tuple(&tid(rng.u32(..500), rng.u16(1..60)), &key.to_be_bytes(), 0);
    }
    let count = rng.u16(2..9);
    let list = (0..count).flat_map(|i| tid(key as u32 % 500 + u32::from(i), 3));
    index_tuple(
        &tid(16, count | 0x2000),
        &key.to_be_bytes().into_iter().chain(list).collect::<Vec<_>>(),
        0x2000,
    )
}

pub struct Page {
    pub bytes: [u8; PAGE_SIZE],
    pub hole: Range<usize>,
}

/// A heap or index page. Some have been used for a while: they have dead items, tuples out of order and junk.
pub fn page(rng: &mut Rng, block: u32, is_index: bool) -> Page {
    let worn = rng.u8(..3) == 0;
    let special = PAGE_SIZE - if is_index { 16 } else { 0 };
    let (mut tuples, mut free) = (Vec::new(), special - 24 - rng.usize(..2000));
    loop {
        let item = tuples.len() as u16 + 1;
        let id = u64::from(block) * 400 + u64::from(item);
        let tuple = if worn && !is_index && rng.u8(..8) == 0 {
            Vec::new()
        } else if is_index {
            let key = id * 70 + rng.u64(..70);
            stored_index_tuple(rng, key)
        } else {
            let xmin = if worn && rng.bool() { rng.u32(900..5000) } else { 740 };
            [&xmin.to_le_bytes()[..], &[0; 8], &tid(block, item), &logged_header(rng), &body(rng, id)]
                .concat()
        };
        let Some(left) = free.checked_sub(4 + tuple.len().next_multiple_of(8)) else { break };
        free = left;
        tuples.push(tuple);
    }

    let mut bytes = [0; PAGE_SIZE];
    let mut order: Vec<usize> = (0..tuples.len()).collect();
    if worn {
        rng.shuffle(&mut order[tuples.len() / 2..]);
        bytes[24..special].fill(rng.u8(..2) * b'j');
    }
    let mut upper = special;
    for index in order {
        let tuple = &tuples[index];
        upper -= tuple.len().next_multiple_of(8);
        bytes[upper..][..tuple.len()].copy_from_slice(tuple);
        let pointer = match (tuple.len(), rng.u32(..3)) {
            (0, 0) => 0,
            (0, 1) => 3 << 15,
            (0, _) => 2 << 15 | rng.u32(1..50),
            (len, _) => upper as u32 | 1 << 15 | (len as u32) << 17,
        };
        bytes[24 + 4 * index..][..4].copy_from_slice(&pointer.to_le_bytes());
    }
    let lower = 24 + 4 * tuples.len();
    bytes[4..10].copy_from_slice(&noise(rng, 6));
    for (i, field) in [lower, upper, special, PAGE_SIZE + 4].into_iter().enumerate() {
        bytes[12 + 2 * i..][..2].copy_from_slice(&(field as u16).to_le_bytes());
    }
    if is_index {
        bytes[special..][..4].copy_from_slice(&block.to_le_bytes());
    }
    Page { bytes, hole: lower..upper }
}

/// Runs of heap and index pages.
pub fn pages(rng: &mut Rng, count: u32) -> Vec<u8> {
    (0..count).flat_map(|block| page(rng, block, block / 5 % 2 == 1).bytes).collect()
}

/// Overwrites a few bytes, most often near the start, where the structure is.
pub fn scribble(rng: &mut Rng, bytes: &mut [u8]) {
    for _ in 0..rng.usize(1..4).min(bytes.len()) {
        let reach = bytes.len().min(8 << rng.u32(..22));
        let at = rng.usize(..reach);
        bytes[at] =
            [0, 0xff, rng.u8(..), bytes[at] ^ 1 << rng.u8(..8), bytes[at].wrapping_add(1)][rng.usize(..5)];
    }
}

/// Appends about `count` records of a few interleaved transactions. With `mangle`, the contents of some are
/// cut short or scribbled on before they get their CRC.
pub fn workload(rng: &mut Rng, wal: &mut Wal, count: u32, mangle: bool) {
    let mut xids = [1000, 1001, 1002u32];
    for id in 0..count / 2 {
        let client = rng.usize(..xids.len());
        let (xid, block, item) = (xids[client], id / 40, id as u16 % 40 + 1);
        let row = body(rng, id.into());
        let tuple = [logged_header(rng), row.clone()].concat();
        let mark = [&xid.to_le_bytes()[..], &item.to_le_bytes(), &[0]].concat();
        let update = |flags: u8| [&mark[..], &[flags, 0, 0, 0, 0], &(item + 1).to_le_bytes()].concat();
        let at_item = [item as u8, 0, 0].to_vec();
        let key = index_tuple(&tid(block, item), &row[8..12], 0);
        // Each is a resource manager, a kind, a relation, a block id, the block's data and the main data.
        let mut records = vec![(Rmgr::HEAP, 0x00, 1, 0, tuple.clone(), at_item.clone())];
        records.push(match rng.u8(..24) {
            0 => (Rmgr::HEAP, 0x20, 1, 0, tuple, update(0)),
            1 => (Rmgr::HEAP, 0x40, 1, 0, [&[8, 0, 9, 0], &tuple[..16]].concat(), update(0x60)),
            2 => (Rmgr::HEAP, 0x60, 1, 0, vec![], [&mark[..], &[0]].concat()),
            3 => (Rmgr::HEAP2, 0x50, 1, 0, many_tuples(rng), vec![0, 0, 3, 0]),
            4 => (
                Rmgr::BTREE,
                0x30,
                2,
                1,
                (0..20).flat_map(|key| stored_index_tuple(rng, key)).collect(),
                vec![0; 10],
            ),
            5 => (Rmgr::GIN, 0x70, 3, 0, key.repeat(3), vec![1; 8]),
            6 => (Rmgr(200), 0x10, 4, 32, row.clone(), row.repeat(9)),
            _ => (Rmgr::BTREE, 0x00, 2, 0, key, at_item),
        });
        for (rmgr, info, relation, block_id, mut data, mut main) in records {
            let mut image = (rng.u8(..150) == 0).then(|| page(rng, block, relation == 2));
            if mangle && rng.u8(..4) == 0 {
                let part = if rng.bool() { &mut data } else { &mut main };
                part.truncate(rng.usize(..=part.len() * 2));
                scribble(rng, part);
                image.iter_mut().for_each(|page| scribble(rng, &mut page.bytes));
            }
            let mut blocks = [NewBlock::new(block_id, rel(relation), block).data(&data)];
            if let Some(page) = &image {
                blocks[0] = blocks[0].clone().image(&page.bytes, page.hole.clone());
            }
            wal.append(&NewRecord::new(rmgr, info).xid(Xid(xid)).blocks(&blocks).main_data(&main)).unwrap();
        }
        if rng.u8(..6) == 0 {
            let time = (u64::from(id) * 997).to_le_bytes();
            let commit = NewRecord::new(Rmgr::TRANSACTION, 0).xid(Xid(xid)).main_data(&time);
            let commit = if rng.u8(..9) == 0 { commit.origin(7).top_xid(Xid(xid - 1)) } else { commit };
            wal.append(&commit).unwrap();
            xids[client] = xids.iter().max().unwrap() + if rng.u8(..40) == 0 { 500 } else { 1 };
        }
    }
}

fn many_tuples(rng: &mut Rng) -> Vec<u8> {
    let mut data = Vec::new();
    for id in 0..rng.u64(1..9) {
        data.resize(data.len().next_multiple_of(2), b'j');
        let tuple = [logged_header(rng), body(rng, id)].concat();
        data.extend((tuple.len() as u16 - 5).to_le_bytes());
        data.extend(tuple);
    }
    data
}

/// The pages of a [`workload`].
pub fn frame(rng: &mut Rng, count: u32, mangle: bool) -> Vec<u8> {
    let mut wal = new_wal();
    workload(rng, &mut wal, count, mangle);
    wal.finish_page().unwrap()
}
