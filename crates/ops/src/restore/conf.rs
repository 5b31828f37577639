//! Reading and editing PostgreSQL's configuration files, as bytes, since they need not be UTF-8.

use std::collections::HashMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};

use pgreel_base::if_there;

pub(super) const MAIN: &str = "postgresql.conf";
pub(super) const AUTO: &str = "postgresql.auto.conf";
/// As deep as PostgreSQL lets includes go.
const MAX_DEPTH: usize = 10;

/// The configuration of a data directory, after some of its lines were turned into comments.
#[derive(Default)]
pub(super) struct Configuration {
    /// What each remaining setting ends up as.
    pub values: HashMap<String, String>,
    /// The names of the settings and includes that were turned off.
    pub disabled: Vec<String>,
}

impl Configuration {
    /// Comments out each setting that `unwanted` picks, and each include of something that is not in the directory.
    pub(super) fn prune(
        root: &Path,
        files: &[&str],
        unwanted: &dyn Fn(&str, &str) -> bool,
    ) -> Result<Configuration> {
        let mut configuration = Configuration::default();
        for file in files {
            configuration.prune_file(root, Path::new(file), unwanted, 0)?;
        }
        configuration.disabled.sort_unstable();
        configuration.disabled.dedup();
        Ok(configuration)
    }

    fn prune_file(
        &mut self,
        root: &Path,
        file: &Path,
        unwanted: &dyn Fn(&str, &str) -> bool,
        depth: usize,
    ) -> Result<()> {
        let path = root.join(file);
        let Some(content) =
            if_there(fs::read(&path)).with_context(|| format!("cannot read {}", path.display()))?
        else {
            return Ok(());
        };
        let mut edited = Vec::with_capacity(content.len());
        for line in content.split_inclusive(|&byte| byte == b'\n') {
            if let Some((name, value)) = parse_line(&String::from_utf8_lossy(line)) {
                let is_include = matches!(name.as_str(), "include" | "include_if_exists" | "include_dir");
                let included =
                    if is_include && depth < MAX_DEPTH { included_files(root, file, &value)? } else { None };
                match included {
                    Some(files) => {
                        files.iter().try_for_each(|file| self.prune_file(root, file, unwanted, depth + 1))?
                    }
                    None if !is_include && !unwanted(&name, &value) => _ = self.values.insert(name, value),
                    None => {
                        edited.extend(b"# Turned off by pgreel restore: ");
                        if !value.is_empty() {
                            self.disabled.push(if is_include { format!("{name} {value:?}") } else { name });
                        }
                    }
                }
            }
            edited.extend(line);
        }
        if edited != content {
            super::destination::write_durably(&path, &edited)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

/// The files that an include in `from` brings in, unless it leads out of the directory or to nothing.
fn included_files(root: &Path, from: &Path, value: &str) -> Result<Option<Vec<PathBuf>>> {
    let mut target = from.parent().unwrap_or(from).to_owned();
    for component in Path::new(value).components() {
        match component {
            Component::Normal(name) => target.push(name),
            Component::CurDir => {}
            Component::ParentDir if target.pop() => {}
            _ => return Ok(None),
        }
    }
    if !root.join(&target).is_dir() {
        return Ok(root.join(&target).is_file().then(|| vec![target]));
    }
    let mut names =
        fs::read_dir(root.join(&target))?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    names.retain(|name| name.to_str().is_some_and(|name| name.ends_with(".conf") && !name.starts_with('.')));
    names.sort_unstable();
    Ok(Some(names.iter().map(|name| target.join(name)).collect()))
}

/// The name, in lower case, and the value that a line sets.
fn parse_line(line: &str) -> Option<(String, String)> {
    let line = line.trim_start();
    let (name, rest) = line
        .split_at(line.find(|c: char| !(c.is_alphanumeric() || "_.$".contains(c))).filter(|&len| len > 0)?);
    let rest = rest.trim_start();
    let rest = rest.strip_prefix('=').unwrap_or(rest).trim_start();
    let Some(quoted) = rest.strip_prefix('\'') else {
        return Some((
            name.to_lowercase(),
            rest.split(|c: char| c.is_whitespace() || c == '#').next()?.to_owned(),
        ));
    };
    let (mut value, mut chars) = (String::new(), quoted.chars().peekable());
    loop {
        match chars.next()? {
            '\\' => value.push(chars.next()?),
            '\'' if chars.next_if_eq(&'\'').is_none() => return Some((name.to_lowercase(), value)),
            other => value.push(other),
        }
    }
}

/// A line that gives a setting exactly this value.
pub(super) fn line(name: &str, value: &[u8]) -> Vec<u8> {
    let mut line = format!("{name} = '").into_bytes();
    for &byte in value {
        match byte {
            b'\'' | b'\\' => line.extend([byte, byte]),
            0..0x20 => line.extend(format!("\\{byte:03o}").bytes()),
            _ => line.push(byte),
        }
    }
    line.extend(b"'\n");
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_read_as_postgres_reads_them() {
        let parsed = |line| parse_line(line).map(|(name, value)| format!("{name}={value}"));
        assert_eq!(parsed("  Port 5433# note\r\n").unwrap(), "port=5433");
        assert_eq!(parsed(r"pgreel.repo='it''s \\ #1' # note").unwrap(), r"pgreel.repo=it's \ #1");
        assert_eq!(parsed("#port = 1"), None);
    }

    #[test]
    fn a_value_cannot_end_its_line() {
        assert_eq!(line("a", b"x'\nb = '\\"), b"a = 'x''\\012b = ''\\\\'\n");
    }
}
