//! Reading the settings files with their includes, and turning off what the copy must not inherit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use pgreel_base::refused;

use super::inherited::Inheritance;
use super::marked;
use super::view::View;
use crate::conf::{self, INCLUDES, MAX_DEPTH};
use crate::restore::{Purpose, path_of};

#[derive(Clone, Default)]
pub(super) struct Configuration {
    /// What each remaining setting ends up as.
    pub values: BTreeMap<String, Vec<u8>>,
    /// The new content of each file in which a line became a comment, and always of `postgresql.auto.conf`.
    pub edited: BTreeMap<PathBuf, Vec<u8>>,
    /// The names of the settings and includes that were turned off.
    pub turned_off: BTreeSet<String>,
    /// Values that must outrank a line in a file which is not ours to edit.
    pub overrides: BTreeMap<String, Vec<u8>>,
}

/// Whether the server may read a file.
#[derive(PartialEq)]
enum Verdict {
    Usable,
    /// It is not ours to edit, and it does what no later line can undo.
    Unusable,
}

struct Reader<'a> {
    view: &'a View<'a>,
    inheritance: Inheritance<'a>,
    found: Configuration,
}

impl Configuration {
    pub(super) fn read(view: &View, purpose: Purpose) -> Result<Configuration> {
        let inheritance = Inheritance { view, purpose, is_own: view.has_live_settings() };
        let mut reader = Reader { view, inheritance, found: Configuration::default() };
        let main = view.main_file();
        if reader.read_file(&main, 0)? == Verdict::Unusable {
            bail!(
                refused!("{} names another data directory or an include that is absent, and is not this directory's to edit", main.display())
                    .with_hint("give the directory a postgresql.conf of its own, or mend that file.")
            );
        }
        reader.inheritance.is_own = view.destination.has_own_settings();
        // What an earlier restore added for its own purpose goes first. As ALTER SYSTEM does, this replaces a link.
        let auto = view.destination.root.join(conf::AUTO);
        let content = marked::without_any_group(&view.read(&auto)?.unwrap_or_default());
        let (_, edited) = reader.read_lines(&auto, &content, true, 0)?;
        reader.found.edited.insert(auto, edited);
        Ok(reader.found)
    }
}

impl Reader<'_> {
    fn read_file(&mut self, path: &Path, depth: usize) -> Result<Verdict> {
        let Some(content) = self.view.read(path)? else { return Ok(Verdict::Usable) };
        let (verdict, edited) = self.read_lines(path, &content, self.view.may_edit(path), depth)?;
        if verdict == Verdict::Usable && edited != content {
            self.found.edited.insert(crate::datadir::resolve(path), edited);
        }
        Ok(verdict)
    }

    /// Also gives the file's new content.
    fn read_lines(
        &mut self,
        path: &Path,
        content: &[u8],
        may_edit: bool,
        depth: usize,
    ) -> Result<(Verdict, Vec<u8>)> {
        let mut edited = Vec::with_capacity(content.len());
        for line in conf::lines(content) {
            let Some((name, value)) = conf::parse_line(line) else {
                edited.extend(line);
                continue;
            };
            let is_include = INCLUDES.contains(&name.as_str());
            let is_wanted = if is_include {
                let target = path.parent().unwrap_or(path).join(path_of(&value));
                self.include(&name, &target, depth + 1)? == Verdict::Usable
            } else {
                self.inheritance.keeps(&name, &value)
            };

            if !is_wanted && may_edit {
                edited.extend(conf::TURNED_OFF);
            } else if !is_wanted && (is_include || name == "data_directory") {
                return Ok((Verdict::Unusable, edited));
            } else if !is_wanted {
                self.found.overrides.insert(name.clone(), self.inheritance.neutral_value(&name));
            }
            edited.extend(line);
            match (is_wanted, is_include) {
                (true, true) => {}
                (true, false) => _ = self.found.values.insert(name, value),
                (false, true) => _ = self.found.turned_off.insert(format!("{name} {:?}", path_of(&value))),
                (false, false) => self.found.turned_off.extend((!value.is_empty()).then_some(name)),
            }
        }
        Ok((Verdict::Usable, edited))
    }

    fn include(&mut self, directive: &str, target: &Path, depth: usize) -> Result<Verdict> {
        if depth > MAX_DEPTH || !self.inheritance.may_read(target) {
            return Ok(Verdict::Unusable);
        }
        if !self.view.has(target) {
            return Ok(if directive == "include_if_exists" { Verdict::Usable } else { Verdict::Unusable });
        }
        let files = if directive == "include_dir" {
            self.view.settings_files_in(target)?
        } else {
            vec![target.into()]
        };
        let before = self.found.clone();
        for file in files {
            if self.read_file(&file, depth)? == Verdict::Unusable {
                self.found = before;
                return Ok(Verdict::Unusable);
            }
        }
        Ok(Verdict::Usable)
    }
}
