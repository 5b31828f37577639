//! Azure Blob Storage. It takes the variables of the `az` command, and those of `object_store`.

use object_store::azure::{AzureConfigKey as Key, MicrosoftAzureBuilder};
use pgreel_base::{Result, refused};

use super::Client;
use super::transport::{Transport, no_retries};
use crate::options::{self, StoreOptions, is_plain_name, secret};
use crate::variables::Variables;

/// Any of these makes a source the one that logs in.
const SECRETS: [Key; 5] =
    [Key::AccessKey, Key::SasKey, Key::Token, Key::ClientSecret, Key::FederatedTokenFile];

/// Of two values for a key, the later counts.
type Values = Vec<(Key, String)>;

pub(super) fn connect(container: &str, options: &StoreOptions) -> Result<Client> {
    let variables = from_variables(&options.variables)?;
    let has_secret = variables.iter().any(|(key, _)| SECRETS.contains(key));
    let values = from_file(options, !has_secret)?.into_iter().chain(variables);
    let mut builder =
        values.fold(MicrosoftAzureBuilder::new(), |builder, (key, value)| builder.with_config(key, value));

    if !builder.get_config_value(&Key::AccountName).is_some_and(|account| is_plain_name(&account)) {
        return Err(refused!("no storage account is named")
            .with_hint("set AZURE_STORAGE_ACCOUNT, or account under [storage]."));
    }
    refuse_half_a_login(&builder)?;
    let endpoint = builder.get_config_value(&Key::Endpoint).map(options::endpoint).transpose()?;
    if let Some(url) = &endpoint {
        builder = builder.with_endpoint(url.as_str().trim_end_matches('/').to_owned());
    }
    let transport = Transport::new(endpoint, options.ca_file.as_deref(), options)?;
    let builder = builder.with_container_name(container).with_retry(no_retries());
    let build = |builder: MicrosoftAzureBuilder, transport| {
        builder.with_http_connector(transport).build().map_err(|error| refused!("{error}"))
    };
    let credentials = build(builder.clone(), transport.for_credentials())?.credentials().clone();
    let store = build(builder.with_credentials(credentials), transport.clone())?;
    Ok(Client::new(store, transport))
}

/// `object_store` would go on to the machine's managed identity, and act as somebody else.
fn refuse_half_a_login(builder: &MicrosoftAzureBuilder) -> Result<()> {
    let has = |key: Key| builder.get_config_value(&key).is_some();
    let needs_ids = has(Key::ClientSecret) || has(Key::FederatedTokenFile);
    let has_ids = has(Key::AuthorityId) && has(Key::ClientId);
    let has_other_login = has(Key::AccessKey) || has(Key::SasKey) || has(Key::Token);
    if needs_ids && !has_ids && !has_other_login {
        return Err(refused!(
            "a client secret or a federated token is set, but the tenant or the client is not"
        )
        .with_hint("set AZURE_TENANT_ID and AZURE_CLIENT_ID, or tenant_id and client_id under [storage]."));
    }
    Ok(())
}

fn from_variables(variables: &Variables) -> Result<Values> {
    let mut values = connection_string(variables.get("AZURE_STORAGE_CONNECTION_STRING"))?;
    values.extend(present([
        (Key::AccountName, variables.get("AZURE_STORAGE_ACCOUNT")),
        (Key::AccessKey, variables.get("AZURE_STORAGE_KEY")),
        (Key::Endpoint, variables.get("AZURE_STORAGE_SERVICE_ENDPOINT")),
        (Key::MsiEndpoint, variables.get("IDENTITY_ENDPOINT")),
    ]));
    values.extend(variables.known("AZURE_"));
    Ok(values)
}

fn from_file(options: &StoreOptions, with_secrets: bool) -> Result<Values> {
    let mut values = Values::new();
    if with_secrets {
        values = connection_string(secret(&options.connection_string_file)?)?;
        values.extend(present([
            (Key::AccessKey, secret(&options.account_key_file)?),
            (Key::SasKey, secret(&options.sas_token_file)?),
            (Key::ClientSecret, secret(&options.client_secret_file)?),
        ]));
    }
    values.extend(present([
        (Key::AccountName, options.account.clone()),
        (Key::Endpoint, options.endpoint.clone()),
        (Key::AuthorityId, options.tenant_id.clone()),
        (Key::ClientId, options.client_id.clone()),
    ]));
    Ok(values)
}

/// `Name=value;...`, as the portal shows it.
fn connection_string(text: Option<String>) -> Result<Values> {
    let Some(text) = text else { return Ok(Values::new()) };
    let field = |wanted: &str| {
        let mut fields = text.split(';').filter_map(|field| field.split_once('='));
        fields
            .find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))
            .map(|(_, value)| value.trim().to_owned())
    };
    let (key, signature) = (field("AccountKey"), field("SharedAccessSignature"));
    if key.is_none() && signature.is_none() {
        return Err(refused!("the connection string has neither AccountKey nor SharedAccessSignature"));
    }
    let in_endpoint = || Some(field("BlobEndpoint")?.split_once("://")?.1.split_once(".blob.")?.0.to_owned());
    let account = field("AccountName").or_else(in_endpoint);
    let endpoint = field("BlobEndpoint").or_else(|| {
        let scheme = field("DefaultEndpointsProtocol").unwrap_or("https".into());
        Some(format!("{scheme}://{}.blob.{}", account.as_ref()?, field("EndpointSuffix")?))
    });
    let values = [
        (Key::AccountName, account),
        (Key::Endpoint, endpoint),
        (Key::AccessKey, key),
        (Key::SasKey, signature),
    ];
    Ok(present(values).collect())
}

fn present<const N: usize>(values: [(Key, Option<String>); N]) -> impl Iterator<Item = (Key, String)> {
    values.into_iter().filter_map(|(key, value)| Some((key, value?)))
}
