//! Compares a data directory that was replayed natively with one that PostgreSQL replayed.

mod control;
mod exemptions;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::Path;

use pgreel_datadir::page::{self, HEADER_SIZE, Page};
use pgreel_datadir::{ControlFile, PAGE_SIZE, RelationPath};
use pgreel_wal::Fork;
use pgreel_wal::typed::xlog::FullCheckpoint;

use crate::error::{At, RedoError};
pub use control::{compare_control_files, compare_seal};
use exemptions::Case;
pub use exemptions::FLAGGED_BY_EARLIER_MERGE;

const COMPARED: [&str; 8] = [
    "global",
    "base",
    "pg_tblspc",
    "pg_xact",
    "pg_multixact",
    "pg_commit_ts",
    "pg_twophase",
    "pg_logical/replorigin_checkpoint",
];

const LISTED_DIFFERENCES: usize = 100;

/// The outcome of [`compare`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Comparison {
    pub files: u64,
    pub pages: u64,
    /// How many differences there are. The directories agree if it is zero.
    pub different: u64,
    /// The first hundred of them.
    pub differences: Vec<Difference>,
    /// For each known way in which this server replays differently, the pages that it explains.
    pub exempted: BTreeMap<&'static str, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    /// Relative to the data directory.
    pub path: String,
    pub mismatch: Mismatch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    OnlyNative,
    OnlyStock,
    Length {
        native: u64,
        stock: u64,
    },
    /// `page` counts from the start of the file, and `offset` is that of the first different byte in it. The
    /// checksum of a relation's page counts only if nothing else differs.
    Contents {
        page: u32,
        offset: usize,
    },
    /// A field of the control file.
    Field {
        name: &'static str,
        native: u64,
        stock: u64,
    },
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.path)?;
        match self.mismatch {
            Mismatch::OnlyNative => write!(f, "exists only after native replay"),
            Mismatch::OnlyStock => write!(f, "exists only after PostgreSQL's replay"),
            Mismatch::Length { native, stock } => {
                write!(f, "{native} bytes after native replay, {stock} after PostgreSQL's")
            }
            Mismatch::Contents { page, offset } => write!(f, "page {page} differs from byte {offset}"),
            Mismatch::Field { name, native, stock } => write!(f, "{name} is {native} instead of {stock}"),
        }
    }
}

/// Compares two data directories that were rolled forward from one backup to one redo pointer.
///
/// `native` already has the control file of its handover.
/// `stock` is the work of a server with the minor version `minor`, run with `hot_standby = off`, an exclusive LSN
/// target and the action `shutdown`. Its log must say "restartpoint complete", or it has not written its buffers.
///
/// Main and init forks, SLRUs, relation maps, prepared transactions and origins must be equal byte for byte, and
/// visibility maps bit for bit. Left out are free space maps, the contents of unlogged relations, the control file
/// and files that a server makes anew when it starts.
pub fn compare(native: &Path, stock: &Path, minor: u32) -> Result<Comparison, RedoError> {
    Comparer::new(native, stock, minor, None)?.all_files()
}

/// How the two servers of [`compare_promoted`] were run.
#[derive(Clone, Copy, Debug)]
pub struct Promotion {
    pub minor: u32,
    /// The checkpoint record at which native replay handed over, or its seal.
    pub handover: FullCheckpoint,
    /// `wal_log_hints` changes in the WAL, so the servers ran with it off. Native replay follows the WAL, and
    /// PostgreSQL its own setting.
    pub wal_log_hints_changed: bool,
}

/// Compares two data directories whose servers recovered to the same record, promoted, and were shut down before any
/// session began.
///
/// Beyond what [`compare`] asks, the counters of their last checkpoints must agree, and both must have every prepared
/// transaction.
pub fn compare_promoted(native: &Path, stock: &Path, promotion: &Promotion) -> Result<Comparison, RedoError> {
    let mut comparer = Comparer::new(native, stock, promotion.minor, Some(promotion))?;
    let (ours, theirs) = (*comparer.control.checkpoint(), *read_control(stock)?.checkpoint());
    for mismatch in control::compare_shutdown_checkpoints(&ours, &theirs, &promotion.handover) {
        comparer.report(ControlFile::PATH, mismatch);
    }
    comparer.all_files()
}

