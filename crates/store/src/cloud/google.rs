//! Google Cloud Storage.

use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as Key};
use pgreel_base::{Result, refused};

use super::Client;
use super::transport::{Transport, no_retries};
use crate::{StoreOptions, options};

const SECRETS: [Key; 4] =
    [Key::ApplicationCredentials, Key::ServiceAccount, Key::ServiceAccountKey, Key::BearerToken];
/// Where `gcloud` keeps its application default credentials, in a user's home.
const DEFAULT_CREDENTIALS: &str = ".config/gcloud/application_default_credentials.json";

pub(super) fn connect(bucket: &str, options: &StoreOptions) -> Result<Client> {
    let variables = options.variables.known::<Key>("GOOGLE_");
    let mut builder = GoogleCloudStorageBuilder::new();
    if !variables.iter().any(|(key, _)| SECRETS.contains(key)) {
        let in_home = options.variables.home().map(|home| home.join(DEFAULT_CREDENTIALS));
        if let Some(path) = &options.service_account_file {
            builder = builder.with_service_account_path(path.to_string_lossy());
        } else if let Some(path) = in_home.filter(|path| path.exists()) {
            builder = builder.with_application_credentials(path.to_string_lossy());
        }
    }
    builder = variables.into_iter().fold(builder, |builder, (key, value)| builder.with_config(key, value));
    let endpoint = builder.get_config_value(&Key::BaseUrl).or(options.endpoint.clone());
    let endpoint = endpoint.map(options::endpoint).transpose()?;
    if let Some(url) = &endpoint {
        builder = builder.with_config(Key::BaseUrl, url.as_str().trim_end_matches('/'));
    }
    let transport = Transport::new(endpoint, options.ca_file.as_deref(), options)?;
    let builder = builder.with_bucket_name(bucket).with_retry(no_retries());
    let build = |builder: GoogleCloudStorageBuilder, transport| {
        builder.with_http_connector(transport).build().map_err(|error| refused!("{error}"))
    };
    let logs_in_as_machine = SECRETS.iter().all(|key| builder.get_config_value(key).is_none());
    let credentials = build(builder.clone(), transport.for_credentials())?.credentials().clone();
    let store = build(builder.with_credentials(credentials), transport.clone())?;
    Ok(Client { logs_in_as_machine, ..Client::new(store, transport) })
}
