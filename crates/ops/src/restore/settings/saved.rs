//! The settings files that a backup holds from outside its data directory, and what they become in another place.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pgreel_base::refused;
use pgreel_repo::backup::Node;
use pgreel_snapshot::Snapshot;

use crate::conf;
use crate::outside::{self, Include, Index, Syntax, is_included_by_folder, name_list, words};
use crate::restore::path_of;

/// No settings file is nearly this long.
pub(super) const LONGEST: u64 = 64 << 20;

pub(super) struct Saved {
    pub index: Index,
    contents: BTreeMap<PathBuf, Vec<u8>>,
}

/// Where the files go.
pub(super) struct Move<'a> {
    pub saved: &'a Saved,
    pub root: &'a Path,
    /// Takes the place of the main file's folder. Without one, no file stays a file of its own.
    pub folder: Option<&'a Path>,
    /// Whether a file that this host has under the original's path is to be used, and not the backup's.
    pub trusts_host: bool,
}

/// The content of a small file of the backup.
pub(super) fn read(backup: &Snapshot, path: &str) -> Result<Option<Vec<u8>>> {
    let entry = backup.manifest.entry(path.as_bytes());
    let Some(Node::File { size, map }) = entry.map(|entry| &entry.node) else { return Ok(None) };
    ensure!(*size < LONGEST, refused!("{path} is too long for a settings file"));
    Ok(Some(backup.pages.file(map, *size)?))
}

impl Saved {
    pub(super) fn of(backup: &Snapshot) -> Result<Option<Saved>> {
        let Some(index) = read(backup, outside::INDEX)? else { return Ok(None) };
        let unusable = || format!("cannot use {} of backup {}", outside::INDEX, backup.manifest.info.id);
        let index: Index = serde_json::from_slice(&index).with_context(unusable)?;
        // A path decides where a file is written, and must not lead out of the folder that it seems to be in.
        let is_plain = |path: &PathBuf| !path.components().any(|part| part == Component::ParentDir);
        let folders = index.folders.iter().map(|folder| &folder.path);
        ensure!(index.files.iter().map(|file| &file.path).chain(folders).all(is_plain), unusable());
        let mut contents = BTreeMap::new();
        for file in &index.files {
            contents.insert(file.path.clone(), read(backup, &file.entry)?.with_context(unusable)?);
        }
        Ok(Some(Saved { index, contents }))
    }

    pub(super) fn content(&self, path: &Path) -> Option<&[u8]> {
        self.contents.get(path).map(Vec::as_slice)
    }

    /// Whether the main file lay outside, and could be read.
    pub(super) fn has_main(&self) -> bool {
        self.contents.contains_key(&self.index.config_file)
    }

    pub(super) fn folder(&self) -> &Path {
        self.index.config_file.parent().unwrap_or(&self.index.config_file)
    }

    /// The setting, the usual name and the original's path of each file that rules logins.
    pub(super) fn login_files(&self) -> [(&'static str, &'static str, &Path); 2] {
        [
            ("hba_file", "pg_hba.conf", &self.index.hba_file),
            ("ident_file", "pg_ident.conf", &self.index.ident_file),
        ]
    }

    /// The files that an include stands for, if the backup has what it names.
    fn included_by(&self, include: &Include) -> Option<Vec<&PathBuf>> {
        if !include.is_folder() {
            return self.contents.get_key_value(&include.target).map(|(path, _)| vec![path]);
        }
        let is_in_it =
            |path: &&PathBuf| path.parent() == Some(&include.target) && is_included_by_folder(path);
        let is_saved = self.index.folders.iter().any(|folder| folder.path == include.target);
        is_saved.then(|| self.contents.keys().filter(is_in_it).collect())
    }
}

