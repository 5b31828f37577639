//! Chooses whose credentials to use. They come whole from the first source that is set at all. A source that is set
//! in part is refused, since going on to the next would act as somebody else.

use std::path::PathBuf;
use std::sync::Arc;

use object_store::StaticCredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential, AwsCredentialProvider};
use pgreel_base::{Result, refused};
use reqwest::Url;

use super::profile::Profile;
use super::temporary::{ContainerToken, Role, Source, Temporary};
use crate::StoreOptions;
use crate::cloud::transport::{Transport, no_retries};
use crate::options::{self, secret};

const KEY_NAMES: [&str; 3] = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
const TOKEN_FILE: &str = "AWS_WEB_IDENTITY_TOKEN_FILE";
const RELATIVE_URI: &str = "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI";
const FULL_URI: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
const CONTAINER_TOKEN: &str = "AWS_CONTAINER_AUTHORIZATION_TOKEN";
const CONTAINER_TOKEN_FILE: &str = "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE";
/// Where ECS and EKS serve a container's credentials.
const CONTAINER_HOSTS: [&str; 3] = ["169.254.170.2", "169.254.170.23", "[fd00:ec2::23]"];

pub(super) struct Login<'a> {
    pub options: &'a StoreOptions,
    pub region: &'a str,
    pub transport: Transport,
}

type Found = Result<Option<AwsCredentialProvider>>;

