//! Makes WAL for the other tests, and reads it back.

use std::io::Write;
use std::ops::Range;

use pgreel_wal::layout::{LongPageHeader, PageHeader};
use pgreel_wal::typed::xlog;
use pgreel_wal::write::{Identity, NewBlock, NewRecord, Writer};
use pgreel_wal::{
    Compression, Fork, Image, Lsn, Major, PAGE_SIZE, ReadError, Reader, Record, RelFile, Rmgr, SegmentSize,
    Xid,
};
use proptest::test_runner::{Config, RngSeed};

pub const MB: usize = 1 << 20;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn identity(major: Major, segment_size: usize) -> Identity {
    let segment_size = SegmentSize::new(segment_size as u64).unwrap();
    Identity { segment_size, ..Identity::new(major, 0x1122_3344_5566_7788) }
}

/// Writes 1 MB segments to memory, from [`START`] on.
pub fn writer() -> Writer<Vec<u8>> {
    Writer::new(Vec::new(), identity(Major::V18, MB), 1)
}

pub const START: u64 = MB as u64;

/// Where `lsn` lies in the output of [`writer`].
pub fn offset(lsn: Lsn) -> usize {
    (lsn.0 - START) as usize
}

pub fn noop(main_data: &[u8]) -> NewRecord<'_> {
    NewRecord::new(Rmgr::XLOG, xlog::NOOP).main_data(main_data)
}

/// Appends records until the next would begin `gap` bytes before a multiple of `boundary`, and returns their LSNs.
pub fn approach(writer: &mut Writer<impl Write>, boundary: usize, gap: usize) -> Vec<Lsn> {
    let mut lsns = Vec::new();
    loop {
        let at = writer.next_lsn().0 as usize;
        let left = boundary - at % boundary;
        if left == gap {
            return lsns;
        }
        // These headers take 29 bytes before long main data, and 26 before short.
        let data_len = match left.checked_sub(gap) {
            Some(distance @ 32..=280) => distance - 26,
            Some(distance @ 288..PAGE_SIZE) if left <= PAGE_SIZE => distance - 29,
            _ => 4001,
        };
        lsns.push(writer.append(&noop(&vec![0x5A; data_len])).unwrap());
    }
}

/// The length of the header of the page at this offset of 1 MB segments.
pub fn header_len(page: usize) -> usize {
    if page.is_multiple_of(MB) { LongPageHeader::LEN } else { PageHeader::LEN }
}

/// The LSNs of the records in `pages`, and the error that ended them.
pub fn scan(reader: &mut Reader, pages: &[u8]) -> (Vec<Lsn>, Option<ReadError>) {
    let (mut records, mut lsns) = (reader.feed(pages), Vec::new());
    loop {
        match records.next_record() {
            Ok(Some(record)) => lsns.push(record.lsn()),
            end => return (lsns, end.err()),
        }
    }
}

/// The page that an image stands for.
pub fn restore(image: &Image) -> [u8; PAGE_SIZE] {
    let mut page = [0; PAGE_SIZE];
    let len = PAGE_SIZE - image.hole.len();
    match image.compression {
        None => page[..len].copy_from_slice(image.bytes),
        Some(Compression::Pglz) => pgreel_pglz::decompress(image.bytes, &mut page[..len]).unwrap(),
        Some(other) => panic!("unexpected {other:?}"),
    }
    page.copy_within(image.hole.start..len, image.hole.end);
    page[image.hole.clone()].fill(0);
    page
}

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    /// Noise or a short repeated phrase.
    fn bytes(&mut self, len: usize) -> Vec<u8> {
        let period = [7, 5000][self.below(2)];
        let phrase: Vec<u8> = (0..len.clamp(1, period)).map(|_| self.below(256) as u8).collect();
        phrase.repeat(len / phrase.len() + 1)[..len].to_vec()
    }

    /// Mostly short, at times on either side of 256, and rarely up to `max`.
    fn data(&mut self, max: usize) -> Vec<u8> {
        let len = match self.below(20) {
            0 => self.below(max + 1),
            1..4 => 254 + self.below(4),
            4..8 => 0,
            _ => self.below(90),
        };
        self.bytes(len)
    }
}

