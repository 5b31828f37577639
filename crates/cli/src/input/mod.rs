//! Values as people type them.

mod backup;
mod duration;
mod time;

use std::path::PathBuf;

pub use backup::BackupName;
pub use duration::{Limit, duration, limit, retention};
pub use time::time;

/// A number of bytes. As in PostgreSQL, `kB`, `MB` and `GB` are powers of 1024.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim().to_lowercase();
    let power = ["", "k", "m", "g", "t"].iter().position(|prefix| {
        unit.strip_prefix(prefix)
            .is_some_and(|rest| matches!(rest, "" | "b") || (rest == "ib" && !prefix.is_empty()))
    });
    let bytes =
        number.parse::<f64>().ok().zip(power).map(|(number, power)| number * 1024f64.powi(power as i32));
    bytes
        .filter(|&bytes| bytes >= 1.0)
        .map(|bytes| bytes as u64)
        .ok_or_else(|| "expected a size, such as 512MB or 2 GiB".into())
}

/// A yes or a no, as TOML, PostgreSQL or a shell script would write it.
pub fn switch(text: &str) -> Result<bool, String> {
    match text.trim().to_lowercase().as_str() {
        "true" | "on" | "yes" | "1" => Ok(true),
        "false" | "off" | "no" | "0" => Ok(false),
        _ => Err("expected true or false".into()),
    }
}

/// `NAME=VALUE`, as for `postgres -c`. A value in single quotes is taken as in a settings file.
pub fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE, as in port=5433")?;
    let (name, value) = (name.trim().replace('-', "_").to_ascii_lowercase(), value.trim());
    let is_word = |word: &str| {
        word.starts_with(|first: char| !first.is_ascii_digit())
            && word.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
    };
    if !name.splitn(2, '.').all(is_word) {
        return Err("that is not the name of a setting");
    }
    if value.contains(['\n', '\r']) {
        return Err("a value cannot have a line break");
    }
    let quoted = value.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
    let quoted = quoted.filter(|inner| !inner.replace("''", "").contains('\''));
    Ok((name, quoted.map_or_else(|| value.into(), |inner| inner.replace("''", "'"))))
}

/// `OLD=NEW`, where `\=` stands for an `=` in a path, as for `pg_basebackup`.
pub fn path_mapping(text: &str) -> Result<(PathBuf, PathBuf), String> {
    let parts: Vec<PathBuf> =
        text.replace("\\=", "\0").split('=').map(|part| part.replace('\0', "=").into()).collect();
    match <[PathBuf; 2]>::try_from(parts) {
        Ok([old, new]) if old.is_absolute() && !new.as_os_str().is_empty() => Ok((old, new)),
        _ => Err("expected OLD=NEW, where OLD is the tablespace's absolute path on the server".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_however_they_are_spelled() {
        for text in ["1GB", "1 GiB", "1g", "1024 mb", "0.0009765625TB", "1073741824"] {
            assert_eq!(size(text), Ok(1 << 30), "{text}");
        }
        for text in ["", "GB", "0", "-1GB", "1,5GB", "1 parsec", "1ib"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