impl Login<'_> {
    /// `None` if only the machine's own role is left.
    pub(super) fn choose(&self, profile: &Profile) -> Found {
        let named_by_variable = self.options.variables.first(&super::PROFILE_VARIABLES).is_some();
        let is_named = named_by_variable || self.options.profile.is_some();
        // Such a profile uses the keys in the variables only to take its role.
        let builds_on_variables = profile.get("credential_source").is_some_and(|from| from == "Environment");
        let in_profile = |applies: bool| if applies { self.in_profile(profile, &[]) } else { Ok(None) };
        let sources: [&dyn Fn() -> Found; 8] = [
            &|| in_profile(is_named && builds_on_variables),
            &|| self.in_variables(),
            &|| in_profile(named_by_variable),
            &|| self.in_files(),
            &|| in_profile(is_named),
            &|| self.of_web_identity(),
            &|| self.of_container(),
            &|| in_profile(true),
        ];
        if let Some(found) = sources.iter().find_map(|source| source().transpose()) {
            return found.map(Some);
        }
        self.refuse_leftovers().map(|()| None)
    }

    fn variable(&self, name: &str) -> Option<String> {
        self.options.variables.get(name)
    }

    fn temporary(&self, source: Source) -> Found {
        Ok(Some(Arc::new(Temporary::new(source, self.transport.clone()))))
    }

    fn in_variables(&self) -> Found {
        let values = KEY_NAMES.map(|name| self.variable(&name.to_uppercase()));
        keys(values, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    }

    fn in_files(&self) -> Found {
        let StoreOptions { access_key_id_file, secret_access_key_file, session_token_file, .. } =
            self.options;
        let values =
            [secret(access_key_id_file)?, secret(secret_access_key_file)?, secret(session_token_file)?];
        keys(values, "access_key_id_file and secret_access_key_file")
    }

    /// `users` are the profiles that lead to this one by `source_profile`.
    fn in_profile(&self, profile: &Profile, users: &[&str]) -> Found {
        let own_keys = || {
            let values = KEY_NAMES.map(|name| profile.get(name));
            keys(values, "the profile's aws_access_key_id and aws_secret_access_key")
        };
        // A source's keys outrank its role, which lets a profile be its own source.
        if !users.is_empty()
            && let Some(found) = own_keys()?
        {
            return Ok(Some(found));
        }
        if let Some(arn) = profile.get("role_arn") {
            return self.of_role(profile, arn, users);
        }
        if profile.get("web_identity_token_file").is_some() {
            return Err(refused!(
                "the AWS profile {:?} has web_identity_token_file, but no role_arn",
                profile.name
            ));
        }
        let variables = &self.options.variables;
        if ["sso_session", "sso_start_url", "login_session"].iter().any(|name| profile.get(name).is_some()) {
            // Only the AWS CLI can begin such a session, so it is there, and it renews the session too.
            let words = ["aws", "configure", "export-credentials", "--format=process"].map(String::from);
            let words = words.into_iter().chain([format!("--profile={}", profile.name)]).collect();
            let name = format!(
                "`aws configure export-credentials`, for the session of the profile {:?},",
                profile.name
            );
            return self.temporary(Source::Program { name, words, variables: variables.clone() });
        }
        match (own_keys()?, profile.get("credential_process")) {
            (None, Some(line)) => {
                let name = format!("the credential_process of the profile {:?}", profile.name);
                let words = vec!["/bin/sh".into(), "-c".into(), line];
                self.temporary(Source::Program { name, words, variables: variables.clone() })
            }
            (found, _) => Ok(found),
        }
    }

    fn of_role(&self, profile: &Profile, arn: String, users: &[&str]) -> Found {
        let refuse = |why: &str| refused!("the AWS profile {:?} {why}", profile.name);
        if users.contains(&profile.name.as_str()) {
            return Err(refuse("is its own source_profile, and has no keys"));
        }
        if profile.get("mfa_serial").is_some() {
            return Err(refuse("needs a code for mfa_serial, which a server cannot type")
                .with_hint("use a role that needs none."));
        }
        let endpoint = self.variable("AWS_ENDPOINT_URL_STS").or(self.variable("AWS_ENDPOINT_URL"));
        let endpoint = endpoint.or(profile.get("sts.endpoint_url")).or(profile.get("endpoint_url"));
        let mut role = self.role(arn, profile.get("role_session_name"), endpoint)?;
        for (parameter, setting) in [("ExternalId", "external_id"), ("DurationSeconds", "duration_seconds")] {
            role.parameters.extend(profile.get(setting).map(|value| (parameter, value)));
        }
        if let Some(path) = profile.get("web_identity_token_file") {
            return self.temporary(Source::WebIdentity { role, token_file: path.into() });
        }
        let caller = match (profile.get("source_profile"), profile.get("credential_source").as_deref()) {
            (Some(name), None) => {
                let source = Profile::load(Some(&name), &self.options.variables)?;
                self.in_profile(&source, &[users, &[&profile.name]].concat())?
            }
            (None, Some("Environment")) => self.in_variables()?,
            (None, Some("EcsContainer")) => self.of_container()?,
            (None, Some("Ec2InstanceMetadata")) => Some(self.of_instance()?),
            _ => {
                return Err(refuse("has role_arn, but does not say who takes the role").with_hint(
                    "set source_profile, or else credential_source to Environment, EcsContainer or Ec2InstanceMetadata.",
                ));
            }
        };
        let caller = caller.ok_or_else(|| refuse("takes its role with a source that has no credentials"))?;
        self.temporary(Source::Role { role, caller })
    }

    fn role(&self, arn: String, session: Option<String>, endpoint: Option<String>) -> Result<Role> {
        let region = self.region.to_owned();
        let usual = || format!("https://sts.{region}.{}", super::domain(&region));
        let endpoint = options::endpoint(endpoint.unwrap_or_else(usual))?;
        let parameters = vec![("RoleArn", arn), ("RoleSessionName", session.unwrap_or("pgreel".into()))];
        Ok(Role { endpoint, region, parameters })
    }

    fn of_web_identity(&self) -> Found {
        let Some(path) = self.variable(TOKEN_FILE) else { return Ok(None) };
        let arn = self.variable("AWS_ROLE_ARN");
        let arn = arn.ok_or_else(|| refused!("{TOKEN_FILE} is set, but AWS_ROLE_ARN is not"))?;
        let session = self.variable("AWS_ROLE_SESSION_NAME").unwrap_or("WebIdentitySession".into());
        let role = self.role(arn, Some(session), self.variable("AWS_ENDPOINT_URL_STS"))?;
        self.temporary(Source::WebIdentity { role, token_file: path.into() })
    }

    fn of_container(&self) -> Found {
        let (name, address) = match (self.variable(RELATIVE_URI), self.variable(FULL_URI)) {
            (Some(path), _) => (RELATIVE_URI, format!("http://{}{path}", CONTAINER_HOSTS[0])),
            (None, Some(address)) => (FULL_URI, address),
            (None, None) => return Ok(None),
        };
        let url = Url::parse(&address).ok().filter(is_safe_for_a_container).ok_or_else(|| {
            refused!("{name} is not an address that a container's credentials can come from")
                .with_hint("it must use https://, or lead to this host or to the agent of ECS or EKS.")
        })?;
        let in_file = self.variable(CONTAINER_TOKEN_FILE).map(PathBuf::from).map(ContainerToken::File);
        let token = in_file.or(self.variable(CONTAINER_TOKEN).map(ContainerToken::Text));
        self.temporary(Source::Container { url, token })
    }

    /// These show that a pod's or a task's role was meant.
    fn refuse_leftovers(&self) -> Result<()> {
        let pairs =
            [("AWS_ROLE_ARN", TOKEN_FILE), (CONTAINER_TOKEN, FULL_URI), (CONTAINER_TOKEN_FILE, FULL_URI)];
        match pairs.into_iter().find(|(name, _)| self.variable(name).is_some()) {
            Some((set, unset)) => Err(refused!("{set} is set, but {unset} is not")),
            None => Ok(()),
        }
    }

    pub(super) fn of_instance(&self) -> Result<AwsCredentialProvider> {
        use AmazonS3ConfigKey::{ImdsV1Fallback, MetadataEndpoint};

        if self.variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
        {
            return Err(refused!("there are no credentials").with_hint(
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name files with them under [storage].",
            ));
        }
        let mut builder = AmazonS3Builder::new().with_bucket_name("unused");
        let endpoint =
            self.options.variables.first(&["AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"]);
        if let Some(endpoint) = endpoint {
            builder = builder.with_config(MetadataEndpoint, endpoint.trim_end_matches('/'));
        }
        if let Some(allowed) = self.variable("AWS_IMDSV1_FALLBACK") {
            builder = builder.with_config(ImdsV1Fallback, allowed);
        }
        let store = builder.with_retry(no_retries()).with_http_connector(self.transport.clone()).build();
        Ok(store.map_err(|error| refused!("{error}"))?.credentials().clone())
    }
}

