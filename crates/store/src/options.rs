//! The `[storage]` table of the settings file, and the reading of values that every cloud has.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use pgreel_base::{Result, refused};
use reqwest::Url;
use serde::Deserialize;
use zeroize::Zeroizing;

use crate::Location;
use crate::variables::Variables;

/// How to reach a store. The table names the files that hold secrets, and holds none.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoreOptions {
    #[serde(skip)]
    pub(crate) variables: Variables,

    pub(crate) endpoint: Option<String>,
    pub(crate) ca_file: Option<PathBuf>,
    pub(crate) storage_class: Option<String>,
    /// For how long a request is tried again.
    pub retry_seconds: Option<f64>,

    pub(crate) region: Option<String>,
    pub(crate) profile: Option<String>,
    pub(crate) virtual_hosted: Option<bool>,
    pub(crate) server_side_encryption: Option<String>,
    pub(crate) kms_key: Option<String>,
    pub(crate) checksum: Option<bool>,
    as_of: Option<Moment>,
    pub(crate) access_key_id_file: Option<PathBuf>,
    pub(crate) secret_access_key_file: Option<PathBuf>,
    pub(crate) session_token_file: Option<PathBuf>,

    pub(crate) account: Option<String>,
    pub(crate) account_key_file: Option<PathBuf>,
    pub(crate) sas_token_file: Option<PathBuf>,
    pub(crate) connection_string_file: Option<PathBuf>,
    pub(crate) tenant_id: Option<String>,
    pub(crate) client_id: Option<String>,
    pub(crate) client_secret_file: Option<PathBuf>,

    pub(crate) service_account_file: Option<PathBuf>,

    pub(crate) ssh_config_file: Option<PathBuf>,
}

/// A time in quotes, or one of TOML's own, which arrives as a table with one text.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a time, as in \"2026-03-01T12:00:00Z\"")]
enum Moment {
    Quoted(String),
    Bare(BTreeMap<String, String>),
}

impl StoreOptions {
    /// The same with a cloud's own variables, which outrank the table. Programs that the store runs get them too.
    #[must_use]
    pub fn with_variables(self, variables: impl IntoIterator<Item = (OsString, OsString)>) -> StoreOptions {
        StoreOptions { variables: Variables::new(variables), ..self }
    }

    /// The same with variables that may be meant for another store. What the table sets outranks them. If it names
    /// credentials, no variable says where they are sent, or how.
    #[must_use]
    pub fn with_lesser_variables(self, all: impl IntoIterator<Item = (OsString, OsString)>) -> StoreOptions {
        let secrets = [
            &self.access_key_id_file,
            &self.secret_access_key_file,
            &self.account_key_file,
            &self.sas_token_file,
            &self.connection_string_file,
            &self.client_secret_file,
            &self.service_account_file,
        ];
        let has_login = self.profile.is_some() || secrets.iter().any(|file| file.is_some());
        let settings = [
            (self.endpoint.is_some(), "ENDPOINT_URL"),
            (self.endpoint.is_some(), "STORAGE_SERVICE_ENDPOINT"),
            (self.endpoint.is_some(), "STORAGE_ENDPOINT"),
            (self.region.is_some(), "REGION"),
            (self.ca_file.is_some(), "CA_BUNDLE"),
            (self.server_side_encryption.is_some(), "SERVER_SIDE_ENCRYPTION"),
            (self.kms_key.is_some(), "KMS_KEY_ID"),
            (self.account.is_some(), "STORAGE_ACCOUNT"),
            (self.account.is_some(), "STORAGE_CONNECTION_STRING"),
            (self.tenant_id.is_some(), "TENANT_ID"),
            (self.client_id.is_some(), "CLIENT_ID"),
        ];
        let is_outranked = |name: &str| {
            let is_of_cloud = ["AWS_", "AZURE_", "GOOGLE_"].iter().any(|prefix| name.starts_with(prefix));
            // A profile may lie elsewhere, or take a role from the pod or the machine.
            let serves_profiles = ["_CONFIG_FILE", "_CREDENTIALS_FILE", "_CONTAINER_", "_METADATA_"];
            let is_set = settings.iter().any(|(is_set, part)| *is_set && name.contains(part));
            is_of_cloud && (is_set || has_login && !serves_profiles.iter().any(|part| name.contains(part)))
        };
        StoreOptions { variables: Variables::new(all).without(is_outranked), ..self }
    }

    /// The same for the store as it is now.
    #[must_use]
    pub fn without_as_of(self) -> StoreOptions {
        StoreOptions { as_of: None, ..self }
    }

    /// The same, with every relative path taken to begin at `folder`.
    #[must_use]
    pub fn relative_to(mut self, folder: &Path) -> StoreOptions {
        let paths = [
            &mut self.ca_file,
            &mut self.access_key_id_file,
            &mut self.secret_access_key_file,
            &mut self.session_token_file,
            &mut self.account_key_file,
            &mut self.sas_token_file,
            &mut self.connection_string_file,
            &mut self.client_secret_file,
            &mut self.service_account_file,
            &mut self.ssh_config_file,
        ];
        paths.into_iter().flatten().for_each(|path| *path = folder.join(&*path));
        self
    }

