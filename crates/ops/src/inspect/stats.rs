//! `wal stats`: where the volume goes.

use std::collections::{BTreeSet, HashMap};

use pgreel_base::{Progress, Result};
use pgreel_history::{OwnedRecord, instant};
use pgreel_snapshot::catalog::{Catalog, Catalogs, Edit, FIRST_USER_OID, Name};
use pgreel_wal::typed::xact;
use pgreel_wal::{Block, Lsn, Major, Record, RelFile, Rmgr};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::names::NameOrigin;
use super::outline::Rows;
use super::reading::Reading;
use super::source::Place;
use super::{Source, kinds};

const INTERVALS: i64 = 20;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Share {
    pub records: u64,
    /// Without images.
    pub record_bytes: u64,
    pub image_bytes: u64,
}

impl Share {
    pub fn bytes(&self) -> u64 {
        self.record_bytes + self.image_bytes
    }

    #[inline]
    fn add(&mut self, other: Share) {
        self.records += other.records;
        self.record_bytes += other.record_bytes;
        self.image_bytes += other.image_bytes;
    }
}

#[derive(Debug, Serialize)]
pub struct Stats {
    /// Where the first record begins and the last one ends.
    pub from: Option<Lsn>,
    pub to: Option<Lsn>,
    pub total: Share,
    /// These two are sorted by volume.
    pub kinds: Vec<Kind>,
    pub relations: Vec<Relation>,
    pub over_time: Vec<Interval>,
}

#[derive(Debug, Serialize)]
pub struct Kind {
    pub rmgr: String,
    pub kind: String,
    #[serde(flatten)]
    pub share: Share,
}

/// A record counts for the relation of its first block.
#[derive(Debug, Serialize)]
pub struct Relation {
    pub database: Option<String>,
    pub database_oid: u32,
    #[serde(flatten)]
    pub name: Name,
    #[serde(flatten)]
    pub share: Share,
}

/// WAL counts for the time of the commit that follows it.
#[derive(Debug, Serialize)]
pub struct Interval {
    pub start: jiff::Timestamp,
    pub seconds: i64,
    pub bytes: u64,
}

#[derive(Default)]
struct Tally {
    span: Option<(Lsn, Lsn)>,
    /// By resource manager, then by kind.
    kinds: Vec<[Share; 16]>,
    relations: FxHashMap<RelFile, Share>,
    /// Bytes by second, and the bytes since the last commit.
    seconds: Vec<(i64, u64)>,
    untimed: u64,
    /// What names are followed by.
    kept: Vec<OwnedRecord>,
}

impl Tally {
    #[inline]
    fn kind(&mut self, rmgr: usize, kind: usize) -> &mut Share {
        if self.kinds.len() <= rmgr {
            self.kinds.resize(rmgr + 1, Default::default());
        }
        &mut self.kinds[rmgr][kind]
    }

    #[inline]
    fn time(&mut self, second: i64) {
        match self.seconds.last_mut() {
            Some((last, bytes)) if *last == second => *bytes += self.untimed,
            _ => self.seconds.push((second, self.untimed)),
        }
        self.untimed = 0;
    }

    /// `first` is the record's first block, and `others` are the rest.
    #[inline]
    fn count<'a>(
        &mut self,
        record: &Record,
        first: Option<Block<'a>>,
        others: impl Iterator<Item = Block<'a>>,
        major: Major,
    ) {
        let rel = first.as_ref().map(|block| block.rel);
        let images = first.into_iter().chain(others).filter_map(|block| block.image);
        let image_bytes = images.map(|image| image.bytes.len() as u64).sum();
        let share =
            Share { records: 1, record_bytes: record.written_len() as u64 - image_bytes, image_bytes };
        self.kind(record.rmgr().0.into(), (kinds::kind_of(record) >> 4).into()).add(share);
        if let Some(rel) = rel {
            self.relations.entry(rel).or_default().add(share);
        }
        self.span.get_or_insert((record.lsn(), record.end())).1 = record.end();
        self.untimed += share.bytes();
        if let Ok(Some(outcome)) = xact::parse(record, major) {
            self.time(outcome.time.0.div_euclid(1_000_000));
        }
    }

    fn add(&mut self, next: &Tally) {
        self.span = self.span.into_iter().chain(next.span).reduce(|first, last| (first.0, last.1));
        for (rmgr, shares) in next.kinds.iter().enumerate() {
            shares.iter().enumerate().for_each(|(kind, &share)| self.kind(rmgr, kind).add(share));
        }
        next.relations.iter().for_each(|(&rel, &share)| self.relations.entry(rel).or_default().add(share));
        for &(second, bytes) in &next.seconds {
            self.untimed += bytes;
            self.time(second);
        }
        self.untimed += next.untimed;
    }
}

