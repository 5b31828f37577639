//! A versioned bucket as it was at some moment. It can only be read.

use std::collections::{BTreeSet, HashMap};
use std::ops::{ControlFlow, Range};
use std::sync::Mutex;

use bytes::Bytes;
use jiff::Timestamp;
use pgreel_base::{Error, Result, lock, parallel, refused};

use super::aws::{Position, Version, Versions};
use super::failure::Failure;
use super::{Client, Cloud};
use crate::{Listed, Listing, Store};

const REMEMBERED_VERSIONS: usize = 100_000;
const THREADS: usize = 8;

pub(super) struct AsOf {
    cloud: Cloud,
    moment: Timestamp,
    /// The ids of versions by key. The past does not change, so each saves a request for every later read.
    known: Mutex<HashMap<String, String>>,
}

/// What a folder held at the moment, or a folder in it that held something at any time.
enum Entry {
    Object(Version),
    Folder(String),
}

impl AsOf {
    pub(super) fn new(cloud: Cloud, moment: Timestamp) -> Result<AsOf> {
        let url = &cloud.url;
        match cloud.run(async |client| versions(client).are_kept().await) {
            Ok(false) => {
                return Err(refused!("{url} cannot be read as of {moment}: the bucket keeps no versions")
                    .with_hint("remove as_of under [storage]."));
            }
            // Reading versions does not take the right to read the bucket's settings.
            Err(failure) if !failure.is_forbidden() => return Err(cloud.failed("list", "", &failure)),
            _ => {}
        }
        Ok(AsOf { cloud, moment, known: Mutex::default() })
    }

    /// Shows `visit` the entries that begin with `prefix`, objects in the order of their keys.
    fn scan(
        &self,
        prefix: &str,
        deep: bool,
        mut visit: impl FnMut(Entry) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        let (mut position, mut decided) = (Some(Position::default()), String::new());
        while let Some(from) = position {
            let page = self.cloud.run(async |client| versions(client).page(prefix, deep, &from).await)?;
            let mut entries: Vec<Entry> = page.folders.into_iter().map(Entry::Folder).collect();
            for version in page.versions {
                if version.last_modified <= self.moment && version.key != decided {
                    decided.clone_from(&version.key);
                    if !version.is_deletion {
                        entries.push(Entry::Object(version));
                    }
                }
            }
            if entries.into_iter().try_for_each(&mut visit).is_break() {
                break;
            }
            position = page.next;
        }
        Ok(())
    }

    /// The first object with this prefix.
    fn first(&self, prefix: &str, deep: bool) -> Result<Option<Version>, Failure> {
        let mut found = None;
        self.scan(prefix, deep, |entry| match entry {
            Entry::Folder(_) => ControlFlow::Continue(()),
            Entry::Object(version) => {
                found = Some(version);
                ControlFlow::Break(())
            }
        })?;
        Ok(found)
    }

    fn remember(&self, version: &Version) {
        let mut known = lock(&self.known);
        if known.len() >= REMEMBERED_VERSIONS {
            known.clear();
        }
        known.insert(version.key.clone(), version.version_id.clone());
    }

    fn version_of(&self, key: &str) -> Result<Option<String>, Failure> {
        let path = self.cloud.path(key).to_string();
        if let Some(id) = lock(&self.known).get(&path) {
            return Ok(Some(id.clone()));
        }
        let found = self.first(&path, false)?.filter(|version| version.key == path);
        Ok(found.inspect(|version| self.remember(version)).map(|version| version.version_id))
    }

    fn read_folder(&self, prefix: &str) -> Result<Listing, Failure> {
        let (mut listing, mut folders) = (Listing::default(), BTreeSet::new());
        let name = |key: &str| key.strip_prefix(prefix).unwrap_or(key).trim_end_matches('/').to_owned();
        self.scan(prefix, false, |entry| {
            match entry {
                Entry::Folder(folder) => drop(folders.insert(folder)),
                // A web console makes a folder as an empty object with the folder's own name.
                Entry::Object(version) if version.key == prefix => {}
                Entry::Object(version) => {
                    self.remember(&version);
                    let (size, modified) = (version.size, version.last_modified);
                    listing.objects.push(Listed { name: name(&version.key), size, modified });
                }
            }
            ControlFlow::Continue(())
        })?;
        let if_in_use = |folder: &String| Ok(self.first(folder, true)?.map(|_| name(folder)));
        listing.folders = parallel::map(&folders, THREADS, if_in_use)?.into_iter().flatten().collect();
        Ok(listing.sorted())
    }

    fn read_only(&self) -> Error {
        refused!("{} is opened as of {}, so nothing can be changed", self.cloud.url, self.moment)
            .with_hint("to write, use a settings file without as_of under [storage].")
    }
}

fn versions(client: &Client) -> &Versions {
    client.versions.as_ref().expect("as_of is refused for other stores than S3")
}

impl Store for AsOf {
    fn prepare(&self) -> Result<()> {
        Err(self.read_only())
    }

    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        let read = || self.version_of(key)?.map(|id| self.cloud.read(key, Some(&id), range)).transpose();
        read().map_err(|failure| self.cloud.failed("read", key, &failure))
    }

    fn list(&self, folder: &str) -> Result<Listing> {
        let path = self.cloud.path(folder).to_string();
        let prefix = if path.is_empty() { path } else { path + "/" };
        self.read_folder(&prefix).map_err(|failure| self.cloud.failed("list", folder, &failure))
    }

    fn create(&self, _: &str, _: Bytes) -> Result<bool> {
        Err(self.read_only())
    }

    fn replace(&self, _: &str, _: Bytes) -> Result<()> {
        Err(self.read_only())
    }

    fn delete(&self, _: &str) -> Result<()> {
        Err(self.read_only())
    }

    fn sweep(&self, _: Timestamp) -> Result<()> {
        Err(self.read_only())
    }
}
