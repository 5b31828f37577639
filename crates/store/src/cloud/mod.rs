//! A store in a bucket.
//!
//! `object_store` finds credentials, signs requests and parses replies. Sending, retrying and judging a reply are done
//! in [`transport`], because it takes any 404 for an absent object and nearly any XML for an empty listing.

mod as_of;
mod aws;
mod azure;
mod failure;
mod google;
mod transport;

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use jiff::Timestamp;
use object_store::path::Path;
use object_store::{Attribute, Attributes, GetOptions, ObjectStore, ObjectStoreExt, PutMode, PutOptions};
use pgreel_base::{Error, ErrorKind, Result, lock, refused};
use tokio::runtime::Runtime;

use crate::options::{StoreOptions, is_plain_name};
use crate::{Listed, Listing, Store};
use failure::Failure;
use transport::Transport;

/// How often to ask when replies arrive, but make no sense to `object_store` or contradict each other.
const ROUNDS: u32 = 3;
/// Credentials that the store turns away are read again, unless they are younger than this.
const FRESH: Duration = Duration::from_secs(1);

pub(super) fn connect(
    scheme: &str,
    bucket: &str,
    prefix: &str,
    options: &StoreOptions,
) -> Result<Box<dyn Store>> {
    let url = format!("{scheme}://{bucket}");
    let cloud = Cloud::new(url.clone(), scheme, bucket, prefix, options);
    let cloud = cloud.map_err(|error| error.while_doing(format!("cannot use {url}")))?;
    Ok(match options.as_of()? {
        Some(moment) => Box::new(as_of::AsOf::new(cloud, moment)?),
        None => Box::new(cloud),
    })
}

struct Cloud {
    client: Mutex<Arc<Client>>,
    /// Makes a client with the credentials that the files hold by then.
    log_in: Box<dyn Fn() -> Result<Client> + Send + Sync>,
    runtime: Runtime,
    url: String,
    root: Path,
    attributes: Attributes,
}

/// What each cloud's module makes of the variables and the settings.
struct Client {
    store: Box<dyn ObjectStore>,
    transport: Transport,
    /// Only on S3.
    versions: Option<aws::Versions>,
    /// Whether it logs in as the machine, for want of any other credentials.
    logs_in_as_machine: bool,
    made: Instant,
}

impl Client {
    fn new(store: impl ObjectStore, transport: Transport) -> Client {
        Client {
            store: Box::new(store),
            transport,
            versions: None,
            logs_in_as_machine: false,
            made: Instant::now(),
        }
    }

    async fn run<T>(&self, request: &impl AsyncFn(&Client) -> object_store::Result<T>) -> Result<T, Failure> {
        let mut round = 0;
        loop {
            round += 1;
            let error = match request(self).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            match Failure::within(&error) {
                Some(failure) => return Err(Failure { repeated: failure.repeated || round > 1, ..failure }),
                None if round == ROUNDS => return Err(Failure::garbled(&error)),
                None => self.transport.pause(round).await,
            }
        }
    }
}

impl Cloud {
    fn new(url: String, scheme: &str, bucket: &str, prefix: &str, options: &StoreOptions) -> Result<Cloud> {
        if !is_plain_name(bucket) {
            return Err(refused!("that is not the name of a bucket"));
        }
        // `Path::from` would escape some characters, and other tools would show the repository under another name.
        let root = Path::parse(prefix)
            .map_err(|_| refused!("the path {prefix:?} has a part that is empty, `.` or `..`"))?;
        let connect = match scheme {
            "s3" => aws::connect,
            "az" => azure::connect,
            _ => google::connect,
        };
        let client = Mutex::new(Arc::new(connect(bucket, options)?));
        let class = options.storage_class.iter().map(|class| (Attribute::StorageClass, class.clone()));
        let attributes = class.collect();
        let (bucket, options) = (bucket.to_owned(), options.clone());
        let log_in = Box::new(move || connect(&bucket, &options));
        // These threads only move bytes through TLS, and every process pays for starting them.
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(4);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
        let runtime = runtime.map_err(|error| Error::new(ErrorKind::Failed, error.to_string()))?;
        Ok(Cloud { client, log_in, runtime, url, root, attributes })
    }

    fn path(&self, key: &str) -> Path {
        self.root.parts().chain(Path::from(key).parts()).collect()
    }

    fn run<T>(&self, request: impl AsyncFn(&Client) -> object_store::Result<T>) -> Result<T, Failure> {
        self.run_expecting(|_| false, request)
    }

    /// A refusal that `is_expected` is no reason to log in again.
    fn run_expecting<T>(
        &self,
        is_expected: fn(&Failure) -> bool,
        request: impl AsyncFn(&Client) -> object_store::Result<T>,
    ) -> Result<T, Failure> {
        let client = lock(&self.client).clone();
        let first = match self.runtime.block_on(client.run(&request)) {
            Err(failure) if failure.may_be_stale_login() && !is_expected(&failure) => failure,
            other => return other,
        };
        let Some(newer) = self.newer_than(&client) else { return Err(first) };
        let second = self.runtime.block_on(newer.run(&request));
        second.map_err(|failure| Failure { repeated: failure.repeated || first.repeated, ..failure })
    }

