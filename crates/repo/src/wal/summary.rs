//! What planning needs to know of a segment, so that it need not decode it.

use std::ops::RangeInclusive;

use pgreel_wal::typed::database::{self, Database};
use pgreel_wal::typed::tablespace::{self, Tablespace};
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::typed::{heap, xact};
use pgreel_wal::{
    Lsn, Major, Malformed, Problem, ReadError, Reader, Record, Rmgr, Timeline, Timestamp, Xid, crc32c,
};
use serde::{Deserialize, Serialize};

use super::index::{Indexer, SegmentIndex};
use crate::{Identity, Note};

pub(super) const VERSION: u32 = 1;

/// A transaction that deletes or updates this many rows within one segment is notable.
pub const NOTABLE_CHANGES: u8 = 50;
/// Transactions whose ids are a multiple of this apart share a counter, which at worst makes one notable in vain.
const COUNTERS: usize = 1 << 14;

/// So much of a record that a segment's edge cuts is kept as it is, which is all of nearly every commit.
const KEPT_OF_FRAGMENT: usize = 160;
/// Of a record about pages only the header is of use later.
const KEPT_OF_PAGE_RECORD: usize = pgreel_wal::layout::RecordHeader::LEN;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// The timeline of the first page, where the segment before is to be found.
    pub first_timeline: Option<Timeline>,
    /// The rest of a record that began in an earlier segment.
    pub(super) lead: Option<Lead>,
    /// The first whole record, and the one that it links back to.
    pub(super) first: Option<(Lsn, Lsn)>,
    /// What the whole records hold, up to any damage.
    pub facts: Facts,
    /// The beginning of a record that goes on in the next segment.
    pub(super) cut: Option<(Lsn, Fragment)>,
    /// Where the records stop making sense. In a segment that is still being written, that is simply its end.
    pub damage: Option<Damage>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Lead {
    pub fragment: Fragment,
    /// How much of the record was still to come when this segment began.
    pub remaining: u32,
    /// Where the record ends, if that is in this segment.
    pub end: Lsn,
    pub abandoned: bool,
}

/// Enough of a piece of a record to check the whole record's CRC.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Fragment {
    pub kept: Vec<u8>,
    pub rest_len: u32,
    pub rest_crc: u32,
}

impl Fragment {
    fn of(bytes: &[u8]) -> Fragment {
        let keep = if bytes.len() <= KEPT_OF_FRAGMENT { bytes.len() } else { KEPT_OF_PAGE_RECORD };
        let (kept, rest) = bytes.split_at(keep);
        Fragment { kept: kept.to_vec(), rest_len: rest.len() as u32, rest_crc: crc32c(rest) }
    }

    pub(super) fn len(&self) -> u64 {
        self.kept.len() as u64 + u64::from(self.rest_len)
    }
}

/// WAL that was already wrong when it was archived. As a note, it is named after its segment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Damage {
    pub lsn: Lsn,
    pub problem: String,
}

impl Note for Damage {
    const FOLDER: &str = "damage";
}

impl Damage {
    /// Of a segment that begins at `start`, and whose stored copy has rotted.
    pub fn unreadable(start: Lsn) -> Damage {
        Damage { lsn: start, problem: "a stored copy that cannot be read".into() }
    }
}

impl From<ReadError> for Damage {
    fn from(error: ReadError) -> Damage {
        Damage { lsn: error.lsn, problem: error.problem.to_string() }
    }
}

/// What a run of records holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Facts {
    /// Start and end of the last record.
    pub last: Option<(Lsn, Lsn)>,
    /// By resource manager, a bit for each kind that occurs.
    kinds: Vec<u16>,
    pub outcomes: Option<Outcomes>,
    pub events: Vec<Event>,
    /// The transaction that began last, of those that wrote any of the records.
    pub newest_xid: Option<Xid>,
    /// The oldest and the newest transaction that an operator may look for: one that commits a change to the catalogs, or
    /// that deletes or updates many rows.
    pub notable: Option<(Xid, Xid)>,
}

/// Bounds on the commits and aborts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcomes {
    pub times: RangeInclusive<Timestamp>,
    /// With subtransactions. In numeric order, so a wraparound only makes the range wide.
    pub xids: RangeInclusive<Xid>,
}

/// A rare record, which the summary lists singly.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub lsn: Lsn,
    pub end: Lsn,
    pub what: WalEventKind,
}

/// The order of the variants is part of the format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WalEventKind {
    /// `time` is when it began, rounded down to a second.
    Checkpoint {
        redo: Lsn,
        time: Timestamp,
    },
    RestorePoint {
        name: Vec<u8>,
        time: Timestamp,
    },
    BackupEnd {
        start: Lsn,
    },
    Promotion {
        timeline: Timeline,
        time: Timestamp,
    },
    /// `limits` are the five `max_*` settings in the order of [`xlog::Parameters`].
    Parameters {
        limits: [u32; 5],
        wal_level_minimal: bool,
    },
    TablespaceCreated {
        oid: u32,
        path: Vec<u8>,
    },
    TablespaceDropped {
        oid: u32,
    },
    DatabaseDropped {
        oid: u32,
    },
}