    /// The variable that this process logs in with, if the settings name no credentials that could stand in for it.
    pub fn secret_variable(&self, location: &Location) -> Option<&'static str> {
        let Location::Bucket { scheme, .. } = location else { return None };
        let (names, files): (&[&str], &[&Option<PathBuf>]) = match scheme.as_str() {
            "s3" if self.profile.is_some() => return None,
            "s3" => (&["AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"], &[&self.secret_access_key_file]),
            "az" => (
                &[
                    "AZURE_STORAGE_KEY",
                    "AZURE_STORAGE_ACCOUNT_KEY",
                    "AZURE_STORAGE_SAS_TOKEN",
                    "AZURE_STORAGE_CONNECTION_STRING",
                    "AZURE_CLIENT_SECRET",
                ],
                &[
                    &self.account_key_file,
                    &self.sas_token_file,
                    &self.connection_string_file,
                    &self.client_secret_file,
                ],
            ),
            _ => (&["GOOGLE_APPLICATION_CREDENTIALS"], &[&self.service_account_file]),
        };
        let in_use = names.iter().copied().find(|name| self.variables.get(name).is_some());
        in_use.filter(|_| files.iter().all(|file| file.is_none()))
    }

    pub(crate) fn patience(&self) -> Result<Duration> {
        let from_variable =
            self.variables.get("PGREEL_RETRY_SECONDS").map(|text| text.parse().unwrap_or(f64::NAN));
        let seconds = from_variable.or(self.retry_seconds).unwrap_or(20.0);
        let patience = (0.0..=3600.0).contains(&seconds).then(|| Duration::from_secs_f64(seconds));
        patience
            .ok_or_else(|| refused!("retry_seconds and PGREEL_RETRY_SECONDS take a number from 0 to 3600"))
    }

    /// The moment as of which the bucket is read, if not as it is now.
    pub(crate) fn as_of(&self) -> Result<Option<Timestamp>> {
        let text = match &self.as_of {
            None => return Ok(None),
            Some(Moment::Quoted(text)) => text.trim().to_owned(),
            Some(Moment::Bare(table)) => table.values().cloned().collect(),
        };
        let with_offset =
            text.strip_suffix("UTC").map_or(text.clone(), |time| format!("{}Z", time.trim_end()));
        let moment: Timestamp = with_offset.parse().map_err(|_| {
            refused!("as_of {text:?} is not a date and a time with its zone")
                .with_hint("write it as in \"2026-03-01T12:00:00Z\" or \"2026-03-01 13:00:00+01\".")
        })?;
        if moment > Timestamp::now() {
            return Err(refused!("as_of {moment} is in the future"));
        }
        Ok(Some(moment))
    }

    /// Refuses what would be ignored, or would store objects that cannot be read back.
    pub(crate) fn check_for(&self, location: &Location) -> Result<()> {
        let scheme = if let Location::Bucket { scheme, .. } = location { scheme.as_str() } else { "" };
        if scheme != "s3" && self.as_of.is_some() {
            return Err(refused!("as_of is implemented only for S3")
                .with_hint("bring the old state back with the store's own tools, and remove as_of."));
        }
        if scheme.is_empty() {
            return Ok(());
        }
        if scheme != "s3" && (self.server_side_encryption.is_some() || self.kms_key.is_some()) {
            return Err(refused!("server_side_encryption and kms_key are implemented only for S3")
                .with_hint("make the key the default of the bucket or container."));
        }
        let Some(class) = &self.storage_class else { return Ok(()) };
        match (scheme, class.to_uppercase().as_str()) {
            ("s3", "GLACIER" | "DEEP_ARCHIVE") | ("az", "ARCHIVE") => {
                Err(refused!("objects in the storage class {class} cannot be read when they are needed")
                    .with_hint("take one with instant access, such as GLACIER_IR on S3 or Cold on Azure."))
            }
            _ if !is_plain_name(class) => Err(refused!("{class:?} is not a storage class")),
            _ => Ok(()),
        }
    }
}

/// The content of a file, if one is named, without what an editor may have put around it.
pub(crate) fn secret(path: &Option<PathBuf>) -> Result<Option<String>> {
    let Some(path) = path else { return Ok(None) };
    let content = pgreel_base::read_text(path).map(Zeroizing::new);
    let content = content.map_err(|error| refused!("cannot read {}: {error}", path.display()))?;
    match content.trim() {
        "" => Err(refused!("{} is empty", path.display())),
        text if text.contains('\n') => {
            Err(refused!("{} must hold one line, the secret alone", path.display()))
        }
        text => Ok(Some(text.to_owned())),
    }
}

/// The text is never repeated in an error, since it may hold a secret.
pub(crate) fn endpoint(text: String) -> Result<Url> {
    let url = Url::parse(&if text.contains("://") { text } else { format!("https://{text}") }).ok();
    let is_sound = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && !url.authority().contains('@')
            && url.query().or(url.fragment()).is_none()
    };
    url.filter(is_sound).ok_or_else(|| {
        refused!("the endpoint is not a plain http:// or https:// address")
            .with_hint("it looks like https://storage.example.com:9000, without credentials or options.")
    })
}

/// Whether it can stand in a host name, a path and a header as it is.
pub(crate) fn is_plain_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
