//! S3 and the stores that speak it. A variable outranks the settings file, which outranks the profile.

mod login;
mod profile;
mod temporary;
mod versions;

use std::path::PathBuf;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, Checksum, S3ConditionalPut};
use pgreel_base::{Result, refused};
use reqwest::Url;

pub(super) use versions::{Position, Version, Versions};

use super::Client;
use super::transport::{Transport, no_retries};
use crate::options::{self, StoreOptions, is_plain_name};
use login::Login;
use profile::Profile;

const PROFILE_VARIABLES: [&str; 2] = ["AWS_PROFILE", "AWS_DEFAULT_PROFILE"];

pub(super) fn connect(bucket: &str, options: &StoreOptions) -> Result<Client> {
    let variables = &options.variables;
    let wanted = variables.first(&PROFILE_VARIABLES).or(options.profile.clone());
    let profile = Profile::load(wanted.as_deref(), variables)?;
    let region = variables.first(&["AWS_REGION", "AWS_DEFAULT_REGION"]).or(options.region.clone());
    let region = region.or(profile.get("region")).unwrap_or("us-east-1".into());
    if !is_plain_name(&region) {
        return Err(refused!("{region:?} is not the name of a region"));
    }
    let address = Address::of(bucket, &region, options, &profile)?;
    let ca_file = variables.get("AWS_CA_BUNDLE").map(PathBuf::from).or(options.ca_file.clone());
    let ca_file = ca_file.or(profile.get("ca_bundle").map(PathBuf::from));
    let transport = Transport::new(address.endpoint.clone(), ca_file.as_deref(), options)?;
    let login = Login { options, region: &region, transport: transport.for_credentials() };
    let chosen = login.choose(&profile)?;
    let logs_in_as_machine = chosen.is_none();
    let credentials = chosen.map_or_else(|| login.of_instance(), Ok)?;

    let mut builder = with_encryption(options)?;
    // A bucket with Object Lock takes no object without one. The signature needs the same hash, so it costs nothing.
    if options.checksum.unwrap_or(true) {
        builder = builder.with_checksum_algorithm(Checksum::SHA256);
    }
    builder = variables
        .known("AWS_")
        .into_iter()
        .fold(builder, |builder, (key, value)| builder.with_config(key, value));
    if let Some(url) = &address.endpoint {
        builder = builder.with_config(Key::S3Endpoint, url.as_str().trim_end_matches('/'));
    }
    let store = builder
        .with_credentials(credentials.clone())
        .with_bucket_name(bucket)
        .with_region(&region)
        .with_virtual_hosted_style_request(address.virtual_hosted)
        .with_conditional_put(S3ConditionalPut::ETagMatch)
        // Every store has the plain request, and its errors are not hidden in a reply that succeeds.
        .with_disable_bulk_delete(true)
        .with_retry(no_retries())
        .with_http_connector(transport.clone())
        .build()
        .map_err(|error| refused!("{error}"))?;
    let payer = variables.get("AWS_REQUEST_PAYER").map(|value| value.to_lowercase());
    let requester_pays = matches!(payer.as_deref(), Some("requester" | "true"));
    let versions = Versions {
        bucket: address.bucket,
        region,
        requester_pays,
        credentials,
        transport: transport.clone(),
    };
    Ok(Client { versions: Some(versions), logs_in_as_machine, ..Client::new(store, transport) })
}

struct Address {
    /// Absent for AWS's usual one.
    endpoint: Option<Url>,
    virtual_hosted: bool,
    bucket: Url,
}

impl Address {
    fn of(bucket: &str, region: &str, options: &StoreOptions, profile: &Profile) -> Result<Address> {
        let usual = format!("https://s3.{region}.{}", domain(region));
        let given = options
            .variables
            .first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])
            .or(options.endpoint.clone())
            .or(profile.get("s3.endpoint_url").or(profile.get("endpoint_url")))
            .or(region.starts_with("cn-").then(|| usual.clone()));
        let is_given = given.is_some();
        let mut url = options::endpoint(given.unwrap_or(usual))?;

        let style = profile.get("s3.addressing_style").filter(|style| style != "auto");
        // A certificate for *.s3.amazonaws.com does not cover a name with dots.
        let by_default = !is_given && !bucket.contains(['.', '_']) && bucket == bucket.to_lowercase();
        let virtual_hosted =
            options.virtual_hosted.or(style.map(|style| style == "virtual")).unwrap_or(by_default);
        if virtual_hosted {
            let host = format!("{bucket}.{}", url.host_str().unwrap_or_default());
            url.set_host(Some(&host))
                .map_err(|_| refused!("virtual_hosted needs an endpoint with a host name"))?;
        }
        let endpoint = is_given.then(|| url.clone());
        if !virtual_hosted {
            url.set_path(&format!("{}/{bucket}", url.path().trim_end_matches('/')));
        }
        Ok(Address { endpoint, virtual_hosted, bucket: url })
    }
}

fn domain(region: &str) -> &'static str {
    if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" }
}

fn with_encryption(options: &StoreOptions) -> Result<AmazonS3Builder> {
    let kms_key = options.variables.get("AWS_SSE_KMS_KEY_ID").or(options.kms_key.clone());
    let kind = options.variables.get("AWS_SERVER_SIDE_ENCRYPTION").or(options.server_side_encryption.clone());
    let builder = AmazonS3Builder::new();
    match (kind.as_deref(), kms_key) {
        (None, None) => Ok(builder),
        (None | Some("aws:kms"), Some(key)) => Ok(builder.with_sse_kms_encryption(key)),
        (Some("aws:kms:dsse"), Some(key)) => Ok(builder.with_dsse_kms_encryption(key)),
        (Some(kind @ ("AES256" | "aws:kms" | "aws:kms:dsse")), None) => {
            let key = "server_side_encryption".parse().map_err(|error| refused!("{error}"))?;
            Ok(builder.with_config(key, kind))
        }
        (Some("AES256"), Some(_)) => Err(refused!("a KMS key goes with aws:kms, not with AES256")),
        (Some(kind), _) => Err(refused!("the server-side encryption {kind:?} is not implemented")
            .with_hint("there are AES256, aws:kms and aws:kms:dsse.")),
    }
}
