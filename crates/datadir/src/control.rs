//! `global/pg_control`.

use pgreel_wal::typed::xlog::{Checkpoint, Parameters};
use pgreel_wal::{Lsn, Major, SegmentSize, Timeline, crc32c};
use zerocopy::little_endian::{I64, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Layout, PAGE_SIZE, SEGMENT_PAGES};

const FILE_SIZE: usize = 8192;

/// The control file's version and the catalog version of each major. 15 and 16 differ only in the second.
const VERSIONS: [(u32, u32, Major); 4] = [
    (1300, 202_209_061, Major::V15),
    (1300, 202_307_071, Major::V16),
    (1700, 202_406_281, Major::V17),
    (1800, 202_506_291, Major::V18),
];

#[derive(Clone, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Fields {
    system_id: U64,
    version: U32,
    catalog_version: U32,
    state: U32,
    _after_state: [u8; 4],
    time: I64,
    checkpoint_lsn: U64,
    checkpoint: Checkpoint,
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
    wal_page_size: U32,
    wal_segment_size: U32,
    /// Limits on names, index keys and chunks, and how floats are passed.
    _build: [u8; 20],
    checksum_version: U32,
    /// A nonce, from 18 on after the signedness of `char`, and then the CRC.
    tail: [u8; 40],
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
        "pg_control has version {control} and catalog version {catalog}, which are not those of PostgreSQL 15 to 18"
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
    fields: Fields,
    major: Major,
    segment_size: SegmentSize,
}

impl ControlFile {
    /// The file's path in a data directory.
    pub const PATH: &str = "global/pg_control";

    pub fn parse(bytes: &[u8]) -> Result<Self, ControlError> {
        let (fields, _) = Fields::read_from_prefix(bytes).map_err(|_| ControlError::Short(bytes.len()))?;
        let (control, catalog) = (fields.version.get(), fields.catalog_version.get());
        let Some(&(.., major)) = VERSIONS.iter().find(|known| (known.0, known.1) == (control, catalog))
        else {
            let swapped = VERSIONS.iter().any(|known| known.0 == control.swap_bytes());
            return Err(if swapped {
                ControlError::ByteOrder
            } else {
                ControlError::Version { control, catalog }
            });
        };
        let (covered, stored) = bytes.split_at(crc_offset(major));
        if !stored.starts_with(&crc32c(covered).to_le_bytes()) {
            return Err(ControlError::Crc);
        }
        for (name, found, supported) in [
            ("the page size", fields.page_size, fields.page_size == PAGE_SIZE as u32),
            ("the WAL page size", fields.wal_page_size, fields.wal_page_size == pgreel_wal::PAGE_SIZE as u32),
            (
                "a relation segment size, in pages, of",
                fields.segment_pages,
                fields.segment_pages == SEGMENT_PAGES,
            ),
            ("the alignment", fields.alignment, fields.alignment == 8),
            ("the checksum version", fields.checksum_version, fields.checksum_version <= 1),
            ("the state", fields.state, fields.state < ClusterState::ALL.len() as u32),
        ] {
            if !supported {
                return Err(ControlError::Setting { name, found: found.get() });
            }
        }
        let found = fields.wal_segment_size.get();
        let segment_size = SegmentSize::new(found.into())
            .ok_or(ControlError::Setting { name: "the WAL segment size", found })?;
        Ok(Self { fields, major, segment_size })
    }

    /// The whole file, with a fresh CRC.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = self.fields.as_bytes()[..crc_offset(self.major)].to_vec();
        bytes.extend(crc32c(&bytes).to_le_bytes());
        bytes.resize(FILE_SIZE, 0);
        bytes
    }

    pub fn system_id(&self) -> u64 {
        self.fields.system_id.get()
    }

    pub fn major(&self) -> Major {
        self.major
    }

    pub fn catalog_version(&self) -> u32 {
        self.fields.catalog_version.get()
    }

    pub fn layout(&self) -> Layout {
        Layout { major: self.major, catalog_version: self.catalog_version() }
    }

    pub fn state(&self) -> ClusterState {
        ClusterState::ALL[self.fields.state.get() as usize]
    }

    /// Where the record of the last checkpoint or restartpoint is.
    pub fn checkpoint_lsn(&self) -> Lsn {
        Lsn(self.fields.checkpoint_lsn.get())
    }

    /// The contents of that record.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.fields.checkpoint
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
        self.fields.checksum_version != 0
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
    pub fn set_restartpoint(&mut self, checkpoint: &Checkpoint, lsn: Lsn, end: Lsn) {
        let fields = &mut self.fields;
        fields.state.set(ClusterState::ShutDownInRecovery as u32);
        fields.time = checkpoint.time;
        fields.checkpoint_lsn.set(lsn.0);
        fields.checkpoint = *checkpoint;
        // The checkpoint's counters were sampled after its redo pointer was fixed. Stopping before its record could
        // leave them pointing at SLRU pages that do not exist yet.
        fields.min_recovery_point.set(end.0);
        fields.min_recovery_timeline = checkpoint.timeline;
        fields.backup_start.set(0);
        fields.backup_end.set(0);
        fields.backup_end_required = 0;
    }
}

fn crc_offset(major: Major) -> usize {
    size_of::<Fields>() - if major >= Major::V18 { 4 } else { 8 }
}
