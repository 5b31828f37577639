//! Physical replication sessions.

mod backup;
mod stream;

pub use backup::{Archive, BaseBackup, Tablespace};
use pgreel_wal::{Lsn, Major, SegmentSize, Timeline};
pub use stream::{Event, WalStream};

use crate::connect::connect;
use crate::session::{RawRow, Session};
use crate::{ConnInfo, Error, Result, quote_identifier};

const DUPLICATE_OBJECT: &str = "42710";
const UNDEFINED_OBJECT: &str = "42704";

/// A place in the WAL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub lsn: Lsn,
    pub timeline: Timeline,
}

/// Which cluster a server belongs to, and how far its WAL goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SystemIdentity {
    pub system_id: u64,
    pub timeline: Timeline,
    /// The end of the WAL that the server has flushed.
    pub flushed: Lsn,
}

/// A physical replication slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    /// The oldest WAL that the slot keeps. `None` if it keeps none, or has lost it.
    pub restart: Option<Position>,
}

/// A session with a WAL sender.
pub struct Replication {
    session: Session,
    major: Major,
}

impl Replication {
    /// Logs in to the first suitable server of `info`.
    pub fn connect(info: &ConnInfo) -> Result<Self> {
        connect(info, true).map(|(session, major)| Self { session, major })
    }

    /// The server's major version.
    pub fn major(&self) -> Major {
        self.major
    }

    /// Whether the server is a standby.
    pub fn is_standby(&self) -> bool {
        self.session.parameter("in_hot_standby") == Some("on")
    }

    /// Asks which cluster this is.
    pub fn identify_system(&mut self) -> Result<SystemIdentity> {
        let row = RawRow::only(self.session.run("IDENTIFY_SYSTEM")?)?;
        let Position { lsn, timeline } = position(&row, 2, 1)?;
        Ok(SystemIdentity { system_id: row.required(0, "the system identifier")?, timeline, flushed: lsn })
    }

    /// The value of a setting, as `SHOW` prints it.
    pub fn show(&mut self, setting: &str) -> Result<String> {
        RawRow::only(self.session.run(&format!("SHOW {}", quote_identifier(setting)))?)?.required(0, setting)
    }

    /// The names and values of the settings that this role may see.
    pub fn show_all(&mut self) -> Result<Vec<(String, String)>> {
        let text = |row: &RawRow, column| Some(str::from_utf8(row.bytes(column)?).ok()?.to_owned());
        Ok(self.session.run("SHOW ALL")?.iter().filter_map(|row| text(row, 0).zip(text(row, 1))).collect())
    }

    /// The size of the cluster's WAL segments.
    pub fn segment_size(&mut self) -> Result<SegmentSize> {
        let text = self.show("wal_segment_size")?;
        [("MB", 1 << 20), ("GB", 1 << 30)]
            .into_iter()
            .find_map(|(unit, bytes)| text.strip_suffix(unit)?.parse::<u32>().ok()?.checked_mul(bytes))
            .and_then(|bytes| SegmentSize::new(bytes.into()))
            .ok_or_else(|| Error::protocol(format!("the server sent {text:?} as wal_segment_size")))
    }

    /// The content of a timeline's history file. Timeline 1 has none.
    pub fn timeline_history(&mut self, timeline: Timeline) -> Result<Vec<u8>> {
        let row = RawRow::only(self.session.run(&format!("TIMELINE_HISTORY {}", timeline.0))?)?;
        row.bytes(1)
            .map(<[u8]>::to_vec)
            .ok_or_else(|| Error::protocol("the server did not send the history file"))
    }

    /// Creates a slot that keeps WAL from now on. Returns `false` if there is one of that name already.
    pub fn create_slot(&mut self, name: &str) -> Result<bool> {
        let command = format!("CREATE_REPLICATION_SLOT {} PHYSICAL (RESERVE_WAL)", quote_identifier(name));
        self.run_unless(&command, DUPLICATE_OBJECT)
    }

    /// Looks up a slot.
    pub fn read_slot(&mut self, name: &str) -> Result<Option<Slot>> {
        let row =
            RawRow::only(self.session.run(&format!("READ_REPLICATION_SLOT {}", quote_identifier(name)))?)?;
        let restart = row.bytes(1).map(|_| position(&row, 1, 2)).transpose()?;
        Ok(row.bytes(0).map(|_| Slot { restart }))
    }

    /// Drops a slot that is not in use. Returns `false` if there is none of that name.
    pub fn drop_slot(&mut self, name: &str) -> Result<bool> {
        self.run_unless(&format!("DROP_REPLICATION_SLOT {}", quote_identifier(name)), UNDEFINED_OBJECT)
    }

    /// Starts a base backup, and returns once its checkpoint is done. The server neither checks pages nor waits for
    /// its archiver.
    ///
    /// Dropping the backup before [`BaseBackup::finish`] leaves this session unusable.
    pub fn base_backup(&mut self, label: &str) -> Result<BaseBackup<'_>> {
        let major = self.major();
        BaseBackup::start(&mut self.session, label, major)
    }

    /// Starts to stream the WAL of `timeline` from `lsn`.
    ///
    /// The session takes commands again after [`Event::EndOfTimeline`].
    pub fn start_replication(
        &mut self,
        slot: Option<&str>,
        lsn: Lsn,
        timeline: Timeline,
    ) -> Result<WalStream<'_>> {
        WalStream::start(&mut self.session, slot, Position { lsn, timeline })
    }

    fn run_unless(&mut self, command: &str, harmless: &str) -> Result<bool> {
        match self.session.run(command) {
            Ok(_) => Ok(true),
            Err(error) if error.sqlstate() == Some(harmless) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

fn position(row: &RawRow, lsn_column: usize, timeline_column: usize) -> Result<Position> {
    Ok(Position {
        lsn: row.required(lsn_column, "a WAL position")?,
        timeline: Timeline(row.required(timeline_column, "a timeline")?),
    })
}
