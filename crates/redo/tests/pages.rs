//! Page redo against damaged and unfamiliar input, made from records that real servers wrote.
//!
//! That sound records give PostgreSQL's bytes is for the oracle to show.

// The module is private, and these tests need a process of their own: a test that starts a server gives up root.
#[allow(dead_code)]
#[path = "../src/page/mod.rs"]
mod page;

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use fastrand::Rng;
use page::{Action, Context, Effect, PageError, Unsupported, apply, inspect, supports, visibility};
use pgreel_datadir::PAGE_SIZE;
use pgreel_datadir::page::{self as header, Page};
use pgreel_testkit::{Corpus, Options, Postgres, test_each_major, workloads};
use pgreel_wal::write::{Assembler, NewBlock, NewRecord, seal};
use pgreel_wal::{Block, Fork, Lsn, Major, Reader, Record, Rmgr};

/// One change to one page.
struct Sample {
    bytes: Vec<u8>,
    end: Lsn,
    id: u8,
    action: Action,
    before: Box<Page>,
}

impl Sample {
    fn record(&self) -> Record<'_> {
        Record::parse(Lsn(0), self.end, &self.bytes).unwrap()
    }
}

fn effects(record: &Record, major: Major) -> Result<Vec<Effect>, Unsupported> {
    let mut effects = Vec::new();
    inspect(record, major, &mut |effect| effects.push(effect)).map(|()| effects)
}

fn refusal(new: &NewRecord, major: Major) -> Option<Unsupported> {
    let mut assembler = Assembler::new();
    let bytes = assembler.assemble(new).unwrap();
    seal(bytes, Lsn(0));
    effects(&Record::parse(Lsn(0), Lsn(1), bytes).unwrap(), major).err()
}

/// Replays the main forks of the `pages` workload in memory, and keeps some changes of each kind and block id.
fn samples(postgres: &Postgres, context: &Context) -> Vec<Sample> {
    let options = Options { full_page_writes: false, segment_size_mb: 1, ..Options::default() };
    let corpus = Corpus::record(&workloads::PAGES, postgres, &options);
    let from_base = |block: &Block| {
        let mut page = Box::new([0; PAGE_SIZE]);
        let dir = match block.rel.database {
            0 => "global".to_owned(),
            database => format!("base/{database}"),
        };
        let file = File::open(corpus.base_dir().join(format!("{dir}/{}", block.rel.number)));
        // A page that the backup lacks stays zeros.
        let _ =
            file.and_then(|file| file.read_exact_at(&mut *page, u64::from(block.number) * PAGE_SIZE as u64));
        page
    };

    let (mut reader, mut pages, mut seen, mut samples) =
        (Reader::new(), HashMap::new(), HashMap::new(), Vec::new());
    for segment in corpus.segments() {
        let segment = std::fs::read(segment).unwrap();
        let mut records = reader.feed(&segment);
        while let Some(record) = records.next_record().unwrap() {
            if record.blocks().next().is_none() {
                continue;
            }
            for effect in effects(&record, context.major).unwrap() {
                let Effect::Block { id, action } = effect else { continue };
                let block = record.block(id).unwrap();
                if block.fork != Fork::Main {
                    continue;
                }
                let page = pages.entry((block.rel, block.number)).or_insert_with(|| from_base(&block));
                let count: &mut u32 = seen.entry((record.rmgr(), record.kind(), id)).or_default();
                *count += 1;
                if count.is_power_of_two() {
                    let bytes = record.bytes().to_vec();
                    samples.push(Sample { bytes, end: record.end(), id, action, before: page.clone() });
                }
                apply(&record, id, page, context).unwrap();
            }
        }
    }
    assert!(seen.len() > 120, "the workload reached only {} kinds of change", seen.len());
    samples
}

test_each_major!(survives_bad_input);

fn survives_bad_input(postgres: &Postgres) {
    let context = Context { major: Major::try_from(postgres.major()).unwrap(), hint_bits_logged: true };
    let mut random = Rng::with_seed(postgres.major().into());
    for sample in samples(postgres, &context) {
        let record = sample.record();
        println!("{} {:#04X}, block {}", record.rmgr(), record.kind(), sample.id);
        depends_on_the_page_only_as_declared(&sample, &context);
        refuses_more_than_it_knows(&record, context.major);
        for _ in 0..100 {
            never_panics(&sample, &context, &mut random);
        }
    }
}

