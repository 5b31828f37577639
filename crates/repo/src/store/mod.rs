//! Where objects live: named bytes, with atomic and durable creation.

mod append;
mod cloud;
mod directory;

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::str::FromStr;

use bytes::Bytes;
use jiff::Timestamp;

pub use cloud::StoreOptions;

use crate::{Error, Result};

/// A repository's address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// An absolute path.
    Directory(PathBuf),
    /// `s3://`, `gs://` or `az://`, a bucket and a prefix that may be empty.
    Bucket { scheme: String, bucket: String, prefix: String },
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Location> {
        let refuse = |why: &str| {
            Error::Refused(format!(
                "{why}\n  hint: give a directory, or s3://BUCKET/PATH, gs://BUCKET/PATH or az://CONTAINER/PATH."
            ))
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
            Location::Directory(path) => path.display().fmt(f),
            Location::Bucket { scheme, bucket, prefix } if prefix.is_empty() => {
                write!(f, "{scheme}://{bucket}")
            }
            Location::Bucket { scheme, bucket, prefix } => write!(f, "{scheme}://{bucket}/{prefix}"),
        }
    }
}

/// An object in a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    /// The last part of its key.
    pub name: String,
    pub size: u64,
    /// By the store's clock.
    pub modified: Timestamp,
}

/// What lies directly in one folder, sorted by name.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    pub folders: Vec<String>,
    pub objects: Vec<Listed>,
}

/// Keys are paths with `/` between their parts. `None` always means that the store says there is no such object.
pub(crate) trait Store: Send + Sync {
    /// Makes the place itself, for a new repository.
    fn prepare(&self) -> Result<()>;

    /// The object, or as much of `range` as it has.
    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>>;

    /// Stores an object unless the key is taken, and says whether it did. Either way, the object under that key
    /// is whole and durable afterwards.
    fn create(&self, key: &str, content: Bytes) -> Result<bool>;

    /// Stores an object atomically and durably, over whatever is there.
    fn replace(&self, key: &str, content: Bytes) -> Result<()>;

    /// Removes an object durably, if it is there.
    fn delete(&self, key: &str) -> Result<()>;

    /// Like [`delete`](Self::delete), for an object that would do no harm if a power cut brought it back.
    fn discard(&self, key: &str) -> Result<()> {
        self.delete(key)
    }

    /// Everything in a folder or an error, never a part. A folder that is not there is empty.
    fn list(&self, folder: &str) -> Result<Listing>;

    /// Removes what writers that died before `before` left behind.
    fn sweep(&self, before: Timestamp) -> Result<()>;

    /// Makes an object durable that another process may still be writing, and says whether it is there.
    fn secure(&self, key: &str) -> Result<bool> {
        Ok(self.get(key, Some(0..1))?.is_some())
    }

    /// A writer of objects in `folder` that grow to `capacity` bytes, if objects can grow here.
    fn appender(&self, _folder: &str, _capacity: u64) -> Option<Box<dyn Appender>> {
        None
    }
}

/// Writes one growing object at a time. Readers see zeros after its content.
pub(crate) trait Appender: Send {
    /// Creates the next object, atomically and durably.
    fn begin(&mut self, name: &str, content: &[u8]) -> Result<()>;

    /// Adds to the object durably, unless it has no room. After that, or after an error, it takes no more.
    fn append(&mut self, content: &[u8]) -> Result<bool>;
}

pub(crate) fn connect(location: &Location, options: &StoreOptions) -> Result<Box<dyn Store>> {
    Ok(match location {
        Location::Directory(root) => Box::new(directory::Directory::new(root.clone())),
        Location::Bucket { scheme, bucket, prefix } => {
            Box::new(cloud::Cloud::connect(scheme, bucket, prefix, options)?)
        }
    })
}
