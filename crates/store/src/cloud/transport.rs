//! Sends the requests that `object_store` has signed, until one gets a whole and sensible reply or time is up.
//!
//! Repeating a request is always safe here: a conditional write that meets its own first attempt is told apart by its
//! caller. Replies are read to their end first, so a cut one is retried like any other, and a listing page by page.

use std::convert::Infallible;
use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use http_body_util::BodyExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientOptions, RetryConfig};
use pgreel_base::{Result, lock, random, refused};
use reqwest::header::{CONTENT_LENGTH, ETAG, HeaderMap};
use reqwest::{Body, Certificate, Client, Method, Request, StatusCode, Url};

use super::failure::{Cause, Failure, element, wrap};
use crate::StoreOptions;

/// A request may take any time, as long as its bytes keep moving.
const SILENCE: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// An upload shows that it is alive each time it takes this much.
const CHUNK_LEN: usize = 64 << 10;

#[derive(Clone, Debug)]
pub(super) struct Transport {
    shared: Arc<Shared>,
    /// Whether it talks to those who hand out credentials, and not to the store.
    for_credentials: bool,
}

#[derive(Debug)]
struct Shared {
    endpoint: Option<Url>,
    certificates: Vec<Certificate>,
    patience: Duration,
    /// Without and with the system's certificates. Loading those takes longer than a request, so it waits for need.
    clients: [OnceLock<Result<Client, Cause>>; 2],
    /// Since when nothing has worked. During an outage each new request gets one attempt, so that work on a thousand
    /// objects fails as soon as work on one.
    failing_since: Mutex<Option<Instant>>,
}

/// A request that can be sent again.
struct Outgoing {
    method: Method,
    url: Url,
    headers: HeaderMap,
    body: Vec<Bytes>,
}

/// For `object_store`, whose own retries would multiply these.
pub(super) fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

pub(super) fn request(method: Method, url: &Url) -> object_store::Result<HttpRequest> {
    let mut request = HttpRequest::new(Bytes::new().into());
    (*request.method_mut(), *request.uri_mut()) = (method, url.as_str().parse().map_err(wrap)?);
    Ok(request)
}

impl Transport {
    pub(super) fn new(
        endpoint: Option<Url>,
        ca_file: Option<&Path>,
        options: &StoreOptions,
    ) -> Result<Transport> {
        let shared = Shared {
            endpoint,
            certificates: ca_file.map(read_certificates).transpose()?.unwrap_or_default(),
            patience: options.patience()?,
            clients: Default::default(),
            failing_since: Mutex::default(),
        };
        Ok(Transport { shared: Arc::new(shared), for_credentials: false })
    }

    pub(super) fn for_credentials(&self) -> Transport {
        Transport { for_credentials: true, ..self.clone() }
    }

    /// The body of the reply to a request that `object_store` did not make.
    pub(super) async fn exchange(&self, request: HttpRequest) -> object_store::Result<Bytes> {
        self.call(request).await.map_err(wrap)?.into_body().bytes().await.map_err(wrap)
    }

    /// Waits longer after each failure, and for a random time, so that threads which failed together part.
    pub(super) async fn pause(&self, failures: u32) {
        let longest = self.shared.patience / 256 * (1 << failures.min(5));
        tokio::time::sleep(longest.mul_f64(0.5 + f64::from(random::<1>()[0]) / 512.0)).await;
    }

    fn client(&self, url: &Url) -> Result<&Client, Cause> {
        let Shared { endpoint, certificates, clients, .. } = &*self.shared;
        let has_own_ca =
            !certificates.is_empty() && endpoint.as_ref().is_some_and(|own| own.origin() == url.origin());
        let needs_system = url.scheme() == "https" && !has_own_ca;
        let build = || {
            let builder = Client::builder()
                .user_agent(concat!("pgreel/", env!("CARGO_PKG_VERSION")))
                .http1_only()
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
                // S3 hangs up on a connection that has been idle for 20 seconds.
                .pool_idle_timeout(Duration::from_secs(15));
            let own = certificates.iter().cloned();
            let builder =
                if needs_system { builder.tls_certs_merge(own) } else { builder.tls_certs_only(own) };
            builder.build().map_err(|error| match Cause::of_error(error) {
                Cause::Network(why) => Cause::Untrusted(why),
                other => other,
            })
        };
        clients[usize::from(needs_system)].get_or_init(build).as_ref().map_err(Cause::clone)
    }

    async fn send(&self, request: &Outgoing) -> Result<HttpResponse, Failure> {
        let (url, for_credentials) = (&request.url, self.for_credentials);
        // Outside a cloud, nothing ever answers where a machine's own credentials would be.
        let patience =
            if for_credentials { self.shared.patience.min(CONNECT_TIMEOUT) } else { self.shared.patience };
        let (mut failures, mut first_failure) = (0, None);
        loop {
            let cause = match self.attempt(request).await {
                Ok(reply) => {
                    *lock(&self.shared.failing_since) = None;
                    return Ok(reply);
                }
                Err(cause) => cause,
            };
            let again = if cause.is_transient() {
                let silent = if matches!(cause, Cause::Stalled(_)) { SILENCE } else { Duration::ZERO };
                let began = Instant::now().checked_sub(silent).unwrap_or_else(Instant::now);
                let outage = *lock(&self.shared.failing_since).get_or_insert(began);
                outage.min(*first_failure.get_or_insert(began)).elapsed() < patience
            } else {
                *lock(&self.shared.failing_since) = None;
                false
            };
            let host = url.authority().rsplit('@').next().unwrap_or_default().to_owned();
            let failure = Failure { cause, host, for_credentials, repeated: failures > 0 };
            if !again {
                return Err(failure);
            }
            tracing::debug!("trying again: {failure}");
            self.pause(failures).await;
            failures += 1;
        }
    }

