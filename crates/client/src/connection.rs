//! SQL sessions.

use std::io;

use pgreel_wal::Major;
use postgres_protocol::IsNull;
use postgres_protocol::message::frontend;

use crate::connect::connect;
use crate::session::{RawRow, Session};
use crate::wire::tag;
use crate::{ConnInfo, Error, Result};

/// The columns of a row as text, with `None` for NULL.
pub type Row = Vec<Option<String>>;

/// A session that runs SQL. It stays usable after a statement fails.
pub struct Connection {
    session: Session,
    major: Major,
}

impl Connection {
    /// Logs in to the first suitable server of `info`.
    pub fn connect(info: &ConnInfo) -> Result<Self> {
        connect(info, false).map(|(session, major)| Self { session, major })
    }

    /// The server's major version.
    pub fn major(&self) -> Major {
        self.major
    }

    /// A setting that the server reports unasked, such as `server_version` or `in_hot_standby`.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.session.parameter(name)
    }

    /// Runs one statement, with `params` as the text of `$1`, `$2` and so on.
    pub fn query(&mut self, sql: &str, params: &[&str]) -> Result<Vec<Row>> {
        self.session.start(|out| {
            frontend::parse("", sql, [], out)?;
            let encode = |param: &&str, out: &mut bytes::BytesMut| {
                out.extend_from_slice(param.as_bytes());
                Ok(IsNull::No)
            };
            frontend::bind("", "", [], params, encode, [], out)
                .map_err(|_| io::Error::other("its parameters are too large"))?;
            frontend::execute("", 0, out)?;
            frontend::sync(out);
            Ok(())
        })?;
        self.session.rows_until_idle()?.into_iter().map(RawRow::into_text).collect()
    }

    /// Runs a statement and returns the first column of its first row, or `None` for NULL or no rows.
    pub fn query_value(&mut self, sql: &str, params: &[&str]) -> Result<Option<String>> {
        Ok(self.query(sql, params)?.into_iter().next().and_then(|row| row.into_iter().next()?))
    }

    /// Runs any number of statements, separated by semicolons, and returns the rows of them all.
    pub fn batch(&mut self, sql: &str) -> Result<Vec<Row>> {
        self.session.run(sql)?.into_iter().map(RawRow::into_text).collect()
    }

    /// Runs any number of `COPY … TO STDOUT`, and shows `visit` each row as it arrives. The statements and the rows are
    /// in the session's `client_encoding`. If `visit` fails, the session is of no further use.
    pub fn copy_out<E: From<Error>>(
        &mut self,
        sql: &[u8],
        mut visit: impl FnMut(&[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        self.session.start(|out| {
            let len = i32::try_from(sql.len() + 5).map_err(|_| io::Error::other("it is too long"))?;
            if sql.contains(&0) {
                return Err(io::Error::other("it holds a zero byte"));
            }
            out.extend_from_slice(&[b"Q", &len.to_be_bytes()[..], sql, &[0]].concat());
            Ok(())
        })?;
        loop {
            match self.session.next()? {
                tag::COPY_DATA => visit(self.session.wire.body())?,
                tag::COPY_OUT_RESPONSE | tag::COPY_DONE | tag::COMMAND_COMPLETE => {}
                tag::READY_FOR_QUERY => return Ok(()),
                other => return Err(Error::unexpected(other, "a copy").into()),
            }
        }
    }
}

/// Quotes `text` as an SQL string, whatever `standard_conforming_strings` is set to.
pub fn quote_literal(text: &str) -> String {
    postgres_protocol::escape::escape_literal(text).trim_start().to_owned()
}

/// Quotes `name` as an SQL identifier.
pub fn quote_identifier(name: &str) -> String {
    postgres_protocol::escape::escape_identifier(name)
}
