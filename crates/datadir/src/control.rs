//! `global/pg_control`.

use pgreel_wal::typed::xlog::{FullCheckpoint, Parameters};
use pgreel_wal::{Lsn, Major, SegmentSize, Timeline, crc32c};
use zerocopy::little_endian::{I64, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Layout, PAGE_SIZE, SEGMENT_PAGES};

const FILE_SIZE: usize = 8192;
const SLRU_SEGMENT_PAGES: u32 = 32;
const NONCE_LEN: usize = 32;
const FIRST_UNLOGGED_LSN: u64 = 1000;

/// What comes before the checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Head {
    system_id: U64,
    version: U32,
    catalog_version: U32,
    state: U32,
    _after_state: [u8; 4],
    time: I64,
    checkpoint_lsn: U64,
}

/// What follows the checkpoint in every major.
#[derive(Clone, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Fields {
    unlogged_lsn: U64,
    min_recovery_point: U64,
    min_recovery_timeline: U32,
    _after_timeline: [u8; 4],
    backup_start: U64,
    backup_end: U64,
    backup_end_required: u8,
    _after_required: [u8; 3],
    wal_level: U32,
    wal_log_hints: u8,
    _after_hints: [u8; 3],
    max_connections: U32,
    max_worker_processes: U32,
    max_wal_senders: U32,
    max_prepared_transactions: U32,
    max_locks_per_transaction: U32,
    track_commit_timestamp: u8,
    _after_timestamp: [u8; 3],
    alignment: U32,
    float_format: U64,
    page_size: U32,
    segment_pages: U32,
}

/// What is needed of the rest of the file, which nothing here changes.
struct Tail {
    slru_segment_pages: U32,
    wal_page_size: U32,
    wal_segment_size: U32,
    checksum_version: U32,
}

impl Tail {
    /// Reads up to the CRC.
    fn take(bytes: &mut &[u8], major: Major) -> Option<Self> {
        let has_choices = major.control_has_initdb_choices();
        let slru_segment_pages = if has_choices { take(bytes)? } else { SLRU_SEGMENT_PAGES.into() };
        let [wal_page_size, wal_segment_size] = take(bytes)?;
        // Limits on names, index keys and chunks, and how floats are passed.
        take::<[U32; 5]>(bytes)?;
        if has_choices {
            let _first_checksum_version: U32 = take(bytes)?;
        }
        let checksum_version = take(bytes)?;
        let signedness_and_nonce = usize::from(major.control_has_char_signedness()) + NONCE_LEN;
        bytes.split_off(..signedness_and_nonce.next_multiple_of(4))?;
        Some(Self { slru_segment_pages, wal_page_size, wal_segment_size, checksum_version })
    }
}

fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    let (value, rest) = T::read_from_prefix(bytes).ok()?;
    *bytes = rest;
    Some(value)
}

/// What the server was doing when it last wrote the control file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClusterState {
    Starting = 0,
    ShutDown = 1,
    ShutDownInRecovery = 2,
    ShuttingDown = 3,
    InCrashRecovery = 4,
    InArchiveRecovery = 5,
    InProduction = 6,
}

impl ClusterState {
    const ALL: [Self; 7] = [
        Self::Starting,
        Self::ShutDown,
        Self::ShutDownInRecovery,
        Self::ShuttingDown,
        Self::InCrashRecovery,
        Self::InArchiveRecovery,
        Self::InProduction,
    ];
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ControlError {
    #[error("pg_control is cut short at {0} bytes")]
    Short(usize),
    #[error("pg_control comes from a big-endian machine, which is not supported")]
    ByteOrder,
    #[error(
        "pg_control has version {control} and catalog version {catalog}, which are not those of PostgreSQL {} to {}",
        Major::OLDEST,
        Major::NEWEST
    )]
    Version { control: u32, catalog: u32 },
    /// A copy taken while the server was writing the file can be torn, and is worth taking again.
    #[error("pg_control has a wrong CRC: it is damaged, or comes from a 32-bit server")]
    Crc,
    #[error("pg_control has {name} {found}, which is not supported")]
    Setting { name: &'static str, found: u32 },
}

/// The control file of a cluster that this project supports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ControlFile {
    head: Head,
    checkpoint: FullCheckpoint,
    fields: Fields,
    /// From there up to the CRC.
    tail: Vec<u8>,
    major: Major,
    segment_size: SegmentSize,
    checksums_enabled: bool,
}