/// Secrets travel both ways, so they must not cross a network in the clear.
fn is_safe_for_a_container(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    let address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
    let is_near =
        host == "localhost" || address.is_ok_and(|ip| ip.is_loopback()) || CONTAINER_HOSTS.contains(&host);
    url.scheme() == "https" || (url.scheme() == "http" && is_near)
}

fn keys(values: [Option<String>; 3], names: &str) -> Found {
    // `object_store` panics on a value that cannot be in a header.
    if values.iter().flatten().any(|value| value.contains(char::is_control)) {
        return Err(refused!("{names} must each be one line of text"));
    }
    match values {
        [Some(key_id), Some(secret_key), token] => {
            Ok(Some(Arc::new(StaticCredentialProvider::new(AwsCredential { key_id, secret_key, token }))))
        }
        [None, None, _] => Ok(None),
        _ => Err(refused!("only one of {names} is set")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_secrets_never_cross_a_network_in_the_clear() {
        let is_safe = |address: &str| is_safe_for_a_container(&address.parse().unwrap());
        assert!(is_safe("http://127.0.0.1:1/a") && is_safe("http://[::1]/") && is_safe("https://a.example/"));
        assert!(
            !is_safe("http://a.example/")
                && !is_safe("http://127.0.0.1@a.example/")
                && !is_safe("ftp://localhost/")
        );
    }
}