    /// Keys are replaced in their files while `receive` or a long backup runs.
    fn newer_than(&self, turned_away: &Arc<Client>) -> Option<Arc<Client>> {
        let mut current = lock(&self.client);
        if Arc::ptr_eq(&current, turned_away) && current.made.elapsed() >= FRESH {
            match (self.log_in)() {
                // A profile's file is empty for a moment while it is rewritten.
                Ok(client) if client.logs_in_as_machine && !current.logs_in_as_machine => {}
                Ok(client) => *current = Arc::new(client),
                // A file may be half written. The next refusal leads here again.
                Err(error) => tracing::debug!("cannot read the credentials again: {error}"),
            }
        }
        (!Arc::ptr_eq(&current, turned_away)).then(|| current.clone())
    }

    fn read(&self, key: &str, version: Option<&str>, range: Option<Range<u64>>) -> Result<Bytes, Failure> {
        let path = self.path(key);
        let request = |range: Option<Range<u64>>| {
            let options = GetOptions::new().with_range(range).with_version(version);
            self.run(async |client| client.store.get_opts(&path, options.clone()).await?.bytes().await)
        };
        let Some(range) = range else { return request(None) };
        // HTTP cannot ask for no bytes.
        match request(Some(range.start..range.end.max(range.start + 1))) {
            Ok(content) => Ok(content.slice(..content.len().min((range.end - range.start) as usize))),
            Err(failure) if failure.is_past_the_end() => Ok(Bytes::new()),
            // Some stores ignore a range, above all that of an empty object.
            Err(failure) if failure.is_garbled() => request(None).map(|whole| {
                let within = |offset: u64| offset.min(whole.len() as u64) as usize;
                whole.slice(within(range.start)..within(range.end))
            }),
            Err(failure) => Err(failure),
        }
    }

    fn remove(&self, key: &str) -> Result<(), Failure> {
        let path = self.path(key);
        match self.run_expecting(Failure::is_forbidden, async |client| client.store.delete(&path).await) {
            Err(failure) if failure.is_missing_object() => Ok(()),
            other => other,
        }
    }

    fn write(&self, key: &str, content: &Bytes, mode: PutMode) -> Result<(), Failure> {
        let path = self.path(key);
        let options = PutOptions { mode, attributes: self.attributes.clone(), ..PutOptions::default() };
        self.run(async |client| {
            client.store.put_opts(&path, content.clone().into(), options.clone()).await.map(drop)
        })
    }

    fn write_if_absent(&self, key: &str, content: &Bytes) -> Result<bool, Failure> {
        match self.write(key, content, PutMode::Create) {
            Ok(()) => Ok(true),
            // A retry after a lost reply collides with its own write, which the salt in each object tells apart.
            Err(failure) if failure.is_taken() && failure.repeated => {
                Ok(self.read(key, None, None)? == content)
            }
            Err(failure) if failure.is_taken() => Ok(false),
            Err(failure) => Err(failure),
        }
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
        match self.read(key, None, range) {
            Ok(content) => Ok(Some(content)),
            Err(failure) if failure.is_missing_object() => Ok(None),
            Err(failure) => Err(self.failed("read", key, &failure)),
        }
    }

    fn create(&self, key: &str, content: Bytes) -> Result<bool> {
        self.write_if_absent(key, &content).map_err(|failure| self.failed("write", key, &failure))
    }

    fn try_create(&self, key: &str, content: Bytes) -> Result<Option<bool>> {
        match self.write_if_absent(key, &content) {
            Err(failure) if failure.is_not_implemented() => Ok(None),
            other => other.map(Some).map_err(|failure| self.failed("write", key, &failure)),
        }
    }

    fn replace(&self, key: &str, content: Bytes) -> Result<()> {
        self.write(key, &content, PutMode::Overwrite).map_err(|failure| self.failed("write", key, &failure))
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.remove(key).map_err(|failure| self.failed("remove", key, &failure))
    }

    fn try_delete(&self, key: &str) -> Result<bool> {
        match self.remove(key) {
            Ok(()) => Ok(true),
            Err(failure) if failure.is_forbidden() => Ok(false),
            Err(failure) => Err(self.failed("remove", key, &failure)),
        }
    }

    fn list(&self, folder: &str) -> Result<Listing> {
        let path = self.path(folder);
        let found = self.run(async |client| client.store.list_with_delimiter(Some(&path)).await);
        let found = found.map_err(|failure| self.failed("list", folder, &failure))?;
        let name = |path: &Path| path.filename().unwrap_or_default().to_owned();
        // A web console makes a folder as an empty object with the folder's own name.
        let objects = found.objects.iter().filter(|object| object.location != path).map(|object| Listed {
            name: name(&object.location),
            size: object.size,
            modified: Timestamp::from_millisecond(object.last_modified.timestamp_millis())
                .unwrap_or_default(),
        });
        let folders = found.common_prefixes.iter().map(name).collect();
        Ok(Listing { folders, objects: objects.collect() }.sorted())
    }

    /// Every upload is one request, which leaves nothing behind when it is cut.
    fn sweep(&self, _: Timestamp) -> Result<()> {
        Ok(())
    }
}