/// The parts of a record, owned so that what was read can be compared with what was written.
#[derive(Debug, PartialEq)]
pub struct Parts {
    pub rmgr: Rmgr,
    pub info: u8,
    pub xid: Xid,
    pub origin: Option<u16>,
    pub top_xid: Option<Xid>,
    pub blocks: Vec<BlockParts>,
    pub main_data: Vec<u8>,
}

#[derive(Debug, PartialEq)]
pub struct BlockParts {
    pub id: u8,
    pub rel: RelFile,
    pub fork: Fork,
    pub number: u32,
    pub will_init: bool,
    pub image: Option<(Box<[u8; PAGE_SIZE]>, Range<usize>)>,
    pub data: Vec<u8>,
}

impl Parts {
    /// A record of a kind whose data `pg_waldump` does not interpret.
    pub fn random(random: &mut Random) -> Parts {
        let odds = if random.one_in(40) { 2 } else { 25 };
        let ids: Vec<u8> = (0..=32).filter(|_| random.one_in(odds)).collect();
        let (rmgr, info) =
            [(Rmgr::XLOG, xlog::NOOP), (Rmgr::XLOG, xlog::IMAGE), (Rmgr(200), 0x70)][random.below(3)];
        Parts {
            rmgr,
            info,
            xid: Xid(random.below(1 << 30) as u32),
            origin: random.one_in(5).then_some(0x1234),
            top_xid: random.one_in(5).then_some(Xid(0xF000_0001)),
            blocks: ids.into_iter().map(|id| BlockParts::random(id, random)).collect(),
            main_data: random.data(40_000),
        }
    }

    pub fn of(record: &Record) -> Parts {
        let blocks = record.blocks().map(|block| BlockParts {
            id: block.id,
            rel: block.rel,
            fork: block.fork,
            number: block.number,
            will_init: block.will_init,
            image: block.image.map(|image| (Box::new(restore(&image)), image.hole)),
            data: block.data.to_vec(),
        });
        Parts {
            rmgr: record.rmgr(),
            info: record.header().info,
            xid: record.xid(),
            origin: record.origin(),
            top_xid: record.top_xid(),
            blocks: blocks.collect(),
            main_data: record.main_data().to_vec(),
        }
    }

    pub fn append_to(&self, writer: &mut Writer<impl Write>) -> Lsn {
        let blocks: Vec<_> = self.blocks.iter().map(BlockParts::to_new).collect();
        let mut new =
            NewRecord::new(self.rmgr, self.info).xid(self.xid).blocks(&blocks).main_data(&self.main_data);
        new = self.origin.map_or(new, |origin| new.origin(origin));
        new = self.top_xid.map_or(new, |xid| new.top_xid(xid));
        writer.append(&new).unwrap()
    }
}

impl BlockParts {
    fn random(id: u8, random: &mut Random) -> BlockParts {
        let image = random.one_in(4).then(|| {
            let start = 1 + random.below(PAGE_SIZE - 1);
            let hole =
                if random.one_in(3) { 0..0 } else { start..start + 1 + random.below(PAGE_SIZE - start) };
            let mut page = random.bytes(PAGE_SIZE);
            page[hole.clone()].fill(0);
            (page.try_into().unwrap(), hole)
        });
        BlockParts {
            id,
            rel: RelFile { tablespace: 1663, database: 5, number: 16384 + random.below(2) as u32 },
            fork: Fork::ALL[random.below(4)],
            number: random.below(1 << 31) as u32,
            will_init: random.one_in(4),
            image,
            data: random.data(u16::MAX.into()),
        }
    }

    fn to_new(&self) -> NewBlock<'_> {
        let mut new = NewBlock::new(self.id, self.rel, self.number).fork(self.fork).data(&self.data);
        if let Some((page, hole)) = &self.image {
            new = new.image(page, hole.clone());
        }
        if self.will_init { new.will_init() } else { new }
    }
}
