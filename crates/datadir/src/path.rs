//! Where relations live, as paths relative to the data directory.

use pgreel_wal::{Fork, Major, RelFile};

const DEFAULT_TABLESPACE: u32 = 1663;
const GLOBAL_TABLESPACE: u32 = 1664;

/// What a cluster's paths depend on. Get it from [`ControlFile::layout`](crate::ControlFile::layout).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub major: Major,
    pub catalog_version: u32,
}

impl Layout {
    /// The name of this cluster's directory inside a tablespace, which clusters of other versions may share.
    pub fn version_directory(self) -> String {
        format!("PG_{}_{}", self.major, self.catalog_version)
    }

    /// The directory that holds a database's files in one tablespace.
    pub fn database_directory(self, tablespace: u32, database: u32) -> String {
        match tablespace {
            GLOBAL_TABLESPACE => "global".to_owned(),
            DEFAULT_TABLESPACE => format!("base/{database}"),
            _ => format!("pg_tblspc/{tablespace}/{}/{database}", self.version_directory()),
        }
    }
}

/// One file of a relation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RelationPath {
    pub rel: RelFile,
    pub fork: Fork,
    /// The file holds the fork's blocks from `segment * SEGMENT_PAGES` on.
    pub segment: u32,
}

impl RelationPath {
    /// Returns `None` for every other file, those of temporary relations included.
    pub fn parse(path: &str, layout: Layout) -> Option<Self> {
        let parts: Vec<&str> = path.split('/').collect();
        let (tablespace, database, name) = match parts[..] {
            ["global", name] => (GLOBAL_TABLESPACE, 0, name),
            ["base", database, name] => (DEFAULT_TABLESPACE, positive(database)?, name),
            ["pg_tblspc", tablespace, version, database, name] if version == layout.version_directory() => {
                (positive(tablespace)?, positive(database)?, name)
            }
            _ => return None,
        };
        let (name, segment) = match name.split_once('.') {
            Some((name, segment)) => (name, positive(segment)?),
            None => (name, 0),
        };
        let (number, ending) = name.split_at(name.find('_').unwrap_or(name.len()));
        let fork = Fork::ALL.into_iter().find(|&fork| suffix(fork) == ending)?;
        let rel = RelFile { tablespace, database, number: positive(number)? };
        (segment <= u32::MAX / crate::SEGMENT_PAGES).then_some(Self { rel, fork, segment })
    }

    pub fn format(&self, layout: Layout) -> String {
        let directory = layout.database_directory(self.rel.tablespace, self.rel.database);
        let (number, suffix) = (self.rel.number, suffix(self.fork));
        match self.segment {
            0 => format!("{directory}/{number}{suffix}"),
            segment => format!("{directory}/{number}{suffix}.{segment}"),
        }
    }

    /// The block number of the file's first page, which checksums depend on.
    pub fn first_block(&self) -> u32 {
        self.segment * crate::SEGMENT_PAGES
    }
}

fn suffix(fork: Fork) -> &'static str {
    match fork {
        Fork::Main => "",
        Fork::FreeSpace => "_fsm",
        Fork::Visibility => "_vm",
        Fork::Init => "_init",
    }
}

/// A number above zero, spelled the one way that PostgreSQL spells it.
fn positive(text: &str) -> Option<u32> {
    text.starts_with(|first| matches!(first, '1'..='9')).then(|| text.parse().ok())?
}
