//! The major versions of PostgreSQL, and the one table of what differs between them.

use std::fmt;

/// A major version of PostgreSQL whose WAL this crate understands.
///
/// Its methods say what differs between majors. Ask them instead of comparing versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(into = "u32", try_from = "u32")
)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Major {
    V15 = 15,
    V16 = 16,
    V17 = 17,
    V18 = 18,
    V19 = 19,
}

/// Makes a method of each row. A new major does not compile until every row has a value for it.
macro_rules! differences {
    ($($(#[$doc:meta])* $name:ident: $type:ty = [$v15:expr, $v16:expr, $v17:expr, $v18:expr, $v19:expr];)*) => {
        impl Major {
            $($(#[$doc])*
            #[inline]
            pub const fn $name(self) -> $type {
                match self {
                    Major::V15 => $v15,
                    Major::V16 => $v16,
                    Major::V17 => $v17,
                    Major::V18 => $v18,
                    Major::V19 => $v19,
                }
            })*
        }
    };
}

// The columns are 15, 16, 17, 18 and 19.
differences! {
    // Pages of WAL.

    /// The number that begins each of this version's WAL pages.
    page_magic: u16 = [0xD110, 0xD113, 0xD116, 0xD118, 0xD122];
    /// The flag of a WAL page that was written while no backup ran, or 0 if there is none.
    images_removable_flag: u16 = [4, 4, 4, 4, 0];
    /// The flag of a WAL page that takes the place of a record's lost rest.
    overwrites_flag: u16 = [8, 8, 8, 8, 4];

    // Records that are not about pages.

    /// A checkpoint is stored as a [`FullCheckpoint`](crate::typed::xlog::FullCheckpoint).
    has_full_checkpoints: bool = [false, false, false, false, true];
    /// A checkpoint repeats the setting `wal_level`.
    checkpoints_have_wal_level: bool = [false, false, true, true, true];
    /// A record marks the redo pointer of each online checkpoint.
    logs_redo_pointers: bool = [false, false, true, true, true];
    /// Logical decoding can be turned on and off without a restart, and a record says so.
    logs_decoding_status: bool = [false, false, false, false, true];
    /// The record that only uses up an LSN belongs to XLOG, not to GiST.
    assigns_lsns_in_xlog: bool = [false, false, false, false, true];
    /// Bytes for each statistics entry that a transaction's end drops.
    dropped_statistic_len: usize = [12, 12, 12, 16, 16];
    /// Bytes for the page number in the records of `pg_xact`, `pg_multixact` and `pg_commit_ts`.
    slru_page_number_len: usize = [4, 4, 8, 8, 8];
    /// Offsets of multixact members have 64 bits and never wrap around. Their records and files follow suit.
    has_full_multixact_offsets: bool = [false, false, false, false, true];
    /// Bytes in `pg_filenode.map`.
    relation_map_len: usize = [512, 524, 524, 524, 524];

    // Records about pages.

    /// Records that can conflict with queries on a standby say whether their relation is a catalog.
    flags_catalog_relations: bool = [false, true, true, true, true];
    /// A freeze record has a plan for each group of similar tuples, not one for each tuple.
    shares_freeze_plans: bool = [false, true, true, true, true];
    /// Pruning, vacuuming and freezing share one layout of record.
    has_one_prune_layout: bool = [false, false, true, true, true];
    /// The record that prunes or fills a heap page also marks it all-visible. No kind of record does only that.
    sets_visibility_with_changes: bool = [false, false, false, false, true];
    /// A heap record can reference the page of the visibility map whose bits it clears. Early minors never do.
    references_cleared_map_pages: bool = [false, false, true, true, true];
    /// Adding a tuple marks its page as prunable, so that a reader may later find the page all-visible.
    inserts_mark_prunable: bool = [false, false, false, false, true];
    /// A delete record can ask logical decoding to pass over it.
    hides_deletes_from_decoding: bool = [false, false, false, false, true];
    /// An in-place update carries invalidations.
    invalidates_in_place: bool = [false, false, false, true, true];
    /// Replaying the vacuum of a B-tree page clears its cycle id.
    clears_vacuum_cycle: bool = [false, false, false, true, true];
    /// Squeezing a hash bucket gives the target page a new LSN even if nothing on that page changes.
    stamps_unchanged_squeeze_target: bool = [true, true, false, false, false];

    // The data directory.

    /// The version in `pg_control`.
    control_version: u32 = [1300, 1300, 1700, 1800, 1905];
    /// The version of the catalogs, which `pg_control` and the directories of tablespaces name.
    catalog_version: u32 = [202_209_061, 202_307_071, 202_406_281, 202_506_291, 202_610_061];
    /// `pg_control` says whether `char` is signed.
    control_has_char_signedness: bool = [false, false, false, true, true];
    /// `pg_control` has the pages per SLRU segment, and the checksum version that `initdb` chose.
    control_has_initdb_choices: bool = [false, false, false, false, true];
    /// The file names in `pg_twophase` include the epoch.
    prepared_names_have_epoch: bool = [false, false, true, true, true];
    /// `pg_class` has the column `relallfrozen`.
    class_counts_frozen_pages: bool = [false, false, false, true, true];

    // Settings and the replication protocol.

    /// The default of `max_locks_per_transaction`.
    default_locks_per_transaction: u32 = [64, 64, 64, 64, 128];
    /// The setting `db_user_namespace` exists.
    has_user_namespaces: bool = [true, true, false, false, false];
    /// The setting `summarize_wal` exists.
    can_summarize_wal: bool = [false, false, true, true, true];
    /// The setting `io_method` exists.
    has_io_method: bool = [false, false, false, true, true];
    /// The setting `transaction_timeout` exists.
    has_transaction_timeout: bool = [false, false, true, true, true];
    /// The setting `event_triggers` exists.
    can_disable_event_triggers: bool = [false, false, true, true, true];
    /// A base backup with a tablespace map also holds the tablespaces that lie inside `pg_tblspc`.
    maps_tablespaces_safely: bool = [false, true, true, true, true];
}

impl Major {
    /// Every supported major, oldest first.
    pub const ALL: &[Major] = &[Major::V15, Major::V16, Major::V17, Major::V18, Major::V19];

    /// The oldest supported major.
    pub const OLDEST: Major = Major::ALL[0];

    /// The newest supported major.
    pub const NEWEST: Major = Major::ALL[Major::ALL.len() - 1];

    /// The version that writes this page magic.
    pub fn from_page_magic(magic: u16) -> Option<Major> {
        Major::ALL.iter().copied().find(|major| major.page_magic() == magic)
    }
}

impl From<Major> for u32 {
    fn from(major: Major) -> u32 {
        major as u32
    }
}

impl TryFrom<u32> for Major {
    type Error = String;

    fn try_from(number: u32) -> Result<Major, String> {
        let found = Major::ALL.iter().copied().find(|&major| major as u32 == number);
        found.ok_or_else(|| {
            format!("PostgreSQL {number} is not supported, only {} to {}", Major::OLDEST, Major::NEWEST)
        })
    }
}

impl fmt::Display for Major {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (*self as u32).fmt(f)
    }
}