    async fn attempt(&self, outgoing: &Outgoing) -> Result<HttpResponse, Cause> {
        let client = self.client(&outgoing.url)?;
        let moved = Arc::new(Mutex::new(Instant::now()));
        let mut exchange = pin!(async {
            let mut reply = client.execute(outgoing.to_request(moved.clone())).await?;
            let mut body = Vec::with_capacity(reply.content_length().unwrap_or(0).min(32 << 20) as usize);
            *lock(&moved) = Instant::now();
            while let Some(chunk) = reply.chunk().await? {
                body.extend_from_slice(&chunk);
                *lock(&moved) = Instant::now();
            }
            Ok((reply.status(), std::mem::take(reply.headers_mut()), body))
        });
        let (status, headers, body) = loop {
            let left = SILENCE.saturating_sub(lock(&moved).elapsed());
            match tokio::time::timeout(left, &mut exchange).await {
                Ok(reply) => break reply.map_err(Cause::of_error)?,
                Err(_) if lock(&moved).elapsed() >= SILENCE => return Err(Cause::Stalled(SILENCE.as_secs())),
                Err(_) => {}
            }
        };
        outgoing.judge(status, &headers, &body)?;
        let mut reply = HttpResponse::new(Bytes::from(body).into());
        (*reply.status_mut(), *reply.headers_mut()) = (status, headers);
        Ok(reply)
    }
}

impl Outgoing {
    fn to_request(&self, moved: Arc<Mutex<Instant>>) -> Request {
        let mut request = Request::new(self.method.clone(), self.url.clone());
        *request.headers_mut() = self.headers.clone();
        let len: usize = self.body.iter().map(Bytes::len).sum();
        if len > 0 {
            request.headers_mut().insert(CONTENT_LENGTH, len.into());
            let chunks = self.body.clone().into_iter().map(move |chunk| {
                *lock(&moved) = Instant::now();
                Ok::<_, Infallible>(chunk)
            });
            *request.body_mut() = Some(Body::wrap_stream(stream::iter(chunks)));
        }
        request
    }

    /// A status of 200 is not enough. `expire` deletes what a listing leaves out, so a page must prove itself whole.
    fn judge(&self, status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Result<(), Cause> {
        let refusal = || Err(Cause::of_reply(status.as_u16(), headers, body));
        let asks =
            |name: &str, value: &str| self.url.query_pairs().any(|pair| pair.0 == name && pair.1 == value);
        let is_listing = asks("list-type", "2") || asks("comp", "list") || asks("versions", "");
        if !status.is_success() {
            return refusal();
        } else if self.method == Method::GET && headers.contains_key(ETAG) && !is_listing {
            return Ok(());
        }
        let text = String::from_utf8_lossy(body);
        let text = text.trim_end();
        if asks("comp", "batch") {
            return Cause::within_batch(text).map_or(Ok(()), Err);
        } else if text.ends_with("</Error>") {
            return refusal();
        }
        let ends = ["</ListBucketResult>", "</EnumerationResults>", "</ListVersionsResult>"];
        let is_whole = ends.iter().any(|end| text.ends_with(end));
        let is_unset = |name| element(text, name).is_none_or(str::is_empty);
        let leads_nowhere = element(text, "IsTruncated") == Some("true")
            && is_unset("NextContinuationToken")
            && (!asks("versions", "") || is_unset("NextKeyMarker"));
        if is_listing && (!is_whole || leads_nowhere) {
            return Err(Cause::Garbled("a listing is not complete".into()));
        }
        Ok(())
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (head, body) = request.into_parts();
        let url = Url::parse(&head.uri.to_string());
        let url = url.map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        let parts: Vec<Bytes> = body.into_data_stream().try_collect().await?;
        let body = parts.iter().flat_map(|part| part.chunks(CHUNK_LEN).map(|chunk| part.slice_ref(chunk)));
        let outgoing = Outgoing { method: head.method, url, headers: head.headers, body: body.collect() };
        self.send(&outgoing).await.map_err(|failure| HttpError::new(HttpErrorKind::Unknown, failure))
    }
}

fn read_certificates(path: &Path) -> Result<Vec<Certificate>> {
    let pem = std::fs::read(path)
        .map_err(|error| refused!("cannot read the CA file {}: {error}", path.display()))?;
    let certificates = Certificate::from_pem_bundle(&pem).ok().filter(|found| !found.is_empty());
    certificates.ok_or_else(|| refused!("the CA file {} holds no certificate in PEM format", path.display()))
}