impl Facts {
    /// Takes in the next record.
    #[inline]
    pub fn add(&mut self, record: &Record, major: Major) -> Result<(), Malformed> {
        self.add_counted(record, major, |_| 0)
    }

    /// `changes` tells how many rows a transaction or subtransaction has deleted and updated so far.
    #[inline]
    fn add_counted(
        &mut self,
        record: &Record,
        major: Major,
        changes: impl Fn(Xid) -> u8,
    ) -> Result<(), Malformed> {
        self.add_kind(record.rmgr(), record.kind());
        if record.xid() != Xid(0) {
            self.newest_xid = Some(self.newest_xid.map_or(record.xid(), |newest| newest.newer(record.xid())));
        }
        if Facts::reads(record.rmgr()) {
            self.add_content(record, major, changes)?;
        }
        self.last = Some((record.lsn(), record.end()));
        Ok(())
    }

    /// Whether more is noted of this resource manager's records than their kind.
    #[inline]
    pub(super) fn reads(rmgr: Rmgr) -> bool {
        matches!(rmgr, Rmgr::XLOG | Rmgr::TRANSACTION | Rmgr::DATABASE | Rmgr::TABLESPACE)
    }

    #[inline]
    pub(super) fn add_kind(&mut self, rmgr: Rmgr, kind: u8) {
        let index = usize::from(rmgr.0);
        if self.kinds.len() <= index {
            self.kinds.resize(index + 1, 0);
        }
        self.kinds[index] |= 1 << (kind >> 4);
    }

    /// Each kind of record that occurs.
    pub fn kinds(&self) -> impl Iterator<Item = (Rmgr, u8)> + '_ {
        let of = |(rmgr, &mask): (u8, &u16)| {
            (0..16).filter(move |bit| mask >> bit & 1 != 0).map(move |bit| (Rmgr(rmgr), bit << 4))
        };
        (0..=u8::MAX).zip(&self.kinds).flat_map(of)
    }

    /// The latest time that any of the records bears.
    pub fn latest_time(&self) -> Option<Timestamp> {
        let times = self.events.iter().filter_map(|event| match event.what {
            WalEventKind::Checkpoint { time, .. }
            | WalEventKind::RestorePoint { time, .. }
            | WalEventKind::Promotion { time, .. } => Some(time),
            _ => None,
        });
        times.chain(self.outcomes.as_ref().map(|outcomes| *outcomes.times.end())).max()
    }

    /// Where a server began to run with `wal_level = minimal`, if one did.
    pub fn minimal_wal(&self) -> Option<Lsn> {
        let is_minimal =
            |event: &&Event| matches!(event.what, WalEventKind::Parameters { wal_level_minimal: true, .. });
        self.events.iter().rfind(is_minimal).map(|event| event.lsn)
    }

    fn take_note(&mut self, xid: Xid) {
        self.notable =
            Some(self.notable.map_or((xid, xid), |(oldest, newest)| (oldest.older(xid), newest.newer(xid))));
    }

    fn add_content(
        &mut self,
        record: &Record,
        major: Major,
        changes: impl Fn(Xid) -> u8,
    ) -> Result<(), Malformed> {
        if let Some(outcome) = xact::parse(record, major)? {
            let (time, xid) = (outcome.time, outcome.xid);
            let all = self.outcomes.get_or_insert(Outcomes { times: time..=time, xids: xid..=xid });
            all.times = time.min(*all.times.start())..=time.max(*all.times.end());
            let mut rows = 0;
            for xid in outcome.subtransactions().chain([xid]) {
                rows += usize::from(changes(xid));
                all.xids = xid.min(*all.xids.start())..=xid.max(*all.xids.end());
            }
            // A loop that catches errors changes each row in a subtransaction of its own.
            let is_large = rows.max(outcome.subtransactions().len()) >= NOTABLE_CHANGES.into();
            if outcome.committed && (outcome.invalidates || outcome.dropped().len() != 0 || is_large) {
                self.take_note(xid);
            }
        } else if let Some(what) = WalEventKind::of(record)? {
            self.events.push(Event { lsn: record.lsn(), end: record.end(), what });
        }
        Ok(())
    }
}

impl WalEventKind {
    fn of(record: &Record) -> Result<Option<WalEventKind>, Malformed> {
        Ok(Some(
            match (
                xlog::parse(record)?.map(Xlog::widen),
                tablespace::parse(record)?,
                database::parse(record)?,
            ) {
                (Some(Xlog::FullCheckpoint { checkpoint, .. }), ..) => WalEventKind::Checkpoint {
                    redo: Lsn(checkpoint.redo.get()),
                    time: Timestamp::from_unix_micros(checkpoint.time.get().saturating_mul(1_000_000)),
                },
                (Some(Xlog::RestorePoint { time, name }), ..) => {
                    WalEventKind::RestorePoint { name: name.to_vec(), time }
                }
                (Some(Xlog::BackupEnd { start }), ..) => WalEventKind::BackupEnd { start },
                (Some(Xlog::EndOfRecovery { time, timeline, .. }), ..) => {
                    WalEventKind::Promotion { timeline, time }
                }
                (Some(Xlog::Parameters(set)), ..) => WalEventKind::Parameters {
                    limits: [
                        set.max_connections,
                        set.max_worker_processes,
                        set.max_wal_senders,
                        set.max_prepared_transactions,
                        set.max_locks_per_transaction,
                    ]
                    .map(|limit| limit.get()),
                    wal_level_minimal: set.wal_level == 0,
                },
                (_, Some(Tablespace::Create { oid, path }), _) => {
                    WalEventKind::TablespaceCreated { oid, path: path.to_vec() }
                }
                (_, Some(Tablespace::Drop { oid }), _) => WalEventKind::TablespaceDropped { oid },
                (.., Some(Database::Drop { database, .. })) => {
                    WalEventKind::DatabaseDropped { oid: database }
                }
                _ => return Ok(None),
            },
        ))
    }
}

