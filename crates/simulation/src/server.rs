//! A primary that writes real WAL, and remembers all of it.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use jiff::Timestamp;
use pgreel_history::wal_time;
use pgreel_ops::intake::Source;
use pgreel_wal::typed::{xact, xlog};
use pgreel_wal::write::{Identity, NewRecord, Writer};
use pgreel_wal::{FileName, Lsn, Major, Rmgr, Segment, SegmentSize, Timeline, Xid};

pub const SYSTEM_ID: u64 = 7;
const FIRST_RECORD: u64 = pgreel_wal::layout::LongPageHeader::LEN as u64;

pub fn segment_size() -> SegmentSize {
    SegmentSize::new(1 << 20).expect("a megabyte is a segment size")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Commit,
    Checkpoint,
    BackupEnd(Lsn),
    Promotion { from: Timeline, to: Timeline },
    MinimalWal,
    Switch,
}

/// All of a segment's records fit into its first page.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub kind: Kind,
    pub time: Timestamp,
    pub lsn: Lsn,
    pub end: Lsn,
    /// The timeline on which it was written first.
    pub timeline: Timeline,
}

impl Record {
    fn parts(&self) -> (Rmgr, u8, Vec<u8>) {
        let (time, lsn) = (wal_time(self.time).0.to_le_bytes(), self.lsn.0.to_le_bytes());
        match self.kind {
            Kind::Commit => (Rmgr::TRANSACTION, xact::COMMIT, time.to_vec()),
            Kind::Checkpoint => {
                // The redo pointer comes first, and the time in seconds after the counters.
                let data = [&lsn[..], &[0; 56], &self.time.as_second().to_le_bytes(), &[0; 16]];
                (Rmgr::XLOG, xlog::CHECKPOINT_ONLINE, data.concat())
            }
            Kind::BackupEnd(start) => (Rmgr::XLOG, xlog::BACKUP_END, start.0.to_le_bytes().to_vec()),
            Kind::Promotion { from, to } => (
                Rmgr::XLOG,
                xlog::END_OF_RECOVERY,
                [&time[..], &to.0.to_le_bytes(), &from.0.to_le_bytes(), &[0; 8]].concat(),
            ),
            Kind::MinimalWal => (Rmgr::XLOG, xlog::PARAMETER_CHANGE, vec![0; size_of::<xlog::Parameters>()]),
            Kind::Switch => (Rmgr::XLOG, xlog::SWITCH, Vec::new()),
        }
    }
}

/// A file that a server offers for archiving. Zeros follow its content.
#[derive(Clone)]
pub struct File {
    pub name: FileName,
    size: u64,
    content: Arc<[u8]>,
}

impl Source for File {
    fn name(&self) -> FileName {
        self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn open(&self) -> io::Result<impl Read> {
        Ok(self.content.chain(io::repeat(0)))
    }

    fn is_in_use(&self) -> bool {
        false
    }
}

#[derive(Clone)]
pub struct Server {
    pub timeline: Timeline,
    /// With those of its ancestors, up to where it branched off.
    pub records: Vec<Record>,
    /// The finished segments that are not archived yet.
    pub ready: Vec<File>,
    pub is_running: bool,
}

impl Server {
    pub fn first() -> Server {
        Server { timeline: Timeline(1), records: Vec::new(), ready: Vec::new(), is_running: true }
    }

    /// A server that replayed this one's records before `end`, and was promoted. Also gives its history file.
    pub fn promoted(&self, end: Lsn, timeline: Timeline, time: Timestamp) -> (Server, File) {
        let records = self.records.iter().copied().filter(|record| record.end <= end).collect();
        let mut server = Server { timeline, records, ready: Vec::new(), is_running: true };
        let from = server.records.last().map_or(Timeline(1), |last| last.timeline);
        server.write(Kind::Promotion { from, to: timeline }, time);
        let mut history = String::new();
        for pair in server.records.windows(2).filter(|pair| pair[0].timeline != pair[1].timeline) {
            history += &format!("{}\t{}\tno reason\n", pair[0].timeline, pair[0].end);
        }
        (
            server,
            File {
                name: FileName::History(timeline),
                size: history.len() as u64,
                content: history.as_bytes().into(),
            },
        )
    }

    pub fn write(&mut self, kind: Kind, time: Timestamp) -> Range<Lsn> {
        let size = segment_size();
        let after = self.records.last().map_or(size.start_of(1), |last| last.end);
        let lsn = Lsn(after.0 + if size.offset_of(after) == 0 { FIRST_RECORD } else { 0 });
        let mut record = Record { kind, time, lsn, end: lsn, timeline: self.timeline };
        // A record's header, and that of its data.
        let len = 24 + 2 + record.parts().2.len() as u64;
        record.end = Lsn((lsn.0 + len).next_multiple_of(if kind == Kind::Switch { size.bytes() } else { 8 }));
        self.records.push(record);
        if kind == Kind::Switch {
            self.ready.push(self.segment(size.number_of(lsn)));
        }
        lsn..record.end
    }

    fn segment(&self, number: u64) -> File {
        let size = segment_size();
        let (before, own) =
            self.records.split_at(self.records.partition_point(|it| it.lsn < size.start_of(number)));
        let identity = Identity {
            segment_size: size,
            timeline: own[0].timeline,
            ..Identity::new(Major::V18, SYSTEM_ID)
        };
        let mut writer =
            Writer::after(Vec::new(), identity, number, before.last().map_or(Lsn(0), |last| last.lsn));
        for record in own {
            let (rmgr, info, data) = record.parts();
            let xid = Xid(if record.kind == Kind::Commit { record.lsn.0 as u32 } else { 0 });
            let written = writer.append(&NewRecord::new(rmgr, info).xid(xid).main_data(&data));
            assert_eq!(written.ok(), Some(record.lsn));
        }
        File {
            name: FileName::Segment(Segment { timeline: self.timeline, number }.name(size)),
            size: size.bytes(),
            content: writer.finish_page().expect("memory takes any write").into(),
        }
    }

    pub fn commits(&self) -> impl DoubleEndedIterator<Item = &Record> {
        self.records.iter().filter(|record| record.kind == Kind::Commit)
    }

    /// Whether the WAL that ends at `end` on `timeline` is part of this server's past.
    pub fn descends_from(&self, timeline: Timeline, end: Lsn) -> bool {
        self.records.iter().any(|record| (record.timeline, record.end) == (timeline, end))
    }
}
