//! The small values that records are made of.

use std::fmt;

/// A branch of the WAL. A cluster starts on 1, and each promotion begins a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Timeline(pub u32);

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A transaction id without its epoch. Ids wrap around, so their numeric order is not their age.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Xid(pub u32);

impl Xid {
    /// Whether this transaction began before the other, given that they are less than 2³¹ apart.
    #[inline]
    pub fn precedes(self, other: Xid) -> bool {
        self.0.wrapping_sub(other.0).cast_signed() < 0
    }

    /// The one that began first.
    #[inline]
    pub fn older(self, other: Xid) -> Xid {
        if self.precedes(other) { self } else { other }
    }

    /// The one that began last.
    #[inline]
    pub fn newer(self, other: Xid) -> Xid {
        if self.precedes(other) { other } else { self }
    }
}

impl fmt::Display for Xid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Microseconds since 2000-01-01 00:00 UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Timestamp(pub i64);

impl Timestamp {
    const UNIX_OFFSET: i64 = 946_684_800_000_000;

    /// The instant that many microseconds after 1970 began.
    pub fn from_unix_micros(micros: i64) -> Timestamp {
        Timestamp(micros.saturating_sub(Self::UNIX_OFFSET))
    }

    /// Microseconds since 1970 began.
    pub fn unix_micros(self) -> i64 {
        self.0.saturating_add(Self::UNIX_OFFSET)
    }
}

/// The files of one relation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct RelFile {
    /// OID of the tablespace.
    pub tablespace: u32,
    /// OID of the database, or 0 for a shared catalog.
    pub database: u32,
    /// The `relfilenode`.
    pub number: u32,
}

impl fmt::Display for RelFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.tablespace, self.database, self.number)
    }
}

/// One of a relation's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Fork {
    /// The data.
    Main = 0,
    /// The free space map.
    FreeSpace = 1,
    /// The visibility map.
    Visibility = 2,
    /// What an unlogged relation is reset to.
    Init = 3,
}

impl Fork {
    /// Every fork, by number.
    pub const ALL: [Fork; 4] = [Fork::Main, Fork::FreeSpace, Fork::Visibility, Fork::Init];

    /// The fork that PostgreSQL numbers so.
    #[inline]
    pub fn from_number(number: u32) -> Option<Fork> {
        Fork::ALL.get(number as usize).copied()
    }

    /// The name in file names and in `pg_waldump`'s output.
    pub fn name(self) -> &'static str {
        ["main", "fsm", "vm", "init"][self as usize]
    }
}

/// A resource manager: the part of the server that wrote a record and can replay it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Rmgr(pub u8);

macro_rules! built_in {
    ($($constant:ident = $id:literal $name:literal,)*) => {
        impl Rmgr {
            $(#[doc = concat!("`", $name, "`")] pub const $constant: Rmgr = Rmgr($id);)*

            /// The name that PostgreSQL uses, unless an extension defines this one.
            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($id => Some($name),)*
                    _ => None,
                }
            }
        }
    };
}

built_in! {
    XLOG = 0 "XLOG",
    TRANSACTION = 1 "Transaction",
    STORAGE = 2 "Storage",
    CLOG = 3 "CLOG",
    DATABASE = 4 "Database",
    TABLESPACE = 5 "Tablespace",
    MULTIXACT = 6 "MultiXact",
    RELMAP = 7 "RelMap",
    STANDBY = 8 "Standby",
    HEAP2 = 9 "Heap2",
    HEAP = 10 "Heap",
    BTREE = 11 "Btree",
    HASH = 12 "Hash",
    GIN = 13 "Gin",
    GIST = 14 "Gist",
    SEQUENCE = 15 "Sequence",
    SPGIST = 16 "SPGist",
    BRIN = 17 "BRIN",
    COMMIT_TS = 18 "CommitTs",
    REPLICATION_ORIGIN = 19 "ReplicationOrigin",
    GENERIC = 20 "Generic",
    LOGICAL_MESSAGE = 21 "LogicalMessage",
}

impl fmt::Display for Rmgr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.pad(name),
            None => f.pad(&format!("custom{:03}", self.0)),
        }
    }
}
