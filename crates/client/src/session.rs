//! What SQL and replication sessions share: commands, result rows, notices and errors.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::str::FromStr;
use std::time::Instant;

use bytes::BytesMut;
use postgres_protocol::message::frontend;

use crate::error::server_field;
use crate::wire::{Fields, Wire, tag};
use crate::{Error, Result};

const MOST_WARNINGS: usize = 100_000;

pub(crate) struct Session {
    pub wire: Wire,
    /// The limit on logging in. Commands have none.
    pub deadline: Option<Instant>,
    parameters: HashMap<String, String>,
    /// The messages of the server's warnings during the current command.
    pub warnings: BTreeSet<String>,
    /// Whether the server waits for a command.
    idle: bool,
}

impl Session {
    pub fn new(wire: Wire, deadline: Option<Instant>) -> Self {
        Self { wire, deadline, parameters: HashMap::new(), warnings: BTreeSet::new(), idle: false }
    }

    /// A setting that the server reports by itself.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    /// Starts a command that `encode` writes.
    pub fn start(&mut self, encode: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        if !self.idle {
            return Err(Error::protocol(
                "the connection is unusable because an earlier command did not finish",
            ));
        }
        self.wire.send(encode)?;
        self.idle = false;
        self.warnings.clear();
        Ok(())
    }

    /// Runs a command of the simple protocol to its end.
    pub fn run(&mut self, command: &str) -> Result<Vec<RawRow>> {
        self.start(|out| frontend::query(command, out))?;
        self.rows_until_idle()
    }

    /// Waits for the next message that belongs to the command, and returns its tag.
    pub fn next(&mut self) -> Result<u8> {
        loop {
            if let Some(tag) = self.next_buffered()? {
                return Ok(tag);
            }
            self.wire.fill_by(self.deadline)?;
        }
    }

    /// Like `next`, for a message that has been read already.
    pub fn next_buffered(&mut self) -> Result<Option<u8>> {
        loop {
            match self.wire.next_buffered()? {
                Some(tag::NOTICE_RESPONSE) => self.take_notice(),
                Some(tag::NOTIFICATION_RESPONSE) => {}
                Some(tag::PARAMETER_STATUS) => {
                    let mut fields = Fields(self.wire.body());
                    let mut text = || fields.string().map(|text| String::from_utf8_lossy(text).into_owned());
                    self.parameters.insert(text()?, text()?);
                }
                Some(tag::ERROR_RESPONSE) => return Err(self.recover()),
                Some(tag::READY_FOR_QUERY) => {
                    self.idle = true;
                    return Ok(Some(tag::READY_FOR_QUERY));
                }
                other => return Ok(other),
            }
        }
    }

    /// Logs the current NoticeResponse. A command's warnings are kept, and each is logged once.
    fn take_notice(&mut self) {
        let notice = Error::from_server(self.wire.body());
        match server_field(self.wire.body(), b'V').as_deref() {
            Some("WARNING") => {
                if self.warnings.len() >= MOST_WARNINGS || self.warnings.insert(notice.message().to_owned()) {
                    tracing::warn!("the server warns: {notice}");
                }
            }
            Some("NOTICE" | "INFO") => tracing::info!("the server says: {notice}"),
            _ => tracing::debug!("the server says: {notice}"),
        }
    }

    /// Decodes the current ErrorResponse and, if the session survives it, gets ready for another command.
    fn recover(&mut self) -> Error {
        let error = Error::from_server(self.wire.body());
        let mut survives = server_field(self.wire.body(), b'V').as_deref() == Some("ERROR");
        while survives && !self.idle {
            match self.wire.next_buffered() {
                Ok(Some(tag)) => self.idle = tag == tag::READY_FOR_QUERY,
                Ok(None) => survives = self.wire.fill_by(self.deadline).is_ok(),
                Err(_) => survives = false,
            }
        }
        error
    }

    /// Collects rows up to the first message that is no part of a result set, and returns its tag too.
    pub fn rows(&mut self) -> Result<(Vec<RawRow>, u8)> {
        let mut rows = Vec::new();
        loop {
            match self.next()? {
                tag::DATA_ROW => rows.push(RawRow::decode(self.wire.body())?),
                tag::ROW_DESCRIPTION
                | tag::COMMAND_COMPLETE
                | tag::EMPTY_QUERY_RESPONSE
                | tag::PARSE_COMPLETE
                | tag::BIND_COMPLETE
                | tag::BACKEND_KEY_DATA => {}
                other => return Ok((rows, other)),
            }
        }
    }

    pub fn rows_until_idle(&mut self) -> Result<Vec<RawRow>> {
        match self.rows()? {
            (rows, tag::READY_FOR_QUERY) => Ok(rows),
            (_, other) => Err(Error::unexpected(other, "a command")),
        }
    }

    /// Whether the server waits for a command.
    pub fn is_idle(&self) -> bool {
        self.idle
    }

    /// Says goodbye, which keeps a complaint about a lost client out of the server's log.
    pub fn terminate(&mut self) {
        // If this fails, the server is gone and has no use for it.
        let _ = self.wire.send(|out| {
            frontend::terminate(out);
            Ok(())
        });
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.idle {
            self.terminate();
        }
    }
}

/// A row as bytes: paths and history files need not be UTF-8.
pub(crate) struct RawRow(Vec<Option<Vec<u8>>>);

impl RawRow {
    fn decode(body: &[u8]) -> Result<Self> {
        const NULL: u32 = u32::MAX;
        let mut fields = Fields(body);
        let columns = (0..fields.u16()?).map(|_| match fields.u32()? {
            NULL => Ok(None),
            length => Ok(Some(fields.bytes(length as usize)?.to_vec())),
        });
        columns.collect::<Result<_>>().map(Self)
    }

    /// The row of a command that yields exactly one.
    pub fn only(rows: Vec<Self>) -> Result<Self> {
        let [row] = rows.try_into().map_err(|rows: Vec<_>| {
            Error::protocol(format!("the server sent {} rows where one was expected", rows.len()))
        })?;
        Ok(row)
    }

    pub fn bytes(&self, column: usize) -> Option<&[u8]> {
        self.0.get(column)?.as_deref()
    }

    pub fn optional<T: FromStr>(&self, column: usize, what: &str) -> Result<Option<T>> {
        let parse = |bytes| {
            let text = String::from_utf8_lossy(bytes);
            text.parse().map_err(|_| Error::protocol(format!("the server sent {text:?} as {what}")))
        };
        self.bytes(column).map(parse).transpose()
    }

    pub fn required<T: FromStr>(&self, column: usize, what: &str) -> Result<T> {
        self.optional(column, what)?.ok_or_else(|| Error::protocol(format!("the server did not send {what}")))
    }

    pub fn into_text(self) -> Result<Vec<Option<String>>> {
        let text =
            |bytes| String::from_utf8(bytes).map_err(|_| Error::protocol("the server sent invalid UTF-8"));
        self.0.into_iter().map(|column| column.map(text).transpose()).collect()
    }
}
