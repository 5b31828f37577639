//! The `[storage]` table of the settings file, and the reading of values that every cloud has.

use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::Url;
use serde::Deserialize;
use zeroize::Zeroizing;

use crate::Location;

/// How to reach a bucket. Each cloud's own variables outrank it. It names the files that hold secrets, and holds none.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoreOptions {
    pub(super) endpoint: Option<String>,
    pub(super) ca_file: Option<PathBuf>,
    pub(super) storage_class: Option<String>,
    /// For how long a request is tried again.
    pub retry_seconds: Option<f64>,

    pub(super) region: Option<String>,
    pub(super) profile: Option<String>,
    pub(super) virtual_hosted: Option<bool>,
    pub(super) server_side_encryption: Option<String>,
    pub(super) kms_key: Option<String>,
    pub(super) access_key_id_file: Option<PathBuf>,
    pub(super) secret_access_key_file: Option<PathBuf>,
    pub(super) session_token_file: Option<PathBuf>,

    pub(super) account: Option<String>,
    pub(super) account_key_file: Option<PathBuf>,
    pub(super) sas_token_file: Option<PathBuf>,
    pub(super) connection_string_file: Option<PathBuf>,
    pub(super) tenant_id: Option<String>,
    pub(super) client_id: Option<String>,
    pub(super) client_secret_file: Option<PathBuf>,

    pub(super) service_account_file: Option<PathBuf>,
}

impl StoreOptions {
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
        let in_use = names.iter().copied().find(|name| variable(&[name]).is_some());
        in_use.filter(|_| files.iter().all(|file| file.is_none()))
    }

    pub(super) fn patience(&self) -> Result<Duration, String> {
        let from_variable = variable(&["PGREEL_RETRY_SECONDS"]).map(|text| text.parse().unwrap_or(f64::NAN));
        let seconds = from_variable.or(self.retry_seconds).unwrap_or(20.0);
        let patience = (0.0..=3600.0).contains(&seconds).then(|| Duration::from_secs_f64(seconds));
        patience.ok_or_else(|| "retry_seconds and PGREEL_RETRY_SECONDS take a number from 0 to 3600".into())
    }

    /// Refuses what would be ignored, or would store objects that cannot be read back.
    pub(super) fn check_for(&self, scheme: &str) -> Result<(), String> {
        if scheme != "s3" && (self.server_side_encryption.is_some() || self.kms_key.is_some()) {
            return Err("server_side_encryption and kms_key are implemented only for S3\n  \
                        hint: make the key the default of the bucket or container."
                .into());
        }
        let Some(class) = &self.storage_class else { return Ok(()) };
        match (scheme, class.to_uppercase().as_str()) {
            ("s3", "GLACIER" | "DEEP_ARCHIVE") | ("az", "ARCHIVE") => Err(format!(
                "objects in the storage class {class} cannot be read when they are needed\n  \
                 hint: take one with instant access, such as GLACIER_IR on S3 or Cold on Azure."
            )),
            _ if !is_plain_name(class) => Err(format!("{class:?} is not a storage class")),
            _ => Ok(()),
        }
    }
}

/// The first of these variables that is set. As in the clouds' own tools, an empty one is not.
pub(super) fn variable(names: &[&str]) -> Option<String> {
    let values = names.iter().filter_map(|name| std::env::var(name).ok());
    values.map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
}

/// The variables with this prefix that `object_store` knows.
pub(super) fn known_variables<Key: std::str::FromStr>(prefix: &str) -> Vec<(Key, String)> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let known = |name: String| Some((name.to_lowercase().parse().ok()?, variable(&[&name])?));
    names.filter(|name| name.starts_with(prefix)).filter_map(known).collect()
}

/// The content of a file, if one is named, without what an editor may have put around it.
pub(super) fn secret(path: &Option<PathBuf>) -> Result<Option<String>, String> {
    let Some(path) = path else { return Ok(None) };
    let content = pgreel_base::read_text(path).map(Zeroizing::new);
    let content = content.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    match content.trim() {
        "" => Err(format!("{} is empty", path.display())),
        text if text.contains('\n') => {
            Err(format!("{} must hold one line, the secret alone", path.display()))
        }
        text => Ok(Some(text.to_owned())),
    }
}

/// The text is never repeated in an error, since it may hold a secret.
pub(super) fn endpoint(text: Option<String>) -> Result<Option<Url>, String> {
    let Some(text) = text else { return Ok(None) };
    let url = Url::parse(&if text.contains("://") { text } else { format!("https://{text}") }).ok();
    let is_sound = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && !url.authority().contains('@')
            && url.query().or(url.fragment()).is_none()
    };
    url.filter(is_sound).map(Some).ok_or_else(|| {
        "the endpoint is not a plain http:// or https:// address\n  \
         hint: it looks like https://storage.example.com:9000, without credentials or options."
            .into()
    })
}

/// Whether it can stand in a host name, a path and a header as it is.
pub(super) fn is_plain_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
