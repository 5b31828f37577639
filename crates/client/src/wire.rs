//! Message framing over a socket, with or without TLS.
//!
//! Messages are lent out of one buffer that large socket reads fill, so bulk data is not copied here.

use std::io::{self, Write};
use std::ops::Range;
use std::time::Instant;

use bytes::BytesMut;

use crate::socket::{Socket, Wait, persist};
use crate::tls::Tls;
use crate::{Error, Result};

/// Large enough for two of the biggest WAL messages, and small enough to stay in the CPU's cache.
pub(crate) const READ_SIZE: usize = 256 << 10;
/// A tag and a length, which counts itself.
const HEADER: usize = 5;
/// The server cannot build a larger message.
const MAX_MESSAGE: usize = 1 << 30;

/// The first byte of a message from the server.
pub(crate) mod tag {
    pub const AUTHENTICATION: u8 = b'R';
    pub const BACKEND_KEY_DATA: u8 = b'K';
    pub const BIND_COMPLETE: u8 = b'2';
    pub const COMMAND_COMPLETE: u8 = b'C';
    pub const COPY_BOTH_RESPONSE: u8 = b'W';
    pub const COPY_DATA: u8 = b'd';
    pub const COPY_DONE: u8 = b'c';
    pub const COPY_OUT_RESPONSE: u8 = b'H';
    pub const DATA_ROW: u8 = b'D';
    pub const EMPTY_QUERY_RESPONSE: u8 = b'I';
    pub const ERROR_RESPONSE: u8 = b'E';
    pub const NOTICE_RESPONSE: u8 = b'N';
    pub const NOTIFICATION_RESPONSE: u8 = b'A';
    pub const PARAMETER_STATUS: u8 = b'S';
    pub const PARSE_COMPLETE: u8 = b'1';
    pub const READY_FOR_QUERY: u8 = b'Z';
    pub const ROW_DESCRIPTION: u8 = b'T';
}

pub(crate) struct Wire {
    socket: Socket,
    tls: Option<Box<Tls>>,
    input: Vec<u8>,
    /// The part of `input` that has been read but not yet framed.
    unread: Range<usize>,
    /// The body of the message that was framed last.
    body: Range<usize>,
    output: BytesMut,
}

impl Wire {
    pub fn new(socket: Socket, tls: Option<Tls>) -> Self {
        let tls = tls.map(Box::new);
        Self { socket, tls, input: vec![0; READ_SIZE], unread: 0..0, body: 0..0, output: BytesMut::new() }
    }

    pub fn tls(&self) -> Option<&Tls> {
        self.tls.as_deref()
    }

    /// Sends the messages that `encode` writes, in one piece.
    pub fn send(&mut self, encode: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        self.output.clear();
        encode(&mut self.output)
            .map_err(|error| Error::settings(format!("cannot send the command: {error}")))?;
        match &mut self.tls {
            Some(tls) => tls.write_all(&self.socket, &self.output),
            None => (&self.socket).write_all(&self.output),
        }
        .map_err(Error::lost)
    }

    /// Moves to the next message and returns its tag, if all of it has been read.
    pub fn next_buffered(&mut self) -> Result<Option<u8>> {
        let Some(&[tag, length @ ..]) = self.input[self.unread.clone()].first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        if !(HEADER - 1..=MAX_MESSAGE).contains(&length) {
            return Err(Error::protocol("the server sent a message of impossible length")
                .with_hint("is it PostgreSQL that listens on this port?"));
        }
        if self.unread.len() <= length {
            return Ok(None);
        }
        self.body = self.unread.start + HEADER..self.unread.start + 1 + length;
        self.unread.start = self.body.end;
        Ok(Some(tag))
    }

    /// The body of the current message. Reading more empties it.
    pub fn body(&self) -> &[u8] {
        &self.input[self.body.clone()]
    }

    /// Drops the first `count` bytes of the current body.
    pub fn consume(&mut self, count: usize) {
        self.body.start += count.min(self.body.len());
    }

    /// Reads once. Zero means that nothing came in time.
    pub fn fill(&mut self, wait: Wait) -> Result<usize> {
        self.read(wait).map_err(read_error)
    }

    /// Reads at least one byte, or fails at the deadline.
    pub fn fill_by(&mut self, deadline: Option<Instant>) -> Result<usize> {
        persist(deadline, |wait| self.read(wait)).map_err(read_error)
    }

    fn read(&mut self, wait: Wait) -> io::Result<usize> {
        self.body = 0..0;
        if self.unread.is_empty() || self.unread.end > self.input.len() / 2 && self.unread.start > 0 {
            self.input.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        // The buffer grows with the bytes that arrive, never on the word of a length field.
        if self.unread.end == self.input.len() {
            self.input.resize(self.input.len() * 2, 0);
        }
        let space = &mut self.input[self.unread.end..];
        let count = match &mut self.tls {
            Some(tls) => tls.read(&self.socket, space, wait)?,
            None => self.socket.read(space, wait)?,
        };
        self.unread.end += count;
        Ok(count)
    }
}

fn read_error(error: io::Error) -> Error {
    error.downcast::<Error>().unwrap_or_else(Error::lost)
}

/// Takes the fields of a message body off its front.
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk().ok_or_else(truncated)?;
        self.0 = rest;
        Ok(*field)
    }

    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(truncated)
    }

    /// A string, without the zero byte that ends it.
    pub fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.0.iter().position(|&byte| byte == 0).ok_or_else(truncated)?;
        Ok(&self.bytes(length + 1)?[..length])
    }
}

fn truncated() -> Error {
    Error::protocol("the server sent a truncated message")
}