fn depends_on_the_page_only_as_declared(sample: &Sample, context: &Context) {
    let replay = |mut page: Page| apply(&sample.record(), sample.id, &mut page, context).map(|()| page);
    let after = replay(*sample.before).unwrap();
    assert!(replay(after) == Ok(after), "a second replay changed the page");
    if sample.action == Action::Replace {
        assert!(replay([0xFF; PAGE_SIZE]) == Ok(after), "the old contents showed through");
    } else {
        assert_eq!(replay([0; PAGE_SIZE]).err(), Some(PageError::Uninitialised));
    }
}

fn refuses_more_than_it_knows(record: &Record, major: Major) {
    let blocks: Vec<Block> = record.blocks().collect();
    let verdict = |blocks: &[Block], main: &[u8]| {
        let blocks: Vec<_> = blocks.iter().cloned().map(NewBlock::from).collect();
        refusal(&NewRecord::new(record.rmgr(), record.kind()).blocks(&blocks).main_data(main), major)
    };
    let main = record.main_data();
    assert_eq!(verdict(&blocks, main), None);

    // A sequence's tuple is whatever follows its header, and some records may have any blocks.
    if record.rmgr() != Rmgr::SEQUENCE {
        assert_eq!(verdict(&blocks, &[main, &[0]].concat()), Some(Unsupported::Length));
    }
    if !matches!(record.rmgr(), Rmgr::GENERIC | Rmgr::XLOG) {
        let stranger = Block { id: 32, data: &[], ..blocks[0].clone() };
        assert_eq!(verdict(&[&blocks[..], &[stranger]].concat(), main), Some(Unsupported::Blocks));
    }
    for index in 0..blocks.len() {
        let mut flipped = blocks.clone();
        flipped[index].will_init ^= true;
        assert_eq!(verdict(&flipped, main), Some(Unsupported::Blocks));
    }
}

/// Damages the page, the record or both. Any outcome will do but a panic.
fn never_panics(sample: &Sample, context: &Context, random: &mut Rng) {
    let (mut page, mut bytes) = (*sample.before, sample.bytes.clone());
    let (lower, upper) = (header::header(&page).lower.into(), header::header(&page).upper.into());
    let (main, len) = (bytes.len() - sample.record().main_data().len(), bytes.len());
    for _ in 0..=random.usize(..3) {
        let target = match random.usize(..7) {
            0 => &mut page[10..20],
            1 => &mut page[..lower],
            2 => &mut page[upper..],
            3 => &mut page[PAGE_SIZE - 16..],
            4 => &mut bytes[main..len.min(main + 32)],
            5 => &mut bytes[16..len.min(96)],
            _ => &mut bytes[..],
        };
        if let Some(byte) = target.get_mut(random.usize(..target.len().max(1))) {
            let choices =
                [0, 0xFF, byte.wrapping_add(1), byte.wrapping_sub(1), *byte ^ 1 << random.usize(..8)];
            *byte = choices[random.usize(..choices.len())];
        }
    }
    let Ok(record) = Record::parse(Lsn(0), sample.end, &bytes) else { return };
    let _ = effects(&record, context.major);
    let _ = apply(&record, sample.id, &mut page, context);
    let _ = page::heap_free_space(&page);
}

#[test]
fn exactly_the_supported_kinds_have_a_routine() {
    for &major in Major::ALL {
        for (rmgr, kind) in (0..=u8::MAX).flat_map(|rmgr| (0..16).map(move |kind| (Rmgr(rmgr), kind << 4))) {
            let verdict = refusal(&NewRecord::new(rmgr, kind), major);
            assert_eq!(verdict != Some(Unsupported::Kind), supports(major, rmgr, kind), "{rmgr} {kind:#04X}");
        }
    }
}

#[test]
fn truncating_a_map_page_clears_what_clearing_each_later_block_would() {
    let first = visibility::HEAP_BLOCKS_PER_PAGE;
    let mut full = [0; PAGE_SIZE];
    header::init(&mut full);
    full[header::HEADER_SIZE..].fill(0xFF);
    for kept in [1, 2, 3, 4, 5, 1000, first - 1] {
        let (mut truncated, mut cleared) = (full, full);
        visibility::truncate(&mut truncated, first + kept);
        for block in first + kept..2 * first {
            assert!(visibility::clear(&mut cleared, block, visibility::BOTH_BITS));
        }
        assert!(truncated == cleared, "{kept} blocks kept");
    }
}