/// Makes the summary and the index of one segment, checking the CRC of every whole record on the way.
pub struct Summarizer {
    identity: Identity,
    start: Lsn,
    reader: Reader,
    summary: Summary,
    /// Rows deleted and updated, by transaction.
    changes: Box<[u8; COUNTERS]>,
    /// It gives up at a record that it cannot read.
    indexer: Option<Indexer>,
}

impl Summarizer {
    /// For the segment of this cluster that begins at `start`.
    pub fn new(identity: Identity, start: Lsn) -> Summarizer {
        Summarizer {
            identity,
            start,
            reader: Reader::new(),
            summary: Summary::default(),
            changes: Box::new([0; COUNTERS]),
            indexer: Some(Indexer::new(identity.major)),
        }
    }

    /// Takes in the next whole pages.
    pub fn feed(&mut self, pages: &[u8]) {
        if self.summary.damage.is_none() {
            self.summary.damage = self.read(pages).err();
        }
    }

    fn read(&mut self, pages: &[u8]) -> Result<(), Damage> {
        if self.reader.origin().is_none() {
            let wrong = |problem| ReadError { lsn: self.start, problem };
            let origin = pgreel_wal::Origin::parse(pages).map_err(wrong)?;
            if (Identity::from(origin), origin.start) != (self.identity, self.start) {
                return Err(wrong(Problem::PageHeader("the identity of another segment")).into());
            }
            self.summary.first_timeline = Some(origin.timeline);
        }
        let mut records = self.reader.feed(pages);
        let error = loop {
            match records.next_record() {
                Ok(None) => return Ok(()),
                Ok(Some(record)) => {
                    self.summary.first.get_or_insert((record.lsn(), record.prev()));
                    self.indexer.take_if(|indexer| indexer.add(&record).is_err());
                    if heap::changes_row(&record).is_some() {
                        let count = &mut self.changes[record.xid().0 as usize % COUNTERS];
                        *count = count.saturating_add(1);
                        if *count >= NOTABLE_CHANGES {
                            self.summary.facts.take_note(record.xid());
                        }
                    }
                    let changes = |xid: Xid| self.changes[xid.0 as usize % COUNTERS];
                    if let Err(malformed) =
                        self.summary.facts.add_counted(&record, self.identity.major, changes)
                    {
                        break ReadError { lsn: record.lsn(), problem: Problem::Malformed(malformed) };
                    }
                }
                Err(error) => break error,
            }
        };
        // A switch that straddles the edge leaves this segment with its last bytes and nothing else. The next summary has the
        // last word on whether it was one.
        let after_switch = error.problem == Problem::Unwritten
            && self.summary.first.is_none()
            && self.reader.unfinished().is_none()
            && self.reader.continuation().is_some_and(|lead| lead.len < KEPT_OF_PAGE_RECORD);
        if after_switch { Ok(()) } else { Err(error.into()) }
    }

    /// A damaged segment has no index.
    pub fn finish_with_index(mut self) -> (Summary, Option<SegmentIndex>) {
        let indexer = self.indexer.take().filter(|_| self.summary.damage.is_none());
        let index = indexer.map(|indexer| indexer.finish(&self.reader));
        (self.finish(), index)
    }

    pub fn finish(mut self) -> Summary {
        self.summary.lead = self.reader.continuation().map(|lead| Lead {
            fragment: Fragment::of(&lead.bytes),
            remaining: lead.len as u32,
            end: lead.end,
            abandoned: lead.abandoned,
        });
        if self.summary.damage.is_none() {
            self.summary.cut = self.reader.unfinished().map(|(lsn, bytes)| (lsn, Fragment::of(bytes)));
        }
        self.summary
    }
}

impl Summary {
    /// Whether a record ends in the segment, of which only the bytes before `end` are written.
    pub fn ends_a_record_by(&self, end: Lsn) -> bool {
        let is_whole = |lead: &Lead| !lead.abandoned && !self.is_inside_record() && lead.end <= end;
        self.first.is_some() || self.lead.as_ref().is_some_and(is_whole)
    }

    /// Whether the segment lies wholly inside one record, so that the record's beginning is further back.
    pub fn is_inside_record(&self) -> bool {
        self.lead.as_ref().is_some_and(|lead| !lead.abandoned && lead.fragment.len() < lead.remaining.into())
    }
}
