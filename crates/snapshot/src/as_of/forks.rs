//! Which forks exist, how long they are, and where the history of each block begins.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use pgreel_datadir::{PAGE_SIZE, RelationPath, SEGMENT_PAGES};
use pgreel_repo::backup::Node;
use pgreel_repo::wal::index::ForkId;
use pgreel_wal::typed::database::{self, Database};
use pgreel_wal::typed::storage::{self, Storage};
use pgreel_wal::typed::tablespace::{self, Tablespace};
use pgreel_wal::typed::xact;
use pgreel_wal::{Lsn, Major, Malformed, Record, RelFile};

use crate::{EntryNumber, Snapshot};

/// How a fork came to be.
#[derive(Clone)]
pub(super) struct Lineage {
    pub fork: ForkId,
    pub length: u32,
    /// Earlier records that name the fork are about another with the same number.
    since: Lsn,
    /// Each truncation, and the length that it left.
    cuts: Vec<(Lsn, u32)>,
    origin: Origin,
}

/// What the fork held at first.
#[derive(Clone)]
enum Origin {
    /// These files of the backup, by their segment. A fork that the WAL creates has none.
    Stored(Vec<(u32, EntryNumber)>),
    /// Another database's fork, as that was then.
    Copy(Arc<Lineage>),
}

impl Lineage {
    /// The fork itself, then the one that it was copied from, and so on. Each comes with the WAL that applies to it.
    pub fn generations(&self) -> impl Iterator<Item = (&Lineage, Range<Lsn>)> {
        std::iter::successors(Some((self, self.since..Lsn(u64::MAX))), |(copy, _)| match &copy.origin {
            Origin::Copy(source) => Some((&**source, source.since..copy.since)),
            Origin::Stored(_) => None,
        })
    }

    /// The last truncation of this generation that removed a block.
    pub fn cut_of(&self, block: u32) -> Option<Lsn> {
        self.cuts.iter().rfind(|(_, length)| *length <= block).map(|(lsn, _)| *lsn)
    }

    /// The file and page of the backup with which a block's history begins. Without one, it begins with zeros.
    pub fn stored(&self, block: u32) -> Option<(EntryNumber, usize)> {
        match &self.origin {
            _ if self.cut_of(block).is_some() => None,
            Origin::Copy(source) => source.stored(block),
            Origin::Stored(files) => {
                let (_, entry) = files.iter().find(|(segment, _)| *segment == block / SEGMENT_PAGES)?;
                Some((*entry, (block % SEGMENT_PAGES) as usize))
            }
        }
    }
}

pub(super) struct Forks {
    major: Major,
    live: BTreeMap<ForkId, Lineage>,
    /// Where each fork was last removed.
    removed: HashMap<ForkId, Lsn>,
}

impl Forks {
    pub fn of(backup: &Snapshot) -> Forks {
        let layout = backup.control.layout();
        let mut forks = Forks { major: layout.major, live: BTreeMap::new(), removed: HashMap::new() };
        for (number, entry) in backup.manifest.entries.iter().enumerate() {
            if let (Node::File { size, .. }, Ok(path)) = (&entry.node, str::from_utf8(&entry.path))
                && let Some(path) = RelationPath::parse(path, layout)
                && let Some(fork) = ForkId::of(path.rel, path.fork)
            {
                let pages = (size / PAGE_SIZE as u64).min(SEGMENT_PAGES.into()) as u32;
                let lineage = forks.create(fork);
                // A truncation leaves the later files in place, and empty.
                if pages > 0 {
                    lineage.length = lineage.length.max(path.first_block().saturating_add(pages));
                }
                if let Origin::Stored(files) = &mut lineage.origin {
                    files.push((path.segment, number));
                }
            }
        }
        forks
    }

    fn create(&mut self, fork: ForkId) -> &mut Lineage {
        self.live.entry(fork).or_insert_with(|| Lineage {
            fork,
            length: 0,
            since: self.removed.get(&fork).copied().unwrap_or_default(),
            cuts: Vec::new(),
            origin: Origin::Stored(Vec::new()),
        })
    }

    pub fn grow(&mut self, fork: ForkId, length: u32) {
        let lineage = self.create(fork);
        lineage.length = lineage.length.max(length);
    }

    /// Takes in a record that is about no page.
    pub fn apply(&mut self, record: &Record) -> Result<(), Malformed> {
        let lsn = record.lsn();
        for rel in xact::parse(record, self.major)?.iter().flat_map(xact::Outcome::dropped) {
            self.remove(rel, rel, lsn);
        }
        match storage::parse(record)? {
            Some(Storage::Create { rel, fork }) => {
                ForkId::of(rel, fork).into_iter().for_each(|fork| self.grow(fork, 0))
            }
            Some(Storage::Truncate { rel, blocks, main, .. }) => {
                let lineage = self.create(ForkId { rel, is_init: false });
                if main {
                    lineage.length = lineage.length.min(blocks);
                    lineage.cuts.retain(|(_, length)| *length < blocks);
                    lineage.cuts.push((lsn, blocks));
                }
            }
            None => {}
        }
        match database::parse(record)? {
            Some(Database::Copy { database, tablespace, source_database, source_tablespace }) => {
                let (first, last) = whole_database(source_tablespace, source_database);
                let sources: Vec<Lineage> = self.between(first, last).cloned().collect();
                let (first, last) = whole_database(tablespace, database);
                self.remove(first, last, lsn);
                for source in sources {
                    let fork =
                        ForkId { rel: RelFile { tablespace, database, ..source.fork.rel }, ..source.fork };
                    let (length, origin) = (source.length, Origin::Copy(Arc::new(source)));
                    self.live.insert(fork, Lineage { fork, length, since: lsn, cuts: Vec::new(), origin });
                }
            }
            Some(Database::Drop { database, tablespaces }) => {
                for (first, last) in tablespaces.into_iter().map(|space| whole_database(space, database)) {
                    self.remove(first, last, lsn);
                }
            }
            Some(Database::Create { .. }) | None => {}
        }
        if let Some(Tablespace::Drop { oid }) = tablespace::parse(record)? {
            self.remove(whole_database(oid, 0).0, whole_database(oid, u32::MAX).1, lsn);
        }
        Ok(())
    }

    fn between(&self, first: RelFile, last: RelFile) -> impl Iterator<Item = &Lineage> {
        let forks = ForkId { rel: first, is_init: false }..=ForkId { rel: last, is_init: true };
        self.live.range(forks).map(|(_, lineage)| lineage)
    }

    fn remove(&mut self, first: RelFile, last: RelFile, lsn: Lsn) {
        for fork in self.between(first, last).map(|lineage| lineage.fork).collect::<Vec<_>>() {
            self.live.remove(&fork);
            self.removed.insert(fork, lsn);
        }
    }

    /// The forks that exist. Of an unlogged relation, that is only the init fork.
    pub fn finish(mut self) -> impl Iterator<Item = Lineage> {
        let unlogged: Vec<ForkId> = self.live.keys().copied().filter(|fork| fork.is_init).collect();
        for fork in unlogged {
            self.live.remove(&ForkId { is_init: false, ..fork });
        }
        self.live.into_values()
    }
}

/// The first and the last relation that a database's directory can hold.
fn whole_database(tablespace: u32, database: u32) -> (RelFile, RelFile) {
    (RelFile { tablespace, database, number: 0 }, RelFile { tablespace, database, number: u32::MAX })
}