impl Move<'_> {
    /// Where the copy has what the original had at this path, unless its lines must go into the file that includes it.
    pub(super) fn place(&self, path: &Path) -> Option<PathBuf> {
        let under = |old: &Path, new: &Path| Some(new.iter().chain(path.strip_prefix(old).ok()?).collect());
        under(&self.saved.index.data_directory, self.root)
            .or_else(|| under(self.saved.folder(), self.folder?))
            .or_else(|| (self.trusts_host && path.exists()).then(|| path.to_owned()))
    }

    /// The content for `to` of the file that was at `from`.
    pub(super) fn rewrite(&self, content: &[u8], syntax: Syntax, from: &Path, to: &Path) -> Vec<u8> {
        self.rewrite_at(0, content, syntax, from, to)
    }

    fn rewrite_at(&self, depth: usize, content: &[u8], syntax: Syntax, from: &Path, to: &Path) -> Vec<u8> {
        let rewrite_line = |line: &[u8]| match (Include::parse(line, syntax, from), syntax) {
            (Some(include), _) => self.rewrite_include(depth, line, &include, syntax, to),
            (None, Syntax::Settings) => self.rewrite_setting(line).unwrap_or_else(|| line.to_vec()),
            (None, Syntax::Logins) => self.rewrite_rule(depth, line, from, to),
            (None, Syntax::Plain) => line.to_vec(),
        };
        conf::lines(content).flat_map(rewrite_line).collect()
    }

    fn rewrite_include(
        &self,
        depth: usize,
        line: &[u8],
        include: &Include,
        syntax: Syntax,
        to: &Path,
    ) -> Vec<u8> {
        let place = self.place(&include.target);
        let files = self.saved.included_by(include).filter(|_| place.is_none() && depth < conf::MAX_DEPTH);
        if let Some(files) = files {
            let mut lines = [b"# Taken in below by pgreel restore: ", line.trim_ascii(), b"\n"].concat();
            for path in files {
                lines.extend(self.rewrite_at(depth + 1, &self.saved.contents[path], syntax, path, to));
                lines.push(b'\n');
            }
            return lines;
        }
        let place = place.unwrap_or_else(|| include.target.clone());
        match syntax {
            _ if Include::parse(line, syntax, to).is_some_and(|moved| moved.target == place) => line.to_vec(),
            Syntax::Settings => conf::line(include.directive, place.as_os_str().as_bytes()),
            _ => [include.directive.as_bytes(), b" ", &quoted(&place), b"\n"].concat(),
        }
    }

    /// `None` if the line stays as it is.
    fn rewrite_setting(&self, line: &[u8]) -> Option<Vec<u8>> {
        let (folder, (name, value)) = (self.folder?, conf::parse_line(line)?);
        let old = path_of(&value);
        let new = match name.as_str() {
            "data_directory" if crate::datadir::resolve(&old) != self.root => self.root.to_owned(),
            // Debian's names the cluster, and `pg_ctlcluster` gives one where there is none.
            "external_pid_file" if folder != self.saved.folder() => {
                return Some([conf::TURNED_OFF, line].concat());
            }
            _ if name.ends_with("_file") && old.is_absolute() => {
                self.place(&old).filter(|new| *new != old)?
            }
            _ => return None,
        };
        Some(conf::line(&name, new.as_os_str().as_bytes()))
    }

    fn rewrite_rule(&self, depth: usize, line: &[u8], from: &Path, to: &Path) -> Vec<u8> {
        let mut rewritten = line.to_vec();
        for word in words(line).into_iter().rev() {
            let Some(list) = name_list(&line[word.clone()], from) else { continue };
            let place = self.place(&list);
            if let Some(names) =
                self.saved.content(&list).filter(|_| place.is_none() && depth < conf::MAX_DEPTH)
            {
                let names = self.rewrite_at(depth + 1, names, Syntax::Logins, &list, to);
                let names =
                    conf::lines(&names).flat_map(|line| words(line).into_iter().map(|word| &line[word]));
                rewritten.splice(word, names.collect::<Vec<_>>().join(&b','));
                continue;
            }
            let place = place.unwrap_or(list);
            if name_list(&line[word.clone()], to).as_ref() != Some(&place) {
                rewritten.splice(word, [b"@", quoted(&place).as_slice()].concat());
            }
        }
        rewritten
    }
}

fn quoted(path: &Path) -> Vec<u8> {
    [b"\"", path.as_os_str().as_bytes(), b"\""].concat()
}

/// What a file says, without its comments and its layout.
pub(super) fn meaning(content: &[u8], syntax: Syntax) -> Vec<Vec<Vec<u8>>> {
    let of_line = |line: &[u8]| match syntax {
        Syntax::Settings => {
            conf::parse_line(line).map_or(Vec::new(), |(name, value)| vec![name.into(), value])
        }
        _ => words(line).into_iter().map(|word| line[word].to_vec()).collect(),
    };
    conf::lines(content).map(of_line).filter(|line| !line.is_empty()).collect()
}
