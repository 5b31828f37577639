//! Reading a settings file with all that it refers to.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pgreel_base::if_there;

use super::{Include, Syntax, is_included_by_folder, name_list, words};
use crate::conf;

/// The files of the server's host. `None` means that nothing has that path.
pub(crate) trait Files {
    /// No settings file is nearly this long.
    const LONGEST: u64 = 16 << 20;

    fn read(&mut self, path: &Path) -> Result<Option<Vec<u8>>>;
    /// The paths of the files in a folder.
    fn list(&mut self, folder: &Path) -> Result<Option<Vec<PathBuf>>>;
    /// The permissions, if they can be told.
    fn mode(&mut self, path: &Path) -> Option<u32>;
}

pub(crate) struct ThisHost;

impl Files for ThisHost {
    fn read(&mut self, path: &Path) -> Result<Option<Vec<u8>>> {
        let Some(found) = if_there(fs::metadata(path))? else { return Ok(None) };
        ensure!(found.is_file() && found.len() <= Self::LONGEST, "it is not a small, plain file");
        Ok(Some(fs::read(path)?))
    }

    fn list(&mut self, folder: &Path) -> Result<Option<Vec<PathBuf>>> {
        let Some(entries) = if_there(fs::read_dir(folder))? else { return Ok(None) };
        let paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        Ok(Some(paths.into_iter().filter(|path| !path.is_dir()).collect()))
    }

    fn mode(&mut self, path: &Path) -> Option<u32> {
        fs::metadata(path).ok().map(|found| found.mode() & 0o777)
    }
}

#[derive(Default)]
pub(crate) struct Found {
    pub files: BTreeMap<PathBuf, (Syntax, Vec<u8>)>,
    /// Those that are included whole.
    pub folders: Vec<PathBuf>,
    /// What each setting ends up as.
    pub values: BTreeMap<String, Vec<u8>>,
    /// With the reason.
    pub unread: BTreeMap<PathBuf, String>,
}

impl Found {
    /// Takes in a file that the server needs.
    pub fn require(&mut self, files: &mut impl Files, path: &Path, syntax: Syntax) {
        if !self.take(files, path, syntax) {
            self.unread.insert(path.to_owned(), "it does not exist".into());
        }
    }

    /// Takes in a file, and says whether there is one.
    pub fn take(&mut self, files: &mut impl Files, path: &Path, syntax: Syntax) -> bool {
        // This also ends a circle of includes.
        if self.files.contains_key(path) {
            return true;
        }
        match files.read(path) {
            Ok(None) => return false,
            Ok(Some(content)) => {
                self.files.insert(path.to_owned(), (syntax, content.clone()));
                conf::lines(&content).for_each(|line| self.follow(files, line, syntax, path));
            }
            Err(error) => self.note_unread(path, &error),
        }
        true
    }

    fn follow(&mut self, files: &mut impl Files, line: &[u8], syntax: Syntax, path: &Path) {
        match (Include::parse(line, syntax, path), syntax) {
            (Some(include), _) if include.is_folder() => self.take_folder(files, &include.target, syntax),
            (Some(include), _) if include.is_optional() => _ = self.take(files, &include.target, syntax),
            (Some(include), _) => self.require(files, &include.target, syntax),
            (None, Syntax::Settings) => self.values.extend(conf::parse_line(line)),
            (None, Syntax::Logins) => {
                for list in words(line).into_iter().filter_map(|word| name_list(&line[word], path)) {
                    self.require(files, &list, syntax);
                }
            }
            (None, Syntax::Plain) => {}
        }
    }

    fn take_folder(&mut self, files: &mut impl Files, folder: &Path, syntax: Syntax) {
        match files.list(folder) {
            Ok(Some(mut paths)) => {
                self.folders.push(folder.to_owned());
                paths.retain(|path| is_included_by_folder(path));
                paths.sort();
                paths.iter().for_each(|path| self.require(files, path, syntax));
            }
            Ok(None) => _ = self.unread.insert(folder.to_owned(), "it does not exist".into()),
            Err(error) => self.note_unread(folder, &error),
        }
    }

    fn note_unread(&mut self, path: &Path, error: &anyhow::Error) {
        self.unread.insert(path.to_owned(), crate::describe(error).message().to_owned());
    }
}
