//! The versions of the objects in a bucket, which `object_store` cannot list.

use jiff::Timestamp;
use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, Url};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::cloud::failure::wrap;
use crate::cloud::transport::{Transport, request};

/// What a signature of version 4 escapes.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(in crate::cloud) struct Versions {
    pub(super) bucket: Url,
    pub(super) region: String,
    pub(super) requester_pays: bool,
    pub(super) credentials: AwsCredentialProvider,
    pub(super) transport: Transport,
}

/// A version of an object, or the record of its deletion.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(in crate::cloud) struct Version {
    pub key: String,
    pub version_id: String,
    pub last_modified: Timestamp,
    #[serde(default)]
    pub size: u64,
    #[serde(skip)]
    pub is_deletion: bool,
}

/// The versions of one key come newest first, and may go on in the next page.
#[derive(Debug, Default)]
pub(in crate::cloud) struct Page {
    pub versions: Vec<Version>,
    pub folders: Vec<String>,
    pub next: Option<Position>,
}

#[derive(Debug, Default)]
pub(in crate::cloud) struct Position {
    key: String,
    version: String,
}

/// Read as a sequence, since only their order tells a version from a deletion in the same second.
#[derive(Deserialize)]
struct Document {
    #[serde(rename = "$value", default)]
    elements: Vec<Element>,
}

#[derive(Deserialize)]
enum Element {
    Version(Version),
    DeleteMarker(Version),
    CommonPrefixes {
        #[serde(rename = "Prefix")]
        prefix: String,
    },
    IsTruncated(bool),
    NextKeyMarker(String),
    NextVersionIdMarker(String),
    #[serde(other)]
    Other,
}

impl Versions {
    /// Whether the bucket keeps old versions, or once did.
    pub(in crate::cloud) async fn are_kept(&self) -> object_store::Result<bool> {
        #[derive(Deserialize)]
        struct Configuration {
            #[serde(rename = "Status")]
            status: Option<IgnoredAny>,
        }
        Ok(self.get::<Configuration>(&[("versioning", "")]).await?.status.is_some())
    }

    /// A page of the keys that begin with `prefix`. Unless it goes `deep`, those in folders are left out.
    pub(in crate::cloud) async fn page(
        &self,
        prefix: &str,
        deep: bool,
        from: &Position,
    ) -> object_store::Result<Page> {
        let delimiter = if deep { "" } else { "/" };
        let mut query = vec![
            ("delimiter", delimiter),
            ("key-marker", &from.key),
            ("prefix", prefix),
            ("version-id-marker", &from.version),
        ];
        query.retain(|(_, value)| !value.is_empty());
        query.push(("versions", ""));
        let (mut page, mut next, mut is_truncated) = (Page::default(), Position::default(), false);
        for element in self.get::<Document>(&query).await?.elements {
            match element {
                Element::Version(version) => page.versions.push(version),
                Element::DeleteMarker(marker) => page.versions.push(Version { is_deletion: true, ..marker }),
                Element::CommonPrefixes { prefix } => page.folders.push(prefix),
                Element::IsTruncated(flag) => is_truncated = flag,
                Element::NextKeyMarker(key) => next.key = key,
                Element::NextVersionIdMarker(version) => next.version = version,
                Element::Other => {}
            }
        }
        // Some stores list all deletions before all versions. The sort is stable.
        page.versions.sort_by(|a, b| a.key.cmp(&b.key).then(b.last_modified.cmp(&a.last_modified)));
        page.next = is_truncated.then_some(next);
        Ok(page)
    }

    async fn get<T: DeserializeOwned>(&self, query: &[(&str, &str)]) -> object_store::Result<T> {
        let pairs =
            query.iter().map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, ESCAPED)));
        let mut url = self.bucket.clone();
        url.set_query(Some(&pairs.collect::<Vec<_>>().join("&")));
        let (mut request, credential) =
            (request(Method::GET, &url)?, self.credentials.get_credential().await?);
        let signer =
            AwsAuthorizer::new(&credential, "s3", &self.region).with_request_payer(self.requester_pays);
        signer.try_authorize(&mut request, None)?;
        quick_xml::de::from_reader(&*self.transport.exchange(request).await?).map_err(wrap)
    }
}