fn read_control(root: &Path) -> Result<ControlFile, RedoError> {
    let bytes = fs::read(root.join(ControlFile::PATH)).at(ControlFile::PATH)?;
    ControlFile::parse(&bytes).map_err(io::Error::other).at(ControlFile::PATH)
}

/// Adds the files at or below `path`, following the links to tablespaces.
fn list(root: &Path, path: &str, files: &mut BTreeSet<String>) -> Result<(), RedoError> {
    match fs::read_dir(root.join(path)) {
        Ok(entries) => {
            for entry in entries {
                let name = entry.at(path)?.file_name();
                list(root, &format!("{path}/{}", name.to_string_lossy()), files)?;
            }
        }
        Err(error) if error.kind() == ErrorKind::NotADirectory => _ = files.insert(path.to_owned()),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error).at(path),
    }
    Ok(())
}

struct Comparer<'a> {
    native: &'a Path,
    stock: &'a Path,
    control: ControlFile,
    minor: u32,
    promotion: Option<&'a Promotion>,
    outcome: Comparison,
}

impl<'a> Comparer<'a> {
    fn new(
        native: &'a Path,
        stock: &'a Path,
        minor: u32,
        promotion: Option<&'a Promotion>,
    ) -> Result<Self, RedoError> {
        let control = read_control(native)?;
        Ok(Comparer { native, stock, control, minor, promotion, outcome: Comparison::default() })
    }

    fn all_files(mut self) -> Result<Comparison, RedoError> {
        let mut paths = BTreeSet::new();
        for root in [self.native, self.stock] {
            COMPARED.iter().try_for_each(|path| list(root, path, &mut paths))?;
        }
        let layout = self.control.layout();
        for path in &paths {
            let relation = RelationPath::parse(path, layout);
            let left_out = match relation {
                Some(RelationPath { fork: Fork::FreeSpace, .. }) => true,
                Some(RelationPath { fork: Fork::Init, .. }) => false,
                Some(RelationPath { rel, .. }) => {
                    paths.contains(&RelationPath { rel, fork: Fork::Init, segment: 0 }.format(layout))
                }
                None => path == ControlFile::PATH || path.contains("/pg_internal.init"),
            };
            if !left_out {
                self.file(path, relation).at(path)?;
            }
        }
        Ok(self.outcome)
    }

    fn file(&mut self, path: &str, relation: Option<RelationPath>) -> io::Result<()> {
        let (mut native, mut stock) = (Pages::open(self.native, path)?, Pages::open(self.stock, path)?);
        let map = relation.filter(|relation| relation.fork == Fork::Visibility);
        let exemptions = exemptions::for_file(self.control.major(), self.minor, path, relation);
        self.outcome.files += 1;

        let promoted = self.promotion.is_some();
        let later_segment = relation.is_some_and(|relation| relation.segment > 0);
        let mut unequal_length = match (native.length, stock.length) {
            // A map's page of zeros means the same as none.
            _ if map.is_some() => None,
            // Truncation leaves empty files behind in PostgreSQL.
            (None, Some(0)) | (Some(0), None) if later_segment => None,
            // PostgreSQL's last restartpoint is an earlier one, and it keeps younger transactions in memory.
            (Some(_), None) if !promoted && path.starts_with("pg_twophase/") => return Ok(()),
            // A server that starts makes the page for the next commit time, which one that replays past there does not.
            (Some(native), stock)
                if promoted
                    && path.starts_with("pg_commit_ts/")
                    && native == stock.unwrap_or(0) + PAGE_SIZE as u64 =>
            {
                None
            }
            (Some(_), None) => Some(Mismatch::OnlyNative),
            (None, _) => Some(Mismatch::OnlyStock),
            (Some(native), Some(stock)) => (native != stock).then_some(Mismatch::Length { native, stock }),
        };
        let excusable = exemptions.iter().any(|exemption| exemption.changes_length);
        if let Some(mismatch) = unequal_length.filter(|_| !excusable) {
            self.report(path, mismatch);
            return Ok(());
        }
        let common_pages = native.length.min(stock.length).unwrap_or(0) / PAGE_SIZE as u64;

        let (mut ours, mut theirs) = ([0; PAGE_SIZE], [0; PAGE_SIZE]);
        for number in 0..native.length.max(stock.length).unwrap_or(0).div_ceil(PAGE_SIZE as u64) as u32 {
            native.next(&mut ours)?;
            stock.next(&mut theirs)?;
            self.outcome.pages += 1;
            let block = relation.map_or(0, |relation| relation.first_block()).wrapping_add(number);
            if map.is_some() {
                [&mut ours, &mut theirs].into_iter().for_each(|page| self.keep_meaning(page, block));
            }
            if ours == theirs {
                continue;
            }
            let intact = relation.is_none() || (self.is_valid(&ours, block) && self.is_valid(&theirs, block));
            let case = Case { native: &ours, stock: &theirs, path, number, control: &self.control };
            let exemption = exemptions.iter().find(|exemption| (exemption.explains)(&case));
            let reason =
                exemption.map(|exemption| exemption.name).or_else(|| self.hint_logging(&case, relation));
            match reason.filter(|_| intact) {
                Some(reason) => {
                    *self.outcome.exempted.entry(reason).or_default() += 1;
                    unequal_length.take_if(|_| u64::from(number) >= common_pages);
                }
                None => {
                    let offset = first_difference(&ours, &theirs, relation.is_some());
                    self.report(path, Mismatch::Contents { page: number, offset });
                }
            }
        }
        if let Some(mismatch) = unequal_length {
            self.report(path, mismatch);
        }
        Ok(())
    }

