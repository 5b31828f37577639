//! S3 and the stores that speak it. A variable outranks the settings file, which outranks the profile.

use std::path::PathBuf;
use std::sync::Arc;

use object_store::StaticCredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential, S3ConditionalPut};

use super::options::{self, is_plain_name, known_variables, secret, variable};
use super::profile::Profile;
use super::transport::{Transport, no_retries};
use super::{Connected, StoreOptions};

pub(super) fn connect(bucket: &str, options: &StoreOptions) -> Connected {
    let from_variable = variable(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]);
    let wanted = from_variable.as_deref().or(options.profile.as_deref());
    let profile = Profile::load(wanted)?;

    let region = variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]).or(options.region.clone());
    let region = region.or(profile.get("region")).unwrap_or("us-east-1".into());
    if !is_plain_name(&region) {
        return Err(format!("{region:?} is not the name of a region"));
    }
    let endpoint = variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])
        .or(options.endpoint.clone())
        .or(profile.get("s3.endpoint_url").or(profile.get("endpoint_url")))
        .or(region.starts_with("cn-").then(|| format!("https://s3.{region}.amazonaws.com.cn")));
    let mut endpoint = options::endpoint(endpoint)?;
    let style = profile.get("s3.addressing_style").filter(|style| style != "auto");
    // A certificate for *.s3.amazonaws.com does not cover a name with dots.
    let usual = endpoint.is_none() && !bucket.contains(['.', '_']) && bucket == bucket.to_lowercase();
    let virtual_hosted = options.virtual_hosted.or(style.map(|style| style == "virtual")).unwrap_or(usual);
    if let Some(url) = endpoint.as_mut().filter(|_| virtual_hosted) {
        let host = format!("{bucket}.{}", url.host_str().unwrap_or_default());
        url.set_host(Some(&host)).map_err(|_| "virtual_hosted needs an endpoint with a host name")?;
    }

    let mut builder = known_variables("AWS_")
        .into_iter()
        .fold(with_encryption(options)?, |builder, (key, value)| builder.with_config(key, value));
    if let Some(url) = &endpoint {
        builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, url.as_str().trim_end_matches('/'));
    }
    match keys(options, &profile, from_variable.is_some(), wanted.is_some())? {
        Some(keys) => builder = builder.with_credentials(Arc::new(StaticCredentialProvider::new(keys))),
        None if !has_role()
            && variable(&["AWS_EC2_METADATA_DISABLED"]).is_some_and(|value| value == "true") =>
        {
            return Err("there are no credentials\n  \
                        hint: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name files with them under [storage]."
                .into());
        }
        None => {}
    }
    let ca_file = variable(&["AWS_CA_BUNDLE"]).map(PathBuf::from).or(options.ca_file.clone());
    let ca_file = ca_file.or(profile.get("ca_bundle").map(PathBuf::from));
    let transport = Transport::new(bucket, endpoint, ca_file.as_deref(), options)?;
    let store = builder
        .with_bucket_name(bucket)
        .with_region(region)
        .with_virtual_hosted_style_request(virtual_hosted)
        .with_conditional_put(S3ConditionalPut::ETagMatch)
        // Every store has the plain request, and its errors are not hidden in a reply that succeeds.
        .with_disable_bulk_delete(true)
        .with_retry(no_retries())
        .with_http_connector(transport.clone())
        .build();
    Ok((Box::new(store.map_err(|error| error.to_string())?), transport))
}

fn with_encryption(options: &StoreOptions) -> Result<AmazonS3Builder, String> {
    let kms_key = variable(&["AWS_SSE_KMS_KEY_ID"]).or(options.kms_key.clone());
    let kind = variable(&["AWS_SERVER_SIDE_ENCRYPTION"]).or(options.server_side_encryption.clone());
    let builder = AmazonS3Builder::new();
    match (kind.as_deref(), kms_key) {
        (None, None) => Ok(builder),
        (None | Some("aws:kms"), Some(key)) => Ok(builder.with_sse_kms_encryption(key)),
        (Some("aws:kms:dsse"), Some(key)) => Ok(builder.with_dsse_kms_encryption(key)),
        (Some(kind @ ("AES256" | "aws:kms" | "aws:kms:dsse")), None) => {
            let key = "server_side_encryption".parse().map_err(|error| format!("{error}"))?;
            Ok(builder.with_config(key, kind))
        }
        (Some("AES256"), Some(_)) => Err("a KMS key goes with aws:kms, not with AES256".into()),
        (Some(kind), _) => Err(format!(
            "the server-side encryption {kind:?} is not implemented\n  hint: there are AES256, aws:kms and aws:kms:dsse."
        )),
    }
}

/// Whether variables name a role, as in a Kubernetes pod or an ECS task.
fn has_role() -> bool {
    let names = [
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    ];
    variable(&names).is_some()
}

/// The keys of the first source that has any, never a mix. Without keys, `object_store` looks for a role.
fn keys(
    options: &StoreOptions,
    profile: &Profile,
    profile_outranks_files: bool,
    profile_is_named: bool,
) -> Result<Option<AwsCredential>, String> {
    const NAMES: [&str; 3] = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
    let in_variables = NAMES.map(|name| variable(&[&name.to_uppercase()]));
    let in_files = || {
        let files =
            [&options.access_key_id_file, &options.secret_access_key_file, &options.session_token_file];
        let keys = [secret(files[0])?, secret(files[1])?, secret(files[2])?];
        complete(keys, "access_key_id_file and secret_access_key_file")
    };
    let in_profile = || {
        profile.refuse_other_logins()?;
        complete(
            NAMES.map(|name| profile.get(name)),
            "the profile's aws_access_key_id and aws_secret_access_key",
        )
    };
    let mut keys = complete(in_variables, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")?;
    if keys.is_none() && profile_outranks_files {
        keys = in_profile()?;
    }
    if keys.is_none() {
        keys = in_files()?;
    }
    if keys.is_none() && (profile_is_named || !has_role()) {
        keys = in_profile()?;
    }
    Ok(keys)
}

fn complete(keys: [Option<String>; 3], names: &str) -> Result<Option<AwsCredential>, String> {
    // `object_store` panics on a value that cannot be in a header.
    if keys.iter().flatten().any(|value| value.contains(char::is_control)) {
        return Err(format!("{names} must each be one line of text"));
    }
    match keys {
        [Some(key_id), Some(secret_key), token] => Ok(Some(AwsCredential { key_id, secret_key, token })),
        [None, None, _] => Ok(None),
        _ => Err(format!("only one of {names} is set")),
    }
}
