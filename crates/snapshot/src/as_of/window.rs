//! Replays some pages of one fork, in one pass over the stretches of WAL that they need.

use std::ops::Range;

use pgreel_base::{Error, ErrorKind, Result, parallel};
use pgreel_datadir::page::{self as header, Page};
use pgreel_datadir::{PAGE_SIZE, RelationPath, SEGMENT_PAGES};
use pgreel_redo::page::{self, Action, Context, Effect};
use pgreel_repo::wal::index::ForkId;
use pgreel_wal::{Lsn, Record};

use super::forks::Lineage;
use super::{AsOf, needs_postgres};

/// Where the part of a block's history begins that still matters.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    /// At the fork's origin, for all that is known so far.
    Origin,
    /// With zeros, at this truncation.
    Cut(Lsn),
    /// At a record that replaces the page, in the stretch that begins here.
    Replaced(Lsn),
}

/// One stretch, as far as it is about one generation of the fork.
struct Visit {
    fork: ForkId,
    wal: Range<Lsn>,
    stretch: u32,
}

enum State {
    Sound {
        page: Box<Page>,
        is_changed: bool,
    },
    /// Only a record that replaces the page helps. Without an error, one is expected.
    Unusable(Option<Error>),
}

/// The pages of these blocks, which are in rising order. A page that cannot be made fails alone.
pub(super) fn replay(as_of: &AsOf, lineage: &Lineage, blocks: &[u32]) -> Result<Vec<Result<Box<Page>>>> {
    let (starts, visits) = plan(as_of, lineage, blocks)?;
    let window = Window { as_of, lineage };
    let mut states = Vec::with_capacity(blocks.len());
    let at_a_time = as_of.files.pages_ahead();
    for (blocks, starts) in blocks.chunks(at_a_time).zip(starts.chunks(at_a_time)) {
        let from_origin = blocks.iter().zip(starts).filter(|(_, start)| **start == Start::Origin);
        as_of.files.prefetch(from_origin.filter_map(|(&block, _)| lineage.stored(block)));
        for (&block, &start) in blocks.iter().zip(starts) {
            states.push(window.first_state(block, start)?);
        }
    }

    let stretches = &as_of.stretches;
    let keep = stretches.can_keep(visits.iter().map(|visit| visit.stretch));
    let read = |visit: &Visit| {
        stretches.read(visit.stretch, keep, |fork, block| {
            fork == visit.fork && blocks.binary_search(&block).is_ok()
        })
    };
    parallel::ordered(&visits, stretches.threads().min(visits.len()), read, |read| {
        for (visit, records) in visits.iter().zip(read) {
            let records = records?;
            for &reference in records.references(visit.fork) {
                let Ok(index) = blocks.binary_search(&reference.block) else { continue };
                let record = records.record(reference);
                let is_moot =
                    matches!(starts[index], Start::Cut(lsn) | Start::Replaced(lsn) if record.lsn() < lsn);
                if !is_moot && visit.wal.contains(&record.lsn()) {
                    window.apply(&record, reference.id, reference.block, &mut states[index])?;
                }
            }
        }
        Result::<()>::Ok(())
    })?;
    Ok(blocks.iter().zip(states).map(|(&block, state)| window.finish(block, state)).collect())
}

/// Goes back through the lists of blocks until each block's start is known. The visits are in the order of the WAL.
fn plan(as_of: &AsOf, lineage: &Lineage, blocks: &[u32]) -> Result<(Vec<Start>, Vec<Visit>)> {
    let (mut starts, mut visits) = (vec![Start::Origin; blocks.len()], Vec::new());
    let (first, last, mut open) = (blocks[0], blocks[blocks.len() - 1], blocks.len());
    for (generation, wal) in lineage.generations() {
        for &list in as_of.lists.of(generation.fork).iter().rev() {
            let place = as_of.stretches.place(list.stretch);
            if open == 0 || place.end <= wal.start {
                break;
            }
            if place.start >= wal.end {
                continue;
            }
            let (referred, mut is_needed) = (as_of.lists.read(list)?, false);
            let near = referred[referred.partition_point(|(block, _)| *block < first)..].iter();
            for &(block, is_replaced) in near.take_while(|(block, _)| *block <= last) {
                let Ok(index) = blocks.binary_search(&block) else { continue };
                let since = generation.cut_of(block).unwrap_or(wal.start);
                if starts[index] != Start::Origin || place.end <= since {
                    continue;
                }
                is_needed = true;
                // In a stretch that is only partly this generation's, the replacement may be another's.
                if is_replaced && since <= place.start && place.end <= wal.end {
                    starts[index] = Start::Replaced(place.start);
                    open -= 1;
                }
            }
            if is_needed {
                visits.push(Visit { fork: generation.fork, wal: wal.clone(), stretch: list.stretch });
            }
        }
        for (start, &block) in starts.iter_mut().zip(blocks).filter(|(start, _)| **start == Start::Origin) {
            if let Some(lsn) = generation.cut_of(block) {
                *start = Start::Cut(lsn);
                open -= 1;
            }
        }
    }
    visits.reverse();
    Ok((starts, visits))
}

