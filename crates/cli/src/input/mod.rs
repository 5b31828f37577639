//! Values as people type them.

mod backup;
mod duration;
mod time;

use std::path::PathBuf;

pub use backup::BackupName;
pub use duration::{duration, retention};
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