/// The last name of each file and database, so that those which are gone by the end have one too.
#[derive(Default)]
struct LastNames {
    /// By database and file number.
    files: HashMap<(u32, u32), Name>,
    databases: HashMap<u32, String>,
}

impl LastNames {
    fn take_edit(&mut self, edit: &Edit, catalogs: &Catalogs) {
        for row in edit.old.iter().chain(&edit.new) {
            match edit.catalog {
                Catalog::Class => {
                    self.files.insert((edit.database, row.file_number()), catalogs.namer(edit.database)(row));
                }
                Catalog::Database => {
                    self.databases.extend(row.name().map(|name| (row.oid(), catalogs.shared_text(name))))
                }
                _ => {}
            }
        }
    }

    fn take_database(&mut self, database: u32, catalogs: &Catalogs) {
        for name in catalogs.all_names(database) {
            // Shared catalogs are listed in each database's `pg_class`.
            if name.number < FIRST_USER_OID {
                self.files.insert((0, name.number), name.clone());
            }
            self.files.insert((database, name.number), name);
        }
        self.databases.extend(catalogs.database_name(database).map(|name| (database, name)));
    }
}

pub fn stats(source: &Source, progress: &dyn Progress) -> Result<Stats> {
    let major = source.identity.major;
    let reading = Reading::plan(source, Rows::None)?;
    let mut origin = NameOrigin::new(source, reading.names_begin)?;
    if reading.moves_catalogs {
        origin.find_files(&reading.for_names, progress)?;
    }
    let mut numbers: BTreeSet<u64> = source.numbers_in_range().iter().copied().collect();
    // In a plain directory, names would cost reading all that lies before the range.
    if matches!(source.place, Place::Archive { .. }) {
        numbers.extend(&reading.for_names);
    }
    let mut names = origin.begin_pass();
    let for_names = names.records();
    let count = |tally: &mut Tally, record: &Record| {
        let mut blocks = record.blocks();
        let first = blocks.next();
        if for_names.include(record, first.as_ref()) {
            tally.kept.push(OwnedRecord::new(record));
        }
        if source.range.contains(&record.lsn()) {
            tally.count(record, first, blocks, major);
        }
    };
    let (mut total, mut last_names) = (Tally::default(), LastNames::default());
    names.scan(&numbers, progress, count, |names, _, tally| {
        total.add(&tally);
        for record in &tally.kept {
            if let Some((outcome, edits)) = names.take(&record.record()) {
                edits.iter().for_each(|edit| last_names.take_edit(edit, names.catalogs()));
                names.follower.settle(&edits, outcome.committed);
            }
        }
    })?;

    for database in total.relations.keys().map(|rel| rel.database).collect::<BTreeSet<u32>>() {
        last_names.take_database(database, names.catalogs());
    }
    let relation = |(rel, &share): (&RelFile, &Share)| Relation {
        database: last_names.databases.get(&rel.database).cloned(),
        database_oid: rel.database,
        name: last_names.files.get(&(rel.database, rel.number)).cloned().unwrap_or(Name::unknown(rel.number)),
        share,
    };
    let mut relations: Vec<Relation> = total.relations.iter().map(relation).collect();
    relations.sort_by_key(|relation| {
        (std::cmp::Reverse(relation.share.bytes()), relation.database_oid, relation.name.number)
    });

    let (mut kinds, mut sum) = (Vec::new(), Share::default());
    for (rmgr, shares) in (0..=u8::MAX).map(Rmgr).zip(&total.kinds) {
        for (kind, &share) in (0..16).zip(shares).filter(|(_, share)| share.records > 0) {
            sum.add(share);
            kinds.push(Kind { rmgr: rmgr.to_string(), kind: kinds::name(major, rmgr, kind << 4), share });
        }
    }
    kinds.sort_by_key(|kind| std::cmp::Reverse(kind.share.bytes()));
    Ok(Stats {
        from: total.span.map(|span| span.0),
        to: total.span.map(|span| span.1),
        total: sum,
        kinds,
        relations,
        over_time: intervals(total),
    })
}

fn intervals(mut tally: Tally) -> Vec<Interval> {
    let seconds = || tally.seconds.iter().map(|&(second, _)| second);
    let (Some(first), Some(last)) = (seconds().min(), seconds().max()) else { return Vec::new() };
    tally.time(last);
    let width = (last - first) / INTERVALS + 1;
    let interval = |index: i64| Interval {
        start: instant(pgreel_wal::Timestamp((first + index * width).saturating_mul(1_000_000))),
        seconds: width,
        bytes: 0,
    };
    let mut intervals: Vec<Interval> = (0..=(last - first) / width).map(interval).collect();
    for (second, bytes) in tally.seconds {
        intervals[((second - first) / width) as usize].bytes += bytes;
    }
    intervals
}