struct Window<'a> {
    as_of: &'a AsOf,
    lineage: &'a Lineage,
}

impl Window<'_> {
    fn checksums(&self) -> bool {
        self.as_of.files.backup.control.checksums_enabled()
    }

    fn first_state(&self, block: u32, start: Start) -> Result<State> {
        if let Start::Replaced(_) = start {
            return Ok(State::Unusable(None));
        }
        let mut page = Box::new([0; PAGE_SIZE]);
        match self.as_of.read_stored(self.lineage, block, &mut page) {
            Ok(()) => Ok(State::Sound { page, is_changed: false }),
            Err(error) if error.is_loss() => Ok(State::Unusable(Some(error))),
            Err(error) => Err(error),
        }
    }

    fn apply(&self, record: &Record, block_id: u8, block: u32, state: &mut State) -> Result<()> {
        let (major, mut found) = (self.as_of.files.backup.control.major(), None);
        page::inspect(record, major, &mut |effect| match effect {
            Effect::Block { id, action } if id == block_id => found = Some(action),
            _ => {}
        })
        .map_err(|problem| needs_postgres(format_args!("the record at {}: {problem}", record.lsn())))?;
        // The record only holds a lock on the page.
        let Some(action) = found else { return Ok(()) };
        if action == Action::Replace {
            *state = State::Sound { page: Box::new([0; PAGE_SIZE]), is_changed: true };
        }
        let State::Sound { page, is_changed } = state else { return Ok(()) };
        let is_valid = |page: &Page| {
            if self.checksums() { header::verify(page, block) } else { header::verify_header(page) }
        };
        let problem = if !*is_changed && !is_valid(page) {
            Some("it is damaged in the backup".to_owned())
        } else if action == Action::Edit && header::is_new(page) {
            Some("it is not there".to_owned())
        } else {
            let settings = self.as_of.hints_logged.iter().rfind(|(lsn, _)| *lsn <= record.lsn());
            let context = Context { major, hint_bits_logged: settings.is_some_and(|(_, logged)| *logged) };
            page::apply(record, block_id, page, &context).err().map(|error| error.to_string())
        };
        *is_changed = true;
        if let Some(problem) = problem {
            let problem = format!("the record at {} cannot be replayed on it: {problem}", record.lsn());
            let error = self.failure(block, &problem).with_hint("`pgreel restore` lets PostgreSQL try.");
            *state = State::Unusable(Some(error));
        }
        Ok(())
    }

    fn finish(&self, block: u32, state: State) -> Result<Box<Page>> {
        match state {
            State::Sound { mut page, is_changed } => {
                if is_changed && self.checksums() {
                    header::set_checksum(&mut page, block);
                }
                Ok(page)
            }
            State::Unusable(Some(error)) => Err(error),
            State::Unusable(None) => Err(self
                .failure(block, "no record replaces it where the index says so")
                .with_hint("`pgreel verify` mends an index.")),
        }
    }

    fn failure(&self, block: u32, problem: &str) -> Error {
        let (fork, layout) = (self.lineage.fork, self.as_of.files.backup.control.layout());
        let path =
            RelationPath { rel: fork.rel, fork: fork.fork(), segment: block / SEGMENT_PAGES }.format(layout);
        Error::new(ErrorKind::Damaged, format!("block {block} of {path} cannot be made: {problem}"))
    }
}
