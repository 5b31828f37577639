//! Azure Blob Storage. It takes the variables of the `az` command, and those of `object_store`.

use object_store::azure::{AzureConfigKey as Key, MicrosoftAzureBuilder};

use super::options::{self, is_plain_name, known_variables, secret, variable};
use super::transport::{Transport, no_retries};
use super::{Connected, StoreOptions};

/// Any of these makes a source the one that logs in.
const SECRETS: [Key; 5] =
    [Key::AccessKey, Key::SasKey, Key::Token, Key::ClientSecret, Key::FederatedTokenFile];

/// Of two values for a key, the later counts.
type Values = Vec<(Key, String)>;

pub(super) fn connect(container: &str, options: &StoreOptions) -> Connected {
    let variables = from_variables()?;
    let has_secret = variables.iter().any(|(key, _)| SECRETS.contains(key));
    let values = from_file(options, !has_secret)?.into_iter().chain(variables);
    let mut builder =
        values.fold(MicrosoftAzureBuilder::new(), |builder, (key, value)| builder.with_config(key, value));

    if !builder.get_config_value(&Key::AccountName).is_some_and(|account| is_plain_name(&account)) {
        return Err(
            "no storage account is named\n  hint: set AZURE_STORAGE_ACCOUNT, or account under [storage]."
                .into(),
        );
    }
    let endpoint = options::endpoint(builder.get_config_value(&Key::Endpoint))?;
    if let Some(url) = &endpoint {
        builder = builder.with_endpoint(url.as_str().trim_end_matches('/').to_owned());
    }
    let transport = Transport::new(container, endpoint, options.ca_file.as_deref(), options)?;
    let builder = builder.with_container_name(container).with_retry(no_retries());
    let store = builder.with_http_connector(transport.clone()).build();
    Ok((Box::new(store.map_err(|error| error.to_string())?), transport))
}

fn from_variables() -> Result<Values, String> {
    let mut values = connection_string(variable(&["AZURE_STORAGE_CONNECTION_STRING"]))?;
    values.extend(present([
        (Key::AccountName, variable(&["AZURE_STORAGE_ACCOUNT"])),
        (Key::AccessKey, variable(&["AZURE_STORAGE_KEY"])),
        (Key::Endpoint, variable(&["AZURE_STORAGE_SERVICE_ENDPOINT"])),
        (Key::MsiEndpoint, variable(&["IDENTITY_ENDPOINT"])),
    ]));
    values.extend(known_variables("AZURE_"));
    Ok(values)
}

fn from_file(options: &StoreOptions, with_secrets: bool) -> Result<Values, String> {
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
fn connection_string(text: Option<String>) -> Result<Values, String> {
    let Some(text) = text else { return Ok(Values::new()) };
    let field = |wanted: &str| {
        let mut fields = text.split(';').filter_map(|field| field.split_once('='));
        fields
            .find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))
            .map(|(_, value)| value.trim().to_owned())
    };
    let (key, signature) = (field("AccountKey"), field("SharedAccessSignature"));
    if key.is_none() && signature.is_none() {
        return Err("the connection string has neither AccountKey nor SharedAccessSignature".into());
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
