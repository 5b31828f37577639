//! A store in a bucket, through `object_store`.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, PutMode, RetryConfig};
use tokio::runtime::Runtime;

use super::{Listed, Listing, Store};
use crate::{Error, Result};

/// How to reach a bucket, beyond what the environment says.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoreOptions {}

pub(super) struct Cloud {
    store: Box<dyn ObjectStore>,
    runtime: Runtime,
    url: String,
    prefix: String,
}

impl Cloud {
    pub(super) fn connect(scheme: &str, bucket: &str, prefix: &str, _: &StoreOptions) -> Result<Cloud> {
        let url = format!("{scheme}://{bucket}");
        let retry =
            RetryConfig { max_retries: 6, retry_timeout: Duration::from_secs(30), ..RetryConfig::default() };
        let store: object_store::Result<Box<dyn ObjectStore>> = match scheme {
            "s3" => {
                AmazonS3Builder::from_env().with_url(&url).with_retry(retry).build().map(|s| Box::new(s) as _)
            }
            "gs" => GoogleCloudStorageBuilder::from_env()
                .with_url(&url)
                .with_retry(retry)
                .build()
                .map(|s| Box::new(s) as _),
            _ => MicrosoftAzureBuilder::from_env()
                .with_url(&url)
                .with_retry(retry)
                .build()
                .map(|s| Box::new(s) as _),
        };
        let refuse = |cause: String| Error::Refused(format!("cannot use {url}: {cause}"));
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build();
        Ok(Cloud {
            store: store.map_err(|error| refuse(error.to_string()))?,
            runtime: runtime.map_err(|error| refuse(error.to_string()))?,
            url,
            prefix: prefix.to_owned(),
        })
    }

    fn path(&self, key: &str) -> Path {
        Path::from(format!("{}/{key}", self.prefix))
    }

    fn failed(&self, action: &'static str, key: &str, error: object_store::Error) -> Error {
        Error::Unavailable {
            action,
            place: format!("{}/{}", self.url, self.path(key)),
            cause: error.to_string(),
        }
    }
}

impl Store for Cloud {
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        let (path, options) = (self.path(key), GetOptions::new().with_range(range));
        match self.runtime.block_on(async { self.store.get_opts(&path, options).await?.bytes().await }) {
            Ok(content) => Ok(Some(content)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failed("read", key, error)),
        }
    }

    fn create(&self, key: &str, content: Bytes) -> Result<bool> {
        match self.runtime.block_on(self.store.put_opts(
            &self.path(key),
            content.clone().into(),
            PutMode::Create.into(),
        )) {
            Ok(_) => Ok(true),
            // A retry after a lost reply collides with its own write, which the random salt in each object tells apart.
            Err(error @ object_store::Error::AlreadyExists { .. }) => match self.get(key, None)? {
                Some(stored) => Ok(stored == content),
                None => Err(self.failed("write", key, error)),
            },
            Err(error) => Err(self.failed("write", key, error)),
        }
    }

    fn replace(&self, key: &str, content: Bytes) -> Result<()> {
        let stored = self.runtime.block_on(self.store.put(&self.path(key), content.into()));
        stored.map(drop).map_err(|error| self.failed("write", key, error))
    }

    fn delete(&self, key: &str) -> Result<()> {
        match self.runtime.block_on(self.store.delete(&self.path(key))) {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.failed("remove", key, error)),
        }
    }

    fn list(&self, folder: &str) -> Result<Listing> {
        let found = self.runtime.block_on(self.store.list_with_delimiter(Some(&self.path(folder))));
        let found = found.map_err(|error| self.failed("list", folder, error))?;
        let name = |path: &Path| path.filename().unwrap_or_default().to_owned();
        let objects = found.objects.iter().map(|object| Listed {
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
