//! Credentials that expire: fetched at the first request, and again before their time is up.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use object_store::CredentialProvider;
use object_store::aws::{AwsAuthorizer, AwsCredential, AwsCredentialProvider};
use object_store::client::HttpRequest;
use pgreel_base::{Error, ErrorKind};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use reqwest::{Method, Url};
use serde::Deserialize;

use crate::cloud::failure::{element, wrap};
use crate::cloud::transport::{Transport, request};
use crate::variables::Variables;

type Result<T> = object_store::Result<T>;

/// How long before their end credentials are renewed.
const MARGIN: Duration = Duration::from_secs(300);
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OUTPUT: u64 = 1 << 20;

pub(super) enum Source {
    /// Prints them as JSON. `name` stands for its words in messages, since they may hold a secret.
    Program {
        name: String,
        words: Vec<String>,
        variables: Variables,
    },
    Container {
        url: Url,
        token: Option<ContainerToken>,
    },
    WebIdentity {
        role: Role,
        token_file: PathBuf,
    },
    Role {
        role: Role,
        caller: AwsCredentialProvider,
    },
}

pub(super) enum ContainerToken {
    Text(String),
    File(PathBuf),
}

/// A role to ask STS for.
pub(super) struct Role {
    pub endpoint: Url,
    pub region: String,
    pub parameters: Vec<(&'static str, String)>,
}

/// What every source answers.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Issued {
    access_key_id: String,
    secret_access_key: String,
    #[serde(alias = "Token")]
    session_token: Option<String>,
    expiration: Option<Timestamp>,
}

pub(super) struct Temporary {
    source: Source,
    transport: Transport,
    current: tokio::sync::Mutex<Option<Current>>,
}

struct Current {
    credential: Arc<AwsCredential>,
    /// Absent if they never expire.
    end: Option<Timestamp>,
    fetched: Timestamp,
}

impl Current {
    fn time_left(&self) -> Duration {
        self.end
            .map_or(Duration::MAX, |end| end.duration_since(Timestamp::now()).try_into().unwrap_or_default())
    }

    /// Within the margin, each attempt to renew waits for half of the time that is left.
    fn is_due(&self) -> bool {
        self.time_left() < MARGIN
            && Timestamp::now().duration_since(self.fetched).unsigned_abs() >= self.time_left()
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Temporary {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        if let Some(fresh) = current.as_ref().filter(|current| !current.is_due()) {
            return Ok(fresh.credential.clone());
        }
        let still_valid = current.take().filter(|old| !old.time_left().is_zero());
        let next = match (self.fetch().await, still_valid) {
            (Ok(new), _) => new,
            (Err(_), Some(old)) => Current { fetched: Timestamp::now(), ..old },
            (Err(error), None) => return Err(error),
        };
        Ok(current.insert(next).credential.clone())
    }
}

impl Temporary {
    pub(super) fn new(source: Source, transport: Transport) -> Temporary {
        Temporary { source, transport, current: Default::default() }
    }

    async fn fetch(&self) -> Result<Current> {
        let (issued, issuer) = match &self.source {
            Source::Program { name, words, variables } => {
                let output = run(words, variables).await.map_err(|why| failed(format!("{name} {why}")))?;
                (serde_json::from_slice(&output).ok(), name.as_str())
            }
            Source::Container { url, token } => {
                let reply = self.transport.exchange(container_request(url, token.as_ref())?).await?;
                (serde_json::from_slice(&reply).ok(), "the container's agent")
            }
            Source::WebIdentity { role, token_file } => {
                let token = [("WebIdentityToken", read_token(token_file)?)];
                let request = role.request("AssumeRoleWithWebIdentity", &token)?;
                (from_sts(&self.transport.exchange(request).await?), "STS")
            }
            Source::Role { role, caller } => {
                let (mut request, caller) =
                    (role.request("AssumeRole", &[])?, caller.get_credential().await?);
                AwsAuthorizer::new(&caller, "sts", &role.region).try_authorize(&mut request, None)?;
                (from_sts(&self.transport.exchange(request).await?), "STS")
            }
        };
        // The answer is not repeated, since it may hold a secret.
        let issued: Issued = issued.filter(Issued::fits_in_headers).ok_or_else(|| {
            failed(format!("{issuer} did not answer with an AccessKeyId and a SecretAccessKey"))
        })?;
        let Issued { access_key_id: key_id, secret_access_key: secret_key, session_token, expiration } =
            issued;
        let token = session_token.filter(|token| !token.is_empty());
        let credential = Arc::new(AwsCredential { key_id, secret_key, token });
        Ok(Current { credential, end: expiration, fetched: Timestamp::now() })
    }
}

impl std::fmt::Debug for Temporary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Temporary").finish_non_exhaustive()
    }
}

