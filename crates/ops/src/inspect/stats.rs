//! `wal stats`: where the volume goes.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use pgreel_base::Progress;
use pgreel_history::instant;
use pgreel_wal::typed::xact;
use pgreel_wal::{Lsn, Record, RelFile, Rmgr};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::catalog::{Catalog, Name};
use super::scan::Kept;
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
    kept: Vec<Kept>,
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

pub fn stats(source: &Source, progress: &dyn Progress) -> Result<Stats> {
    // A plain directory has no summaries, and making them would double the work.
    let spans =
        matches!(source.place, Place::Archive(_)).then(|| source.spans(source.names_begin())).transpose()?;
    let (before, with_maps) = spans.map(|spans| (spans.wanted, spans.with_relation_maps)).unwrap_or_default();
    let numbers: BTreeSet<u64> = source.numbers_in_range().iter().copied().chain(before).collect();
    let (mut follower, files) = source.follow(&with_maps)?;
    let major = source.identity.major;
    let count = |tally: &mut Tally, record: &Record| {
        let mut blocks = record.blocks();
        let first = blocks.next();
        let outcome = xact::parse(record, major).ok().flatten();
        if files.concern(record, first.as_ref())
            || outcome.is_some_and(|outcome| outcome.invalidates || !outcome.committed)
        {
            tally.kept.push(Kept::new(record));
        }
        if !source.range.contains(&record.lsn()) {
            return;
        }
        let rel = first.as_ref().map(|block| block.rel);
        let image_bytes = first
            .into_iter()
            .chain(blocks)
            .filter_map(|block| block.image)
            .map(|image| image.bytes.len() as u64)
            .sum();
        let share =
            Share { records: 1, record_bytes: record.bytes().len() as u64 - image_bytes, image_bytes };
        tally.kind(record.rmgr().0.into(), (kinds::kind_of(record) >> 4).into()).add(share);
        if let Some(rel) = rel {
            tally.relations.entry(rel).or_default().add(share);
        }
        tally.span.get_or_insert((record.lsn(), record.end())).1 = record.end();
        tally.untimed += share.bytes();
        if let Some(outcome) = outcome {
            tally.time(outcome.time.0.div_euclid(1_000_000));
        }
    };

    let size = source.identity.segment_size.bytes();
    progress.begin("reading", numbers.len() as u64 * size);
    let (mut total, mut last) = (Tally::default(), None);
    // Relations and databases that are gone by the end keep the name that they had last.
    let (mut former, mut former_databases) = (HashMap::<(u32, u32), Name>::new(), HashMap::new());
    source.scan(&Vec::from_iter(numbers), count, |number, tally| {
        if last.replace(number) != Some(number) {
            progress.advance(size);
            follower.enter(number)?;
        }
        total.add(&tally);
        for record in tally.kept.iter().map(Kept::record) {
            let Ok(Some(outcome)) = xact::parse(&record, major) else {
                follower.apply(&record);
                continue;
            };
            let edits = follower.take_edits(&outcome);
            for (edit, row) in
                edits.iter().flat_map(|edit| edit.old.iter().chain(&edit.new).map(move |row| (edit, row)))
            {
                match edit.catalog {
                    Catalog::Class => {
                        let name = follower.tables.qualify(edit.database, row);
                        former.insert((edit.database, name.number), name);
                    }
                    Catalog::Database => _ = former_databases.insert(row.oid(), row.name()),
                    _ => {}
                }
            }
            follower.settle(&edits, outcome.committed);
        }
        Ok(true)
    })?;

    // Shared catalogs are listed in each database's `pg_class`.
    let databases: BTreeSet<u32> = total.relations.keys().map(|rel| rel.database).collect();
    for &database in &databases {
        for name in follower.tables.all_names(database) {
            former.extend((name.number < 16384).then(|| ((0, name.number), name.clone())));
            former.insert((database, name.number), name);
        }
    }
    let database_name = |oid: u32| {
        follower.tables.name_of(0, Catalog::Database, oid).or(former_databases.get(&oid).cloned().flatten())
    };
    let databases: BTreeMap<u32, Option<String>> =
        databases.into_iter().map(|oid| (oid, database_name(oid))).collect();
    let relation = |(rel, &share): (&RelFile, &Share)| Relation {
        database: databases[&rel.database].clone(),
        database_oid: rel.database,
        name: former
            .get(&(rel.database, rel.number))
            .cloned()
            .unwrap_or(Name { number: rel.number, ..Name::default() }),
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
