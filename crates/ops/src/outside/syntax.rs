//! How one settings file refers to another.

use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::conf;
use crate::datadir::path_of;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Syntax {
    /// That of `postgresql.conf`.
    Settings,
    /// That of `pg_hba.conf`, `pg_ident.conf` and the lists of names that they refer to.
    Logins,
    /// The file refers to no other.
    Plain,
}

/// A line that stands for the lines of other files.
#[derive(Debug, PartialEq)]
pub(crate) struct Include {
    pub directive: &'static str,
    pub target: PathBuf,
}

impl Include {
    /// `file` holds the line.
    pub fn parse(line: &[u8], syntax: Syntax, file: &Path) -> Option<Include> {
        let (name, target) = match (syntax, words(line).as_slice()) {
            (Syntax::Settings, _) => conf::parse_line(line)?,
            (Syntax::Logins, [name, target]) => {
                (String::from_utf8_lossy(&line[name.clone()]).into_owned(), unquoted(&line[target.clone()]))
            }
            _ => return None,
        };
        let directive = conf::INCLUDES.into_iter().find(|directive| *directive == name)?;
        Some(Include { directive, target: beside(file, &target) })
    }

    pub fn is_folder(&self) -> bool {
        self.directive == "include_dir"
    }

    pub fn is_optional(&self) -> bool {
        self.directive == "include_if_exists"
    }
}

/// Whether `include_dir` reads a file of this name.
pub(crate) fn is_included_by_folder(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.ends_with(b".conf") && !name.starts_with(b".")
}

/// Where the words are in a line of [`Syntax::Logins`], each with its quotes.
pub(crate) fn words(line: &[u8]) -> Vec<Range<usize>> {
    let (mut words, mut start, mut is_quoted) = (Vec::new(), None, false);
    for (index, &byte) in line.iter().enumerate() {
        is_quoted ^= byte == b'"';
        let is_between = !is_quoted && (byte.is_ascii_whitespace() || byte == b',' || byte == b'#');
        if !is_between {
            start.get_or_insert(index);
            continue;
        }
        words.extend(start.take().map(|start| start..index));
        if byte == b'#' {
            break;
        }
    }
    words.extend(start.map(|start| start..line.len()));
    words
}

/// The list of names that a word such as `@admins` stands for.
pub(crate) fn name_list(word: &[u8], file: &Path) -> Option<PathBuf> {
    word.strip_prefix(b"@").filter(|name| !name.is_empty()).map(|name| beside(file, &unquoted(name)))
}

fn unquoted(word: &[u8]) -> Vec<u8> {
    word.iter().copied().filter(|&byte| byte != b'"').collect()
}

fn beside(file: &Path, name: &[u8]) -> PathBuf {
    without_dots(&file.parent().unwrap_or(file).join(path_of(name)))
}

/// As in PostgreSQL, `..` takes a name away whether or not that is a link.
pub(crate) fn without_dots(dotted: &Path) -> PathBuf {
    let mut path = PathBuf::new();
    for part in dotted.components() {
        match part {
            Component::ParentDir => _ = path.pop(),
            other => path.push(other),
        }
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_found_as_postgres_finds_them() {
        let file = Path::new("/etc/pg/main/pg_hba.conf");
        let target = |line: &str, syntax| Include::parse(line.as_bytes(), syntax, file).map(|it| it.target);
        assert_eq!(target("INCLUDE_DIR = '../all.d' # x\n", Syntax::Settings), Some("/etc/pg/all.d".into()));
        assert_eq!(target("include \"/a b#c\"\r\n", Syntax::Logins), Some("/a b#c".into()));
        assert_eq!(target("include root postgres", Syntax::Logins), None);
        assert_eq!(target("# include x", Syntax::Logins), None);

        let line = br#"host "@a",@b  @"c d" ::1/128 md5# @e"#;
        let lists: Vec<_> = words(line).into_iter().filter_map(|word| name_list(&line[word], file)).collect();
        assert_eq!(lists, ["/etc/pg/main/b", "/etc/pg/main/c d"].map(PathBuf::from));
    }
}
