//! A blocking client for PostgreSQL's wire and replication protocols.
//!
//! [`ConnInfo`] works out where a server is and how to log in, from the same sources as libpq. From it come two
//! kinds of session: a [`Connection`] runs SQL, and a [`Replication`] takes a [`BaseBackup`] or follows the
//! server's WAL as a [`WalStream`]. The server's notices and warnings go to `tracing`.

#![forbid(unsafe_code)]

mod auth;
mod connect;
mod connection;
mod conninfo;
mod error;
mod replication;
mod scram;
mod session;
mod socket;
mod tls;
mod wire;

pub use connection::{Connection, Row, quote_identifier, quote_literal};
pub use conninfo::ConnInfo;
pub use error::{Error, ErrorKind, Result};
pub use replication::{
    Archive, BaseBackup, Event, Position, Replication, Slot, SystemIdentity, Tablespace, WalStream,
};
