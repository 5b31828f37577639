//! Google Cloud Storage.

use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as Key};

use super::options::{self, known_variables};
use super::transport::{Transport, no_retries};
use super::{Connected, StoreOptions};

const SECRETS: [Key; 4] =
    [Key::ApplicationCredentials, Key::ServiceAccount, Key::ServiceAccountKey, Key::BearerToken];

pub(super) fn connect(bucket: &str, options: &StoreOptions) -> Connected {
    let variables = known_variables::<Key>("GOOGLE_");
    let mut builder = GoogleCloudStorageBuilder::new();
    if let Some(path) = &options.service_account_file
        && !variables.iter().any(|(key, _)| SECRETS.contains(key))
    {
        builder = builder.with_service_account_path(path.to_string_lossy());
    }
    builder = variables.into_iter().fold(builder, |builder, (key, value)| builder.with_config(key, value));
    let endpoint = options::endpoint(builder.get_config_value(&Key::BaseUrl).or(options.endpoint.clone()))?;
    if let Some(url) = &endpoint {
        builder = builder.with_config(Key::BaseUrl, url.as_str().trim_end_matches('/'));
    }
    let transport = Transport::new(bucket, endpoint, options.ca_file.as_deref(), options)?;
    let builder = builder.with_bucket_name(bucket).with_retry(no_retries());
    let store = builder.with_http_connector(transport.clone()).build();
    Ok((Box::new(store.map_err(|error| error.to_string())?), transport))
}
