//! Addresses of stores.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use pgreel_base::{Error, Result, refused};

/// A repository's address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// An absolute path.
    Directory(PathBuf),
    /// `s3://`, `gs://` or `az://`, a bucket and a prefix that may be empty.
    Bucket { scheme: String, bucket: String, prefix: String },
    /// A [`Memory`](crate::Memory), which has no address.
    Memory,
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Location> {
        let refuse = |why: &str| {
            refused!("{why}")
                .with_hint("give a directory, or s3://BUCKET/PATH, gs://BUCKET/PATH or az://CONTAINER/PATH.")
        };
        let directory = |path| {
            let absolute = std::path::absolute(path).map_err(|_| refuse("the repository's path is empty"))?;
            Ok(Location::Directory(absolute.components().collect()))
        };
        match text.split_once("://") {
            None if text.starts_with('~') => {
                Err(refuse("only a shell knows what ~ in the repository's path means"))
            }
            None => directory(text),
            Some(("file", path)) if path.starts_with('/') => directory(path),
            Some((scheme @ ("s3" | "gs" | "az"), rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                // The text is not repeated here, since it may hold a secret.
                if bucket.is_empty() || rest.contains(['@', '?']) {
                    return Err(refuse(
                        "the repository's address must name a bucket, and hold no credentials or options",
                    ));
                }
                let prefix = prefix.trim_matches('/').to_owned();
                Ok(Location::Bucket { scheme: scheme.to_owned(), bucket: bucket.to_owned(), prefix })
            }
            Some((scheme, _)) => Err(refuse(&format!("a repository cannot be at {scheme}://"))),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Location::Memory => f.write_str("memory"),
            Location::Directory(path) => path.display().fmt(f),
            Location::Bucket { scheme, bucket, prefix } if prefix.is_empty() => {
                write!(f, "{scheme}://{bucket}")
            }
            Location::Bucket { scheme, bucket, prefix } => write!(f, "{scheme}://{bucket}/{prefix}"),
        }
    }
}
