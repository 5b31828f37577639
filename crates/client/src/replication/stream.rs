//! `START_REPLICATION`: WAL from the server, and reports of progress back to it.

use std::time::{Duration, Instant, SystemTime};

use bytes::BufMut;
use pgreel_wal::Lsn;
use postgres_protocol::message::frontend;

use super::{Position, position};
use crate::session::{RawRow, Session};
use crate::socket::Wait;
use crate::wire::{Fields, tag};
use crate::{Error, Result, quote_identifier};

const WAL_DATA: u8 = b'w';
const KEEPALIVE: u8 = b'k';
const STATUS_UPDATE: u8 = b'r';
/// From 1970 to 2000, where PostgreSQL's timestamps start.
const POSTGRES_EPOCH: Duration = Duration::from_secs(946_684_800);

/// What a [`WalStream`] yields.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// WAL that begins exactly where the previous piece ended. It can cross a segment's edge.
    Wal {
        start: Lsn,
        data: &'a [u8],
        /// How far the server's WAL went when it sent this.
        server_end: Lsn,
    },
    /// A sign of life. If a reply is requested, send a status soon: the server may be waiting for it to shut
    /// down, which it does only once all that it has sent is reported as flushed.
    Keepalive { server_end: Lsn, reply_requested: bool },
    /// The timeline is over, and the next one starts at this position, which may lie before the end of what was
    /// received. The session takes commands again.
    EndOfTimeline(Position),
    /// The server has sent all its WAL and is shutting down. The session is over.
    Shutdown,
    /// Nothing arrived in time, or a signal was handled.
    Idle,
}

enum State {
    Streaming,
    EndOfTimeline(Position),
    Shutdown,
    Failed(Error),
}

/// WAL as the server writes it.
pub struct WalStream<'a> {
    session: &'a mut Session,
    received: Lsn,
    state: State,
    /// Why a report could not be sent. A server that has hung up may have sent more first: WAL, or word of its shutdown.
    unsent: Option<Error>,
}

impl<'a> WalStream<'a> {
    pub(super) fn start(session: &'a mut Session, slot: Option<&str>, from: Position) -> Result<Self> {
        let slot = slot.map_or_else(String::new, |slot| format!("SLOT {} ", quote_identifier(slot)));
        let command = format!("START_REPLICATION {slot}PHYSICAL {} TIMELINE {}", from.lsn, from.timeline.0);
        session.start(|out| frontend::query(&command, out))?;
        let state = match session.rows()? {
            (_, tag::COPY_BOTH_RESPONSE) => State::Streaming,
            // Asked for the very end of an old timeline, the server names the next without streaming.
            (rows, tag::READY_FOR_QUERY) => State::EndOfTimeline(next_timeline(rows)?),
            (_, other) => return Err(Error::unexpected(other, "the start of streaming")),
        };
        Ok(Self { session, received: from.lsn, state, unsent: None })
    }

    /// The end of the WAL that has been yielded.
    pub fn received(&self) -> Lsn {
        self.received
    }