    /// The reason for a difference that only the servers' `wal_log_hints` made. With checksums it makes none.
    fn hint_logging(&self, case: &Case, relation: Option<RelationPath>) -> Option<&'static str> {
        let applies = self.promotion.is_some_and(|promotion| promotion.wal_log_hints_changed)
            && !self.control.checksums_enabled()
            && relation.is_some_and(|relation| relation.fork == Fork::Main);
        (applies && exemptions::only_lsn_of_visible_page(case))
            .then_some("with wal_log_hints, marking a heap page all-visible advances its LSN")
    }

    fn is_valid(&self, page: &Page, block: u32) -> bool {
        if self.control.checksums_enabled() { page::verify(page, block) } else { page::verify_header(page) }
    }

    /// Reduces a page of a visibility map to the bits that a server would take from it.
    fn keep_meaning(&self, page: &mut Page, block: u32) {
        let meaningless = if self.is_valid(page, block) { HEADER_SIZE } else { PAGE_SIZE };
        page[..meaningless].fill(0);
    }

    fn report(&mut self, path: &str, mismatch: Mismatch) {
        self.outcome.different += 1;
        if self.outcome.differences.len() < LISTED_DIFFERENCES {
            self.outcome.differences.push(Difference { path: path.to_owned(), mismatch });
        }
    }
}

fn first_difference(ours: &Page, theirs: &Page, has_checksum: bool) -> usize {
    let checksum = std::mem::offset_of!(page::Header, checksum);
    let in_checksum = |offset: &usize| has_checksum && (checksum..checksum + 2).contains(offset);
    (0..PAGE_SIZE).find(|offset| ours[*offset] != theirs[*offset] && !in_checksum(offset)).unwrap_or(checksum)
}

/// A file that may be absent, followed by endless zeros.
struct Pages {
    length: Option<u64>,
    reader: Box<dyn Read>,
}

impl Pages {
    fn open(root: &Path, path: &str) -> io::Result<Self> {
        match File::open(root.join(path)) {
            Ok(file) => Ok(Self {
                length: Some(file.metadata()?.len()),
                reader: Box::new(BufReader::with_capacity(32 * PAGE_SIZE, file).chain(io::repeat(0))),
            }),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Ok(Self { length: None, reader: Box::new(io::repeat(0)) })
            }
            Err(error) => Err(error),
        }
    }

    fn next(&mut self, page: &mut Page) -> io::Result<()> {
        self.reader.read_exact(page)
    }
}