impl ControlFile {
    /// The file's path in a data directory.
    pub const PATH: &str = "global/pg_control";

    pub fn parse(bytes: &[u8]) -> Result<Self, ControlError> {
        let (mut rest, short) = (bytes, || ControlError::Short(bytes.len()));
        let head: Head = take(&mut rest).ok_or_else(short)?;
        let major = major_of(&head)?;
        let (checkpoint, mut rest) = FullCheckpoint::from_prefix(rest, major).ok_or_else(short)?;
        let fields: Fields = take(&mut rest).ok_or_else(short)?;
        let tail_start = bytes.len() - rest.len();
        let tail = Tail::take(&mut rest, major).ok_or_else(short)?;
        let covered = &bytes[..bytes.len() - rest.len()];
        if take::<U32>(&mut rest).ok_or_else(short)? != crc32c(covered) {
            return Err(ControlError::Crc);
        }
        for (name, found, supported) in [
            ("the page size", fields.page_size, fields.page_size == PAGE_SIZE as u32),
            ("the WAL page size", tail.wal_page_size, tail.wal_page_size == pgreel_wal::PAGE_SIZE as u32),
            (
                "a relation segment size, in pages, of",
                fields.segment_pages,
                fields.segment_pages == SEGMENT_PAGES,
            ),
            (
                "an SLRU segment size, in pages, of",
                tail.slru_segment_pages,
                tail.slru_segment_pages == SLRU_SEGMENT_PAGES,
            ),
            ("the alignment", fields.alignment, fields.alignment == 8),
            ("the checksum version", tail.checksum_version, tail.checksum_version <= 1),
            ("the state", head.state, head.state < ClusterState::ALL.len() as u32),
        ] {
            if !supported {
                return Err(ControlError::Setting { name, found: found.get() });
            }
        }
        let found = tail.wal_segment_size.get();
        let segment_size = SegmentSize::new(found.into())
            .ok_or(ControlError::Setting { name: "the WAL segment size", found })?;
        let checksums_enabled = tail.checksum_version != 0;
        let tail = covered[tail_start..].to_vec();
        Ok(Self { head, checkpoint, fields, tail, major, segment_size, checksums_enabled })
    }

    /// The whole file, with a fresh CRC.
    pub fn to_bytes(&self) -> Vec<u8> {
        let checkpoint = self.checkpoint.to_bytes(self.major);
        let mut bytes = [self.head.as_bytes(), &checkpoint, self.fields.as_bytes(), &self.tail].concat();
        bytes.extend(crc32c(&bytes).to_le_bytes());
        bytes.resize(FILE_SIZE, 0);
        bytes
    }

    pub fn system_id(&self) -> u64 {
        self.head.system_id.get()
    }

    pub fn major(&self) -> Major {
        self.major
    }

    pub fn catalog_version(&self) -> u32 {
        self.head.catalog_version.get()
    }

    pub fn layout(&self) -> Layout {
        Layout { major: self.major, catalog_version: self.catalog_version() }
    }

    pub fn state(&self) -> ClusterState {
        ClusterState::ALL[self.head.state.get() as usize]
    }

    /// Where the record of the last checkpoint or restartpoint is.
    pub fn checkpoint_lsn(&self) -> Lsn {
        Lsn(self.head.checkpoint_lsn.get())
    }

    /// The contents of that record.
    pub fn checkpoint(&self) -> &FullCheckpoint {
        &self.checkpoint
    }

    /// How far a standby must replay before its files are consistent. It is zero on a primary.
    pub fn min_recovery_point(&self) -> Lsn {
        Lsn(self.fields.min_recovery_point.get())
    }

    pub fn min_recovery_timeline(&self) -> Timeline {
        Timeline(self.fields.min_recovery_timeline.get())
    }

    pub fn segment_size(&self) -> SegmentSize {
        self.segment_size
    }

    pub fn checksums_enabled(&self) -> bool {
        self.checksums_enabled
    }

    pub fn wal_log_hints(&self) -> bool {
        self.fields.wal_log_hints != 0
    }

    pub fn track_commit_timestamp(&self) -> bool {
        self.fields.track_commit_timestamp != 0
    }

