//! Why a request failed: what that means for the caller, and what to tell the operator.

use std::error::Error;
use std::fmt;

use reqwest::header::HeaderMap;

#[derive(Clone, Debug)]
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
    /// There were no credentials to sign the request with.
    NoLogin(pgreel_base::Error),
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

    /// Azure takes a deletion only as a batch, and answers 202 with the deletion's own reply in the body.
    pub(super) fn within_batch(body: &str) -> Option<Cause> {
        let status = body.lines().find_map(|line| line.strip_prefix("HTTP/1.1 ")?.get(..3)?.parse().ok());
        let code = body.lines().find_map(|line| line.strip_prefix("x-ms-error-code:")).unwrap_or_default();
        let message = one_line(element(body, "Message").unwrap_or_default());
        match status {
            Some(200..300) => None,
            Some(status) => Some(Cause::Reply { status, code: one_line(code), message, region: None }),
            None => Some(Cause::Garbled("a batch has no reply to its request".into())),
        }
    }

    pub(super) fn of_error(error: reqwest::Error) -> Cause {
        let error = error.without_url();
        let root = one_line(&chain(&error).last().unwrap_or(&error).to_string());
        let is_certificate = |error: &(dyn Error + 'static)| {
            matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
        };
        if chain(&error).any(is_certificate) { Cause::Untrusted(root) } else { Cause::Network(root) }
    }

    /// Whether the same request may succeed a moment later.
    pub(super) fn is_transient(&self) -> bool {
        match self {
            // S3 answers 409 to one of two writes that race, before either has won.
            Cause::Reply { status: 409, code, .. } => !code.starts_with("Blob"),
            Cause::Reply { status: 400, code, .. } => {
                let in_transit = [
                    "IncompleteBody",
                    "BadDigest",
                    "XAmzContentSHA256Mismatch",
                    "XAmzContentChecksumMismatch",
                ];
                code == "RequestTimeout" || code == "Throttling" || in_transit.contains(&code.as_str())
            }
            Cause::Reply { status, .. } => matches!(status, 200 | 408 | 429 | 499 | 500 | 502..),
            Cause::Network(_) | Cause::Stalled(_) | Cause::Garbled(_) => true,
            Cause::Untrusted(_) | Cause::NoLogin(_) => false,
        }
    }
}

impl Failure {
    /// The transport's failure, which `object_store` has wrapped in its own.
    pub(super) fn within(error: &object_store::Error) -> Option<Failure> {
        let no_login = || {
            let cause = Cause::NoLogin(chain(error).find_map(|error| error.downcast_ref()).cloned()?);
            Some(Failure { cause, host: String::new(), for_credentials: true, repeated: false })
        };
        chain(error).find_map(|error| error.downcast_ref()).cloned().or_else(no_login)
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

    /// Whether the store knows who asks, and does not let them do this.
    pub(super) fn is_forbidden(&self) -> bool {
        let codes = ["AccessDenied", "AuthorizationPermissionMismatch"];
        matches!(self.reply(), (403, code) if codes.contains(&code))
    }

    /// Whether newer credentials might be let in.
    pub(super) fn may_be_stale_login(&self) -> bool {
        match &self.cause {
            Cause::Reply { status: 400, code, .. } => {
                self.for_credentials
                    || ["ExpiredToken", "InvalidToken", "TokenRefreshRequired"].contains(&code.as_str())
            }
            Cause::Reply { status, .. } => matches!(status, 401 | 403),
            Cause::NoLogin(_) => true,
            _ => false,
        }
    }

    pub(super) fn is_not_implemented(&self) -> bool {
        self.reply().0 == 501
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
            Cause::NoLogin(error) => return error.clone(),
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
                (501, _) => {
                    "the store must support conditional writes, and all that is set under [storage]. If it takes no checksums, set checksum = false there."
                }
                (400, "InvalidArgument" | "InvalidRequest") => {
                    "check the settings under [storage]. If the store takes no checksums, set checksum = false there."
                }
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
            Cause::NoLogin(error) => f.write_str(error.message()),
        }
    }
}

impl Error for Failure {}

/// An error of ours, on its way through `object_store`.
pub(super) fn wrap(error: impl Error + Send + Sync + 'static) -> object_store::Error {
    object_store::Error::Generic { store: "pgreel", source: Box::new(error) }
}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    // The source of an I/O error is that of the error inside it, which would thus be passed over.
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<std::io::Error>() {
        Some(outer) => outer.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    })
}

/// The text of the first element with this name.
pub(super) fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    Some(xml.split_once(&format!("<{name}>"))?.1.split_once(&format!("</{name}>"))?.0)
}

/// A server's words, made fit for a log.
fn one_line(text: &str) -> String {
    text.trim().chars().take_while(|c| !c.is_control()).take(300).collect()
}
