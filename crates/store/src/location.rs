//! A repository's address.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use pgreel_base::{Error, Result, refused};

use crate::sftp;

const SCHEMES: [&str; 3] = ["s3", "gs", "az"];
const CLOUD_DOMAINS: [&str; 3] = [".amazonaws.com", ".googleapis.com", ".windows.net"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// An absolute path.
    Directory(PathBuf),
    /// `s3://`, `gs://` or `az://`, a bucket and a prefix that may be empty.
    Bucket { scheme: String, bucket: String, prefix: String },
    /// A directory on another host.
    Sftp(sftp::Address),
    /// A [`Memory`](crate::Memory), which has no address.
    Memory,
}

impl Location {
    /// Reads an address in which a relative path begins at `folder`. No error repeats it, since it may hold a secret.
    pub fn relative_to(text: &str, folder: &Path) -> Result<Location> {
        if text.trim() != text || text.contains(['\r', '\n']) {
            return Err(refuse(
                "the repository's address begins or ends with white space, or has a line break",
            ));
        }
        let Some((scheme, rest)) = text.split_once("://") else { return directory(text, folder) };
        match scheme.to_lowercase() {
            scheme if SCHEMES.contains(&scheme.as_str()) => bucket(scheme, rest),
            scheme if scheme == "sftp" => sftp::Address::parse(rest).map(Location::Sftp),
            scheme if scheme == "file" && rest.starts_with('/') => directory(rest, folder),
            _ => Err(refuse(&format!("a repository cannot be at {scheme}://"))),
        }
    }
}

fn bucket(scheme: String, rest: &str) -> Result<Location> {
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    if bucket.is_empty() || rest.contains(['@', '?']) {
        return Err(refuse(
            "the repository's address must name a bucket, and hold no credentials or options",
        ));
    }
    if bucket.contains(':') {
        return Err(refused!("the repository's address names a host and a port in place of a bucket")
            .with_hint("put those into endpoint, under [storage] in the settings file."));
    }
    Ok(Location::Bucket { scheme, bucket: bucket.to_owned(), prefix: prefix.trim_matches('/').to_owned() })
}

fn directory(text: &str, folder: &Path) -> Result<Location> {
    if text.is_empty() {
        return Err(refuse("the repository's path is empty"));
    }
    if let Some(why) = slip_in(text) {
        return Err(refuse(why).with_detail("If it is a directory on this host, begin it with ./ or /."));
    }
    let absolute = std::path::absolute(folder.join(text))
        .map_err(|error| refused!("cannot tell where the repository's path leads: {error}"))?;
    Ok(Location::Directory(absolute.components().collect()))
}

/// Why a relative path was most likely meant as something else. Backups that were meant to leave this host would
/// otherwise stay on it.
fn slip_in(path: &str) -> Option<&'static str> {
    let (first, rest) = path.split_once('/').unwrap_or((path, ""));
    let first = first.to_lowercase();
    let word = first.split([':', ';']).next().unwrap_or_default();
    if matches!(first.as_str(), "" | "." | "..") {
        None
    } else if first.starts_with('~') {
        Some("only a shell knows what ~ in the repository's path means")
    } else if first.starts_with(['$', '"', '\'', '“', '‘']) {
        Some("the repository's path begins with a $ or a quotation mark, which only a shell would remove")
    } else if (SCHEMES.contains(&word) && word != first)
        || rest.starts_with('/')
        || CLOUD_DOMAINS.iter().any(|domain| first.ends_with(domain))
    {
        Some("the repository's address looks like that of a bucket, but lacks a scheme with ://")
    } else if first.contains([':', '@', '\\']) {
        Some("the repository's address looks like a path on another host, but lacks sftp://")
    } else {
        None
    }
}

fn refuse(why: &str) -> Error {
    refused!("{why}")
        .with_hint("give a directory, or s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or sftp://USER@HOST/PATH.")
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Location> {
        Location::relative_to(text, Path::new(""))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Location::Memory => f.write_str("memory"),
            Location::Directory(path) => path.display().fmt(f),
            Location::Sftp(address) => address.fmt(f),
            Location::Bucket { scheme, bucket, prefix } if prefix.is_empty() => {
                write!(f, "{scheme}://{bucket}")
            }
            Location::Bucket { scheme, bucket, prefix } => write!(f, "{scheme}://{bucket}/{prefix}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<String> {
        Location::relative_to(text, "/etc".as_ref()).map(|location| location.to_string())
    }

    #[test]
    fn a_mistyped_address_is_no_directory() {
        for text in [
            "host:/srv",
            "host:srv",
            "me@host:",
            "me@host/srv",
            "[::1]:/srv",
            "s3:/b/x",
            "s3:b",
            "s3//b",
            "S3:/b",
            "s3;//b",
            "gs:\\\\b",
            "https//b",
            "file:/srv",
            "b.s3.amazonaws.com/x",
            "\\\\host\\share",
            "$HOME/x",
            "\"/srv\"",
            "~/x",
            " /srv",
            "/srv\r",
            "s3://b/x ",
            "s3://host:9000/b",
            "s3:///b",
            "ssh://host/srv",
            "sftp:/host/srv",
            "sftp://host:/srv",
            "",
        ] {
            assert!(read(text).is_err(), "{text}: {:?}", read(text));
        }
    }

    #[test]
    fn what_has_one_meaning_is_taken() {
        for (text, meant) in [
            ("S3://b/X/", "s3://b/X"),
            ("./host:srv", "/etc/host:srv"),
            ("/srv/a:b//c@d", "/srv/a:b/c@d"),
            ("s3/b", "/etc/s3/b"),
            ("backups/12:00", "/etc/backups/12:00"),
            ("file:///srv", "/srv"),
            ("SFTP://me@host:22/srv/", "sftp://me@host:22/srv"),
        ] {
            assert_eq!(read(text).unwrap(), meant);
        }
    }
}
