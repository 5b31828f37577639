//! Settings files that lie outside the data directory, as Debian's do, and how a backup holds them.
//!
//! They are ordinary files of the backup, in a folder that no data directory has, with an [`Index`] of where each was.
//! So whatever copies, checks or merges a backup needs to know nothing of them.

mod syntax;
mod walk;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub(crate) use syntax::{Include, Syntax, is_included_by_folder, name_list, without_dots, words};
pub(crate) use walk::{Files, Found, ThisHost};

pub(crate) const FOLDER: &str = "pgreel-settings";
pub(crate) const INDEX: &str = "pgreel-settings/index.json";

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
