//! Settings files that lie outside the data directory, as Debian's do, and how a backup holds them.
//!
//! They are ordinary files of the backup, in a folder that no data directory has, with an [`Index`] of where each was.
//! So whatever copies, checks or merges a backup needs to know nothing of them.

mod syntax;
mod walk;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use syntax::{Include, Syntax, is_included_by_folder, name_list, without_dots, words};
pub(crate) use walk::{Files, Found, ThisHost};

use crate::conf;
use crate::datadir::path_of;

pub(crate) const FOLDER: &str = "pgreel-settings";
pub(crate) const INDEX: &str = "pgreel-settings/index.json";

const FORWARDING: &[u8] =
    b"# Written by pgreel restore. The settings of this cluster are in the file that is included here.\n";

/// Part of the stored format. All paths are absolute, as the server had them.
#[derive(Serialize, Deserialize)]
pub(crate) struct Index {
    pub data_directory: PathBuf,
    pub config_file: PathBuf,
    pub hba_file: PathBuf,
    pub ident_file: PathBuf,
    /// That of `config_file`, and those that are included whole.
    pub folders: Vec<IndexedFolder>,
    pub files: Vec<IndexedFile>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct IndexedFolder {
    pub path: PathBuf,
    pub mode: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct IndexedFile {
    pub path: PathBuf,
    pub mode: u32,
    pub syntax: Syntax,
    /// Its path in the backup.
    pub entry: String,
}

/// A `postgresql.conf` for the data directory, with which a plain `pg_ctl start` gets the settings in `main`.
pub(crate) fn forwarding_file(main: &Path, login_files: &[(&str, PathBuf)]) -> Vec<u8> {
    let line = |name: &str, path: &Path| conf::line(name, path.as_os_str().as_encoded_bytes());
    let logins = login_files.iter().flat_map(|(setting, path)| line(setting, path));
    [FORWARDING.to_vec(), logins.collect(), line("include", main)].concat()
}

/// Where a [`forwarding_file`] leads, unless someone has given it settings of its own.
pub(crate) fn forwarded_to(content: &[u8]) -> Option<PathBuf> {
    let mut settings = conf::lines(content.strip_prefix(FORWARDING)?).filter_map(conf::parse_line);
    let (name, value) = settings.find(|(name, _)| name != "hba_file" && name != "ident_file")?;
    (name == "include" && settings.next().is_none()).then(|| path_of(&value))
}
