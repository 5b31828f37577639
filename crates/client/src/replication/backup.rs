//! `BASE_BACKUP`: one tar archive per tablespace, between a start and an end position.

use std::ffi::OsStr;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use pgreel_wal::Major;
use postgres_protocol::message::frontend;

use super::{Position, position};
use crate::session::{RawRow, Session};
use crate::wire::{Fields, tag};
use crate::{Error, Result};

const NEW_ARCHIVE: u8 = b'n';
const DATA: u8 = b'd';
const PROGRESS: u8 = b'p';

/// With `VERIFY_CHECKSUMS`, one bad page would fail the whole backup, just when a backup is needed most.
const OPTIONS: &str = "PROGRESS, CHECKPOINT 'fast', WAIT false, VERIFY_CHECKSUMS false";

/// The data directory or a tablespace outside it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tablespace {
    /// `None` for the data directory.
    pub oid: Option<u32>,
    /// Where it is on the server, relative to the data directory if it is inside. `None` for the data directory.
    pub location: Option<PathBuf>,
    /// An estimate of the archive's size in bytes.
    pub size: u64,
}

impl Tablespace {
    fn decode(row: &RawRow) -> Result<Self> {
        Ok(Self {
            oid: row.optional(0, "a tablespace's OID")?,
            location: row.bytes(1).map(|path| OsStr::from_bytes(path).into()),
            size: row.required::<u64>(2, "a tablespace's size")?.saturating_mul(1024),
        })
    }
}

enum State {
    /// The current message's body holds the unread bytes of an archive.
    InArchive,
    /// The server has announced the archive of this tablespace.
    Announced(usize),
    Done,
    Failed(Error),
}

/// A base backup that is being sent. It is valid only if [`finish`](Self::finish) succeeds.
pub struct BaseBackup<'a> {
    session: &'a mut Session,
    start: Position,
    tablespaces: Vec<Tablespace>,
    announced: usize,
    state: State,
}

impl<'a> BaseBackup<'a> {
    pub(super) fn start(session: &'a mut Session, label: &str, major: Major) -> Result<Self> {
        // A line break would let the label pose as further lines of backup_label.
        if label.contains(['\n', '\r']) {
            return Err(Error::settings("a backup's label must be a single line"));
        }
        // Without a map, tablespaces come as links, for whose targets tar has 99 bytes. With one, version 15 silently
        // leaves out those that lie inside pg_tblspc.
        let map = major.maps_tablespaces_safely();
        // The replication grammar has no backslash escapes, so `quote_literal` does not fit.
        let command =
            format!("BASE_BACKUP (LABEL '{}', TABLESPACE_MAP {map}, {OPTIONS})", label.replace('\'', "''"));
        session.start(|out| frontend::query(&command, out))?;
        let (rows, next) = session.rows()?;
        let (Some((start, tablespaces)), tag::COPY_OUT_RESPONSE) = (rows.split_first(), next) else {
            return Err(Error::unexpected(next, "the start of a backup"));
        };
        let mut backup = Self {
            session,
            start: position(start, 0, 1)?,
            tablespaces: tablespaces.iter().map(Tablespace::decode).collect::<Result<_>>()?,
            announced: 0,
            state: State::Done,
        };
        backup.state = backup.read_message()?;
        Ok(backup)
    }

    /// Where replay of this backup starts.
    pub fn start_position(&self) -> Position {
        self.start
    }

    /// The archives to come, in order. The data directory is last.
    pub fn tablespaces(&self) -> &[Tablespace] {
        &self.tablespaces
    }

    /// What the server has warned of so far, such as files that it skips.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        self.session.warnings.iter().map(String::as_str)
    }

    /// Moves to the next archive, skipping what is left of the current one.
    pub fn next_archive(&mut self) -> Result<Option<Archive<'_, 'a>>> {
        loop {
            match &self.state {
                State::InArchive => self.advance(),
                &State::Announced(index) => {
                    self.state = State::InArchive;
                    return Ok(Some(Archive { backup: self, index }));
                }
                State::Done => return Ok(None),
                State::Failed(error) => return Err(error.clone()),
            }
        }
    }

    /// Waits for the server's verdict, and returns the position that replay must reach for consistency.
    pub fn finish(mut self) -> Result<Position> {
        if self.next_archive()?.is_some() {
            return Err(Error::protocol("the backup was finished before all its archives were read"));
        }
        // Checksum failures are reported after the end position, so that alone does not mean success.
        position(&RawRow::only(self.session.rows_until_idle()?)?, 0, 1)
    }

    /// A failure is kept, so that a reader that tries again cannot take it for the end of an archive.
    fn advance(&mut self) {
        self.state = self.read_message().unwrap_or_else(State::Failed);
    }

    fn read_message(&mut self) -> Result<State> {
        match self.session.next()? {
            tag::COPY_DATA => {}
            tag::COPY_DONE if self.announced == self.tablespaces.len() => return Ok(State::Done),
            other => return Err(Error::unexpected(other, "a backup")),
        }
        let wire = &mut self.session.wire;
        let mut fields = Fields(wire.body());
        let (state, header) = match fields.u8()? {
            DATA if self.announced > 0 => (State::InArchive, 1),
            PROGRESS if self.announced > 0 => (State::InArchive, usize::MAX),
            NEW_ARCHIVE => {
                let (name, index) = (fields.string()?, self.announced);
                let expected = self.tablespaces.get(index).map(|tablespace| match tablespace.oid {
                    Some(oid) => format!("{oid}.tar"),
                    None => "base.tar".into(),
                });
                if expected.is_none_or(|expected| expected.as_bytes() != name) {
                    return Err(Error::protocol(format!(
                        "the server sent unexpected archive {}",
                        name.escape_ascii()
                    )));
                }
                self.announced += 1;
                (State::Announced(index), usize::MAX)
            }
            other => return Err(Error::unexpected(other, "a backup")),
        };
        wire.consume(header);
        Ok(state)
    }
}

/// The bytes of one tar archive.
///
/// `BufRead` lends them straight from the socket's buffer, so wrap it in no `BufReader`. An I/O error from it
/// holds this crate's [`Error`].
pub struct Archive<'b, 'a> {
    backup: &'b mut BaseBackup<'a>,
    index: usize,
}

impl Archive<'_, '_> {
    /// What the archive holds.
    pub fn tablespace(&self) -> &Tablespace {
        &self.backup.tablespaces[self.index]
    }
}

impl BufRead for Archive<'_, '_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        loop {
            match &self.backup.state {
                State::InArchive if self.backup.session.wire.body().is_empty() => self.backup.advance(),
                State::InArchive => return Ok(self.backup.session.wire.body()),
                State::Announced(_) | State::Done => return Ok(&[]),
                State::Failed(error) => return Err(error.clone().into()),
            }
        }
    }

    fn consume(&mut self, count: usize) {
        self.backup.session.wire.consume(count);
    }
}

impl Read for Archive<'_, '_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}
