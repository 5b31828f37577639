//! Why a request failed: what that means for the caller, and what to tell the operator.

use std::error::Error;
use std::fmt;

use reqwest::header::HeaderMap;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// The server answered with an error.
    Reply { status: u16, code: String, message: String, region: Option<String> },
    /// There was no connection, or it broke.
    Network(String),
    /// No byte moved for this many seconds.
    Stalled(u64),
    /// TLS refused the server's certificate.
    Untrusted(String),
    /// The server's answer is not one that a store gives.
    Garbled(String),
}

#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub cause: Cause,
    /// The server's host and port. The rest of a URL may hold a secret.
    pub host: String,
    /// Whether the request was for credentials, and not for the store itself.
    pub for_credentials: bool,
    /// Whether an earlier attempt may have taken effect.
    pub repeated: bool,
}

impl Cause {
    pub(super) fn of_reply(status: u16, headers: &HeaderMap, body: &[u8]) -> Cause {
        let body = String::from_utf8_lossy(body);
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        Cause::Reply {
            status,
            code: one_line(element(&body, "Code").or(header("x-ms-error-code")).unwrap_or_default()),
            message: one_line(element(&body, "Message").unwrap_or_default()),
            region: header("x-amz-bucket-region").or(element(&body, "Region")).map(one_line),
        }
    }

    pub(super) fn of_error(error: reqwest::Error) -> Cause {
        let error = error.without_url();
        let root = one_line(&chain(&error).last().unwrap_or(&error).to_string());
        if root.contains("peer certificate") { Cause::Untrusted(root) } else { Cause::Network(root) }
    }

    /// Whether the same request may succeed a moment later.
    pub(super) fn is_transient(&self) -> bool {
        match self {
            // S3 answers 409 to one of two writes that race, before either has won.
            Cause::Reply { status: 409, code, .. } => !code.starts_with("Blob"),
            Cause::Reply { status: 400, code, .. } => {
                ["RequestTimeout", "IncompleteBody", "XAmzContentSHA256Mismatch"].contains(&code.as_str())
            }
            Cause::Reply { status, .. } => matches!(status, 200 | 408 | 429 | 499 | 500 | 502..),
            Cause::Network(_) | Cause::Stalled(_) | Cause::Garbled(_) => true,
            Cause::Untrusted(_) => false,
        }
    }
}

impl Failure {
    /// The transport's failure, which `object_store` has wrapped in its own.
    pub(super) fn within(error: &object_store::Error) -> Option<Failure> {
        chain(error).find_map(|error| error.downcast_ref()).cloned()
    }

    pub(super) fn garbled(error: &object_store::Error) -> Failure {
        let cause = Cause::Garbled(one_line(&error.source().unwrap_or(error).to_string()));
        Failure { cause, host: "the store".into(), for_credentials: false, repeated: true }
    }

    fn reply(&self) -> (u16, &str) {
        match &self.cause {
            Cause::Reply { status, code, .. } if !self.for_credentials => (*status, code),
            _ => (0, ""),
        }
    }

    /// A bare 404 may come from a proxy, and proves nothing.
    pub(super) fn is_missing_object(&self) -> bool {
        matches!(self.reply(), (404, "NoSuchKey" | "BlobNotFound"))
    }

    pub(super) fn is_missing_bucket(&self) -> bool {
        matches!(self.reply(), (404, "NoSuchBucket" | "ContainerNotFound"))
    }

    pub(super) fn is_taken(&self) -> bool {
        matches!(self.reply(), (412 | 304, _) | (409, "BlobAlreadyExists"))
    }

    pub(super) fn is_past_the_end(&self) -> bool {
        self.reply().0 == 416
    }

    pub(super) fn is_garbled(&self) -> bool {
        matches!(self.cause, Cause::Garbled(_))
    }

    pub(super) fn explain(&self) -> pgreel_base::Error {
        let unavailable = |message| pgreel_base::Error::new(pgreel_base::ErrorKind::Unavailable, message);
        let hint = match &self.cause {
            Cause::Untrusted(_) => "if the store has a CA of its own, set ca_file under [storage].",
            _ if self.for_credentials => {
                return unavailable(format!("no credentials: {self}")).with_hint("set the cloud's usual variables, or name files with the keys under [storage] in the settings file.");
            }
            Cause::Reply { status, code, region: Some(region), .. }
                if matches!(status, 301 | 307) || code == "AuthorizationHeaderMalformed" =>
            {
                &format!("the bucket is in {region}. Set AWS_REGION, or region under [storage].")
            }
            Cause::Reply { status, code, .. } => match (status, code.as_str()) {
                (_, "RequestTimeTooSkewed") => "set this host's clock.",
                (_, "InvalidObjectState" | "BlobArchived") => {
                    "the object is in offline storage. Bring it back, and check the bucket's lifecycle rules."
                }
                (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken") => {
                    "check the credentials, and that they may list the bucket and read, write and delete in it."
                }
                (501, _) => "the store must support conditional writes, and all that is set under [storage].",
                _ if self.cause.is_transient() => "the store is failing or overloaded. Try again later.",
                _ => "check the endpoint, the region and the other settings under [storage].",
            },
            Cause::Network(_) | Cause::Stalled(_) => "check the endpoint, and the network on the way to it.",
            Cause::Garbled(_) => "check that the endpoint is the store's, and that no proxy answers for it.",
        };
        unavailable(self.to_string()).with_hint(hint)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = &self.host;
        match &self.cause {
            Cause::Reply { status, code, message, .. } => {
                write!(f, "{host} answered {}", format!("{status} {code}").trim_end())?;
                if message.is_empty() { Ok(()) } else { write!(f, " ({})", message.trim_end_matches('.')) }
            }
            Cause::Network(why) => write!(f, "the connection to {host} failed: {why}"),
            Cause::Stalled(seconds) => write!(f, "{host} was silent for {seconds} seconds"),
            Cause::Untrusted(why) => write!(f, "{host} is not trusted: {why}"),
            Cause::Garbled(why) => write!(f, "{host} gave an unusable answer: {why}"),
        }
    }
}

impl Error for Failure {}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The text of the first element with this name.
pub(super) fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    Some(xml.split_once(&format!("<{name}>"))?.1.split_once(&format!("</{name}>"))?.0)
}

/// A server's words, made fit for a log.
fn one_line(text: &str) -> String {
    text.trim().chars().take_while(|c| !c.is_control()).take(300).collect()
}