    /// Waits up to `timeout` for the next event. An event that ends the stream repeats, and so does an error.
    ///
    /// A zero timeout drains what has arrived: it costs no system call while messages are buffered, and then one
    /// read that does not wait.
    pub fn next(&mut self, timeout: Duration) -> Result<Event<'_>> {
        let wait = match timeout {
            Duration::ZERO => Wait::No,
            timeout => Instant::now().checked_add(timeout).map_or(Wait::Forever, Wait::Until),
        };
        if matches!(self.state, State::Streaming) {
            match self.receive(wait) {
                Ok(Some(Event::Wal { start, server_end, .. })) => {
                    return Ok(Event::Wal { start, server_end, data: self.session.wire.body() });
                }
                Ok(Some(event)) => return Ok(event),
                Ok(None) => {}
                Err(error) => self.state = State::Failed(error),
            }
        }
        match &self.state {
            State::Streaming => self.unsent.clone().map_or(Ok(Event::Idle), Err),
            State::EndOfTimeline(next) => Ok(Event::EndOfTimeline(*next)),
            State::Shutdown => Ok(Event::Shutdown),
            State::Failed(error) => Err(error.clone()),
        }
    }

    /// Yields an event within the stream, leaving any WAL as the current body. Otherwise the state tells.
    fn receive(&mut self, wait: Wait) -> Result<Option<Event<'static>>> {
        loop {
            match self.session.next_buffered()? {
                Some(tag::COPY_DATA) => return self.decode().map(Some),
                Some(tag::COPY_DONE) => {
                    self.session.wire.send(|out| {
                        frontend::copy_done(out);
                        Ok(())
                    })?;
                    self.state = State::EndOfTimeline(next_timeline(self.session.rows_until_idle()?)?);
                }
                Some(tag::COMMAND_COMPLETE) => self.state = State::Shutdown,
                Some(other) => return Err(Error::unexpected(other, "streaming")),
                None if self.session.wire.fill(wait)? > 0 => continue,
                None => {}
            }
            return Ok(None);
        }
    }

    fn decode(&mut self) -> Result<Event<'static>> {
        let body = self.session.wire.body();
        let mut fields = Fields(body);
        match fields.u8()? {
            WAL_DATA => {
                let (start, server_end, _sent_at) = (Lsn(fields.u64()?), Lsn(fields.u64()?), fields.u64()?);
                let length = fields.0.len();
                let end = start.0.checked_add(length as u64).filter(|_| start == self.received).ok_or_else(
                    || {
                        Error::protocol(format!(
                            "the server sent WAL at {start} where {} was due",
                            self.received
                        ))
                    },
                )?;
                self.received = Lsn(end);
                self.session.wire.consume(body.len() - length);
                Ok(Event::Wal { start, server_end, data: &[] })
            }
            KEEPALIVE => {
                let (server_end, _sent_at) = (Lsn(fields.u64()?), fields.u64()?);
                Ok(Event::Keepalive { server_end, reply_requested: fields.u8()? != 0 })
            }
            other => Err(Error::unexpected(other, "streaming")),
        }
    }

    /// Reports how far WAL is written, durable and applied, with zero for "unknown".
    ///
    /// `flush` advances the slot and releases synchronous commits. Once the stream has ended this does nothing.
    /// If it cannot be sent, [`next`](Self::next) fails after yielding all that has arrived.
    pub fn send_status(&mut self, write: Lsn, flush: Lsn, apply: Lsn) {
        self.status([write, flush, apply], false);
    }

    /// Like [`send_status`](Self::send_status), and asks for a keepalive in return, to tell quiet from dead.
    pub fn ping(&mut self, write: Lsn, flush: Lsn, apply: Lsn) {
        self.status([write, flush, apply], true);
    }

    fn status(&mut self, positions: [Lsn; 3], reply_requested: bool) {
        if !matches!(self.state, State::Streaming) || self.unsent.is_some() {
            return;
        }
        let now = (SystemTime::UNIX_EPOCH + POSTGRES_EPOCH).elapsed().unwrap_or_default();
        let mut message = [0; 34];
        let mut fields = &mut message[..];
        fields.put_u8(STATUS_UPDATE);
        positions.iter().for_each(|lsn| fields.put_u64(lsn.0));
        fields.put_u64(now.as_micros() as u64);
        fields.put_u8(reply_requested.into());
        self.unsent = self
            .session
            .wire
            .send(|out| frontend::CopyData::new(&message[..]).map(|data| data.write(out)))
            .err();
    }
}

impl Drop for WalStream<'_> {
    fn drop(&mut self) {
        if matches!(self.state, State::Streaming) && !self.session.is_idle() {
            self.session.terminate();
        }
    }
}

fn next_timeline(rows: Vec<RawRow>) -> Result<Position> {
    position(&RawRow::only(rows)?, 1, 0)
}
