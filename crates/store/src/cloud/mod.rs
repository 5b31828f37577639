//! A store in a bucket.
//!
//! `object_store` finds credentials, signs requests and parses replies. Sending, retrying and judging a reply are done
//! in [`transport`], because it takes any 404 for an absent object and nearly any XML for an empty listing.

mod aws;
mod azure;
mod failure;
mod google;
mod options;
mod profile;
mod transport;

use std::ops::Range;

use bytes::Bytes;
use jiff::Timestamp;
use object_store::path::Path;
use object_store::{Attribute, Attributes, GetOptions, ObjectStore, ObjectStoreExt, PutMode, PutOptions};
use pgreel_base::{Error, ErrorKind, Result, refused};
use tokio::runtime::Runtime;

pub use options::StoreOptions;

use super::{Listed, Listing, Store};
use failure::Failure;
use transport::Transport;

/// How often to ask when replies arrive, but make no sense to `object_store` or contradict each other.
const ROUNDS: u32 = 3;

pub(super) struct Cloud {
    store: Box<dyn ObjectStore>,
    transport: Transport,
    runtime: Runtime,
    url: String,
    root: Path,
    attributes: Attributes,
}

/// What each cloud's module makes of the variables and the settings. An error is text for the operator.
type Connected = Result<(Box<dyn ObjectStore>, Transport), String>;

impl Cloud {
    pub(super) fn connect(scheme: &str, bucket: &str, prefix: &str, options: &StoreOptions) -> Result<Cloud> {
        let url = format!("{scheme}://{bucket}");
        let refuse = |cause: String| refused!("cannot use {url}: {cause}");
        if !options::is_plain_name(bucket) {
            return Err(refuse("that is not the name of a bucket".into()));
        }
        // `Path::from` would escape some characters, and other tools would show the repository under another name.
        let root = Path::parse(prefix)
            .map_err(|_| refuse(format!("the path {prefix:?} has a part that is empty, `.` or `..`")))?;
        options.check_for(scheme).map_err(refuse)?;
        let connected = match scheme {
            "s3" => aws::connect(bucket, options),
            "az" => azure::connect(bucket, options),
            _ => google::connect(bucket, options),
        };
        let (store, transport) = connected.map_err(refuse)?;
        // These threads only move bytes through TLS, and every process pays for starting them.
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(4);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
        let runtime = runtime.map_err(|error| refuse(error.to_string()))?;
        let class = options.storage_class.iter().map(|class| (Attribute::StorageClass, class.clone()));
        Ok(Cloud { store, transport, runtime, url, root, attributes: class.collect() })
    }

    fn path(&self, key: &str) -> Path {
        self.root.parts().chain(Path::from(key).parts()).collect()
    }

    fn run<T>(&self, request: impl AsyncFn() -> object_store::Result<T>) -> Result<T, Failure> {
        self.runtime.block_on(async {
            let mut round = 0;
            loop {
                round += 1;
                let error = match request().await {
                    Ok(value) => return Ok(value),
                    Err(error) => error,
                };
                match Failure::within(&error) {
                    Some(failure) => {
                        return Err(Failure { repeated: failure.repeated || round > 1, ..failure });
                    }
                    None if round == ROUNDS => return Err(Failure::garbled(&error)),
                    None => self.transport.pause(round).await,
                }
            }
        })
    }

    fn read(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes, Failure> {
        let (path, options) = (self.path(key), GetOptions::new().with_range(range));
        self.run(async || self.store.get_opts(&path, options.clone()).await?.bytes().await)
    }

    fn read_range(&self, key: &str, range: Range<u64>) -> Result<Bytes, Failure> {
        // HTTP cannot ask for no bytes.
        match self.read(key, Some(range.start..range.end.max(range.start + 1))) {
            Ok(content) => Ok(content.slice(..content.len().min((range.end - range.start) as usize))),
            Err(failure) if failure.is_past_the_end() => Ok(Bytes::new()),
            // Some stores ignore a range, above all that of an empty object.
            Err(failure) if failure.is_garbled() => self.read(key, None).map(|whole| {
                let within = |offset: u64| offset.min(whole.len() as u64) as usize;
                whole.slice(within(range.start)..within(range.end))
            }),
            Err(failure) => Err(failure),
        }
    }

    fn write(&self, key: &str, content: &Bytes, mode: PutMode) -> Result<(), Failure> {
        let path = self.path(key);
        let options = PutOptions { mode, attributes: self.attributes.clone(), ..PutOptions::default() };
        self.run(async || self.store.put_opts(&path, content.clone().into(), options.clone()).await.map(drop))
    }

    fn failed(&self, action: &'static str, key: &str, failure: &Failure) -> Error {
        if failure.is_missing_bucket() {
            return Error::new(
                ErrorKind::Unavailable,
                format!("cannot use {}: the bucket does not exist", self.url),
            )
            .with_hint("check its name and the endpoint. pgreel does not create buckets.");
        }
        failure.explain().while_doing(format!("cannot {action} {}/{}", self.url, self.path(key)))
    }
}

impl Store for Cloud {
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        match range.map_or_else(|| self.read(key, None), |range| self.read_range(key, range)) {
            Ok(content) => Ok(Some(content)),
            Err(failure) if failure.is_missing_object() => Ok(None),
            Err(failure) => Err(self.failed("read", key, &failure)),
        }
    }

    fn create(&self, key: &str, content: Bytes) -> Result<bool> {
        match self.write(key, &content, PutMode::Create) {
            Ok(()) => Ok(true),
            // A retry after a lost reply collides with its own write, which the salt in each object tells apart.
            Err(failure) if failure.is_taken() && failure.repeated => match self.get(key, None)? {
                Some(stored) => Ok(stored == content),
                None => Err(self.failed("write", key, &failure)),
            },
            Err(failure) if failure.is_taken() => Ok(false),
            Err(failure) => Err(self.failed("write", key, &failure)),
        }
    }

    fn replace(&self, key: &str, content: Bytes) -> Result<()> {
        self.write(key, &content, PutMode::Overwrite).map_err(|failure| self.failed("write", key, &failure))
    }

    fn delete(&self, key: &str) -> Result<()> {
        let path = self.path(key);
        let removed = self.run(async || match self.store.delete(&path).await {
            // Azure says so inside a reply that succeeds.
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            other => other,
        });
        match removed {
            Err(failure) if !failure.is_missing_object() => Err(self.failed("remove", key, &failure)),
            _ => Ok(()),
        }
    }

    fn list(&self, folder: &str) -> Result<Listing> {
        let path = self.path(folder);
        let found = self.run(async || self.store.list_with_delimiter(Some(&path)).await);
        let found = found.map_err(|failure| self.failed("list", folder, &failure))?;
        let name = |path: &Path| path.filename().unwrap_or_default().to_owned();
        // A web console makes a folder as an empty object with the folder's own name.
        let objects = found.objects.iter().filter(|object| object.location != path).map(|object| Listed {
            name: name(&object.location),
            size: object.size,
            modified: Timestamp::from_millisecond(object.last_modified.timestamp_millis())
                .unwrap_or_default(),
        });
        let mut listing =
            Listing { folders: found.common_prefixes.iter().map(name).collect(), objects: objects.collect() };
        listing.folders.sort_unstable();
        listing.objects.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(listing)
    }

    /// Every upload is one request, which leaves nothing behind when it is cut.
    fn sweep(&self, _: Timestamp) -> Result<()> {
        Ok(())
    }
}