impl Issued {
    /// `object_store` panics on a value that does not.
    fn fits_in_headers(&self) -> bool {
        let values = [&self.access_key_id].into_iter().chain(&self.session_token);
        !self.access_key_id.is_empty() && values.into_iter().all(|value| !value.contains(char::is_control))
    }
}

impl Role {
    fn request(&self, action: &str, more: &[(&str, String)]) -> Result<HttpRequest> {
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("Action", action).append_pair("Version", "2011-06-15");
        form.extend_pairs(&self.parameters).extend_pairs(more);
        let mut request = request(Method::POST, &self.endpoint)?;
        request
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"));
        *request.body_mut() = form.finish().into();
        Ok(request)
    }
}

fn from_sts(reply: &Bytes) -> Option<Issued> {
    let credentials = element(std::str::from_utf8(reply).ok()?, "Credentials")?;
    quick_xml::de::from_str(&format!("<Credentials>{credentials}</Credentials>")).ok()
}

fn container_request(url: &Url, token: Option<&ContainerToken>) -> Result<HttpRequest> {
    let mut request = request(Method::GET, url)?;
    let token = match token {
        Some(ContainerToken::Text(text)) => text.clone(),
        Some(ContainerToken::File(path)) => read_token(path)?,
        None => return Ok(request),
    };
    let token = token.parse().map_err(|_| failed("the container's token is not one line of text".into()))?;
    request.headers_mut().insert(AUTHORIZATION, token);
    Ok(request)
}

/// Read for each use, since the platform replaces the file.
fn read_token(path: &Path) -> Result<String> {
    let text = pgreel_base::read_text(path);
    Ok(text.map_err(|error| failed(format!("cannot read {}: {error}", path.display())))?.trim().to_owned())
}

/// What a program prints. Its own messages go where pgreel's do.
async fn run(words: &[String], variables: &Variables) -> std::result::Result<Vec<u8>, String> {
    let mut command = variables.command(&words[0]);
    command.args(&words[1..]).stdin(Stdio::null()).stdout(Stdio::piped());
    let mut child = command.spawn().map_err(|error| format!("cannot be run: {error}"))?;
    let (pipe, (sender, printed)) = (child.stdout.take(), tokio::sync::oneshot::channel());
    std::thread::spawn(move || {
        let mut output = Vec::new();
        let _cut_output_does_not_parse = pipe.map(|pipe| pipe.take(MAX_OUTPUT).read_to_end(&mut output));
        let _ = sender.send(output);
    });
    let finished = tokio::time::timeout(PROGRAM_TIMEOUT, async {
        let output = printed.await.unwrap_or_default();
        loop {
            match child.try_wait().transpose() {
                Some(status) => return (status, output),
                None => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        }
    });
    match finished.await {
        Ok((Ok(status), output)) if status.success() => Ok(output),
        Ok((Ok(status), _)) => Err(format!("ended with {status}")),
        Ok((Err(error), _)) => Err(format!("cannot be waited for: {error}")),
        Err(_) => {
            let _ = child.kill().and_then(|()| child.wait());
            Err(format!("did not end within {} seconds", PROGRAM_TIMEOUT.as_secs()))
        }
    }
}

fn failed(why: String) -> object_store::Error {
    let error = Error::new(ErrorKind::Unavailable, why).while_doing("no credentials");
    wrap(error.with_hint("as the user who runs pgreel, `aws sts get-caller-identity` tries the same login."))
}
