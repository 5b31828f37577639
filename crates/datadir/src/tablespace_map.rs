//! `tablespace_map`: where the links in a backup's `pg_tblspc` pointed.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

/// The file's path in a data directory.
pub const PATH: &str = "tablespace_map";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tablespace {
    pub oid: u32,
    pub location: PathBuf,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("entry {entry} of tablespace_map is not an OID, a space, a path and a line end")]
pub struct MapError {
    pub entry: usize,
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Tablespace>, MapError> {
    let mut tablespaces = Vec::new();
    let mut line = Vec::new();
    let mut escaped = false;
    for &byte in bytes {
        match byte {
            b'\\' if !escaped => escaped = true,
            b'\n' | b'\r' if !escaped => {
                if !line.is_empty() {
                    tablespaces.push(parse_line(&line).ok_or(MapError { entry: tablespaces.len() + 1 })?);
                    line.clear();
                }
            }
            _ => {
                line.push(byte);
                escaped = false;
            }
        }
    }
    if escaped || !line.is_empty() {
        return Err(MapError { entry: tablespaces.len() + 1 });
    }
    Ok(tablespaces)
}

fn parse_line(line: &[u8]) -> Option<Tablespace> {
    let space = line.iter().position(|&byte| byte == b' ')?;
    let oid = str::from_utf8(&line[..space]).ok()?.parse().ok()?;
    let location = &line[space + 1..];
    (!location.is_empty()).then(|| Tablespace { oid, location: OsString::from_vec(location.to_vec()).into() })
}

pub fn format(tablespaces: &[Tablespace]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for Tablespace { oid, location } in tablespaces {
        bytes.extend_from_slice(format!("{oid} ").as_bytes());
        for &byte in location.as_os_str().as_bytes() {
            if matches!(byte, b'\n' | b'\r' | b'\\') {
                bytes.push(b'\\');
            }
            bytes.push(byte);
        }
        bytes.push(b'\n');
    }
    bytes
}