    /// The settings that a hot standby must match or exceed, by their names in `postgresql.conf`.
    pub fn limits(&self) -> [(&'static str, u32); 5] {
        let fields = &self.fields;
        [
            ("max_connections", fields.max_connections.get()),
            ("max_worker_processes", fields.max_worker_processes.get()),
            ("max_wal_senders", fields.max_wal_senders.get()),
            ("max_prepared_transactions", fields.max_prepared_transactions.get()),
            ("max_locks_per_transaction", fields.max_locks_per_transaction.get()),
        ]
    }

    /// The settings of the server that wrote the WAL, as a parameter change would give them.
    pub fn parameters(&self) -> Parameters {
        let (fields, mut parameters) = (&self.fields, Parameters::new_zeroed());
        parameters.max_connections = fields.max_connections;
        parameters.max_worker_processes = fields.max_worker_processes;
        parameters.max_wal_senders = fields.max_wal_senders;
        parameters.max_prepared_transactions = fields.max_prepared_transactions;
        parameters.max_locks_per_transaction = fields.max_locks_per_transaction;
        parameters.wal_level = fields.wal_level;
        parameters.wal_log_hints = fields.wal_log_hints;
        parameters.track_commit_timestamp = fields.track_commit_timestamp;
        parameters
    }

    /// Takes in a parameter change from the WAL.
    pub fn set_parameters(&mut self, parameters: &Parameters) {
        let fields = &mut self.fields;
        fields.max_connections = parameters.max_connections;
        fields.max_worker_processes = parameters.max_worker_processes;
        fields.max_wal_senders = parameters.max_wal_senders;
        fields.max_prepared_transactions = parameters.max_prepared_transactions;
        fields.max_locks_per_transaction = parameters.max_locks_per_transaction;
        fields.wal_level = parameters.wal_level;
        fields.wal_log_hints = parameters.wal_log_hints;
        fields.track_commit_timestamp = parameters.track_commit_timestamp;
    }

    /// Describes a standby that was shut down after a restartpoint at `checkpoint`, whose record spans `lsn..end`.
    ///
    /// A server that starts in this state does not sync the directory, so the caller must.
    pub fn set_restartpoint(&mut self, checkpoint: &FullCheckpoint, lsn: Lsn, end: Lsn) {
        self.set_checkpoint(ClusterState::ShutDownInRecovery, checkpoint, lsn);
        // The checkpoint's counters were sampled after its redo pointer was fixed. Stopping before its record could
        // leave them pointing at SLRU pages that do not exist yet.
        self.fields.min_recovery_point.set(end.0);
        self.fields.min_recovery_timeline = checkpoint.timeline;
    }

    /// Describes a primary that was shut down with `checkpoint`, whose record lies at its own redo pointer.
    ///
    /// A server that starts in this state does not sync the directory, so the caller must.
    pub fn set_shutdown(&mut self, checkpoint: &FullCheckpoint) {
        self.set_checkpoint(ClusterState::ShutDown, checkpoint, Lsn(checkpoint.redo.get()));
        self.fields.min_recovery_point.set(0);
        self.fields.min_recovery_timeline.set(0);
        // Unlogged relations begin anew, and so do the positions that they make up.
        self.fields.unlogged_lsn.set(FIRST_UNLOGGED_LSN);
    }

    fn set_checkpoint(&mut self, state: ClusterState, checkpoint: &FullCheckpoint, lsn: Lsn) {
        self.head.state.set(state as u32);
        self.head.time = checkpoint.time;
        self.head.checkpoint_lsn.set(lsn.0);
        self.checkpoint = *checkpoint;
        self.fields.backup_start.set(0);
        self.fields.backup_end.set(0);
        self.fields.backup_end_required = 0;
    }
}

/// 15 and 16 differ only in the catalog version.
fn major_of(head: &Head) -> Result<Major, ControlError> {
    let (control, catalog) = (head.version.get(), head.catalog_version.get());
    let majors = || Major::ALL.iter().copied();
    match majors().find(|major| (major.control_version(), major.catalog_version()) == (control, catalog)) {
        Some(major) => Ok(major),
        None if majors().any(|major| major.control_version() == control.swap_bytes()) => {
            Err(ControlError::ByteOrder)
        }
        None => Err(ControlError::Version { control, catalog }),
    }
}
