//! A mock of the XML API of Google Cloud Storage: objects, the condition on their generation, ranges and listings.
//!
//! It follows Google's reference of headers and parameters, and was never compared with the service.

use std::collections::{BTreeMap, HashMap};
use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;

use super::http::Message;
use super::{Mock, Request};
use crate::{Run, TempDir, command, scratch};

const PAGE_LEN: usize = 1000;

struct Object {
    content: Vec<u8>,
    modified: Timestamp,
}

type Objects = BTreeMap<String, Object>;

/// One empty bucket, in memory.
pub struct Gcs {
    server: Mock,
    dir: TempDir,
}

impl Gcs {
    /// With each character that the client escapes.
    pub const BUCKET: &str = "pgreel-test_1.example";

    pub fn start() -> Self {
        let (dir, mut objects) = (scratch(), Objects::new());
        Self { server: Mock::of_messages(move |request, body| answer(&mut objects, request, body)), dir }
    }

    pub fn port(&self) -> u16 {
        self.server.port()
    }

    /// The location of a repository in the bucket.
    pub fn url(&self, prefix: &str) -> String {
        format!("gs://{}/{prefix}", Self::BUCKET)
    }

    /// A service account whose requests go to this loopback port. It signs its own tokens, and so asks nobody.
    pub fn env(&self, port: u16) -> Vec<(&'static str, String)> {
        let account = serde_json::json!({
            "type": "service_account",
            "private_key": command("openssl").args(["genpkey", "-algorithm", "RSA"]).succeed(),
            "private_key_id": "test",
            "client_email": "pgreel@test.invalid",
            "gcs_base_url": format!("http://127.0.0.1:{port}"),
        });
        let path = self.dir.path().join(format!("{port}.json"));
        fs::write(&path, account.to_string()).expect("write the account");
        vec![("GOOGLE_SERVICE_ACCOUNT", path.display().to_string())]
    }
}

fn answer(objects: &mut Objects, request: &Request, body: Vec<u8>) -> Message {
    let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
    let (bucket, key) = path[1..].split_once('/').unwrap_or((&path[1..], ""));
    let [bucket, key] = [bucket, key].map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned());
    let token = request.header("Authorization").and_then(|value| value.strip_prefix("Bearer "));
    if token.is_none_or(|token| token.split('.').count() != 3) {
        return Message::error(401, "AuthenticationRequired");
    } else if bucket != Gcs::BUCKET {
        return Message::error(404, "NoSuchBucket");
    }
    let only_if_absent = request.header("x-goog-if-generation-match") == Some("0");
    match (request.method.as_str(), objects.get(&key)) {
        ("GET", _) if key.is_empty() => list(objects, query),
        ("PUT", _) if request.header("Content-Length").is_none() => {
            Message::error(411, "MissingContentLength")
        }
        ("PUT", Some(_)) if only_if_absent => Message::error(412, "PreconditionFailed"),
        ("PUT", _) => {
            let object = Object { content: body, modified: Timestamp::now() };
            let reply = object.reply("200 OK", Vec::new());
            objects.insert(key, object);
            reply
        }
        ("GET", Some(object)) => object.read(request.header("Range")),
        ("DELETE", Some(_)) => {
            objects.remove(&key);
            Message::new("HTTP/1.1 204 No Content", &[], Vec::new())
        }
        ("GET" | "DELETE", None) => Message::error(404, "NoSuchKey"),
        _ => Message::error(405, "MethodNotAllowed"),
    }
}

impl Object {
    fn reply(&self, status: &str, body: Vec<u8>) -> Message {
        let generation = self.modified.as_microsecond().to_string();
        let modified = self.modified.strftime("%a, %d %b %Y %H:%M:%S GMT").to_string();
        let tag = format!("\"{generation}\"");
        let headers = [("ETag", &*tag), ("Last-Modified", &modified), ("x-goog-generation", &generation)];
        Message::new(&format!("HTTP/1.1 {status}"), &headers, body)
    }

    fn read(&self, range: Option<&str>) -> Message {
        let Some((first, last)) = range.and_then(|range| range.strip_prefix("bytes=")?.split_once('-'))
        else {
            return self.reply("200 OK", self.content.clone());
        };
        let len = self.content.len();
        let Some(first) = first.parse().ok().filter(|&first: &usize| first < len) else {
            return Message::error(416, "InvalidRange");
        };
        let last = last.parse().unwrap_or(usize::MAX).min(len - 1);
        let mut reply = self.reply("206 Partial Content", self.content[first..=last].to_vec());
        reply.headers.push(("Content-Range".into(), format!("bytes {first}-{last}/{len}")));
        reply
    }
}

/// Its token is the last name in Base64, which is what [`FaultyProxy`](crate::FaultyProxy) gives a page that it cuts.
fn list(objects: &Objects, query: &str) -> Message {
    let query: HashMap<_, _> = form_urlencoded::parse(query.as_bytes()).collect();
    let value = |name| query.get(name).map_or("", |value| value);
    if (value("list-type"), value("delimiter")) != ("2", "/") {
        return Message::error(400, "InvalidArgument");
    }
    let (prefix, after) =
        (value("prefix"), BASE64_STANDARD.decode(value("continuation-token")).unwrap_or_default());
    let mut entries = BTreeMap::new();
    for (key, Object { content, modified }) in objects {
        let Some(name) = key.strip_prefix(prefix) else { continue };
        if let Some((folder, _)) = name.split_once('/') {
            let name = format!("{prefix}{folder}/");
            entries.insert(name.clone(), format!("<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>"));
        } else {
            let (generation, size) = (modified.as_microsecond(), content.len());
            let element = format!(
                "<Contents><Key>{key}</Key><Generation>{generation}</Generation><MetaGeneration>1</MetaGeneration>\
                 <LastModified>{modified:.3}</LastModified><ETag>\"{generation}\"</ETag><Size>{size}</Size></Contents>"
            );
            entries.insert(key.clone(), element);
        }
    }
    entries.retain(|name, _| name.as_bytes() > &after[..]);
    let end = match entries.keys().nth(PAGE_LEN - 1).filter(|_| entries.len() > PAGE_LEN) {
        Some(last) => format!(
            "<IsTruncated>true</IsTruncated><NextContinuationToken>{}</NextContinuationToken>",
            BASE64_STANDARD.encode(last)
        ),
        None => "<IsTruncated>false</IsTruncated>".into(),
    };
    let elements: String = entries.into_values().take(PAGE_LEN).collect();
    let body = format!(
        "<?xml version='1.0' encoding='UTF-8'?><ListBucketResult xmlns='http://doc.s3.amazonaws.com/2006-03-01'>\
         <Name>{}</Name>{end}{elements}</ListBucketResult>",
        Gcs::BUCKET
    );
    Message::new("HTTP/1.1 200 OK", &[("Content-Type", "application/xml")], body.into())
}
