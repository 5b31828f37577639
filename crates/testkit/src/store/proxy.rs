//! An endpoint of a store that misbehaves on demand.

use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::http::{Message, exchange};
use super::{Azurite, Gcs, Minio, azurite, listing, minio};

/// What goes wrong with one request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// Answers with this status, such as 403, 429, 500 or 503. The store sees nothing.
    Status(u16),
    /// Waits, then passes the request on.
    Delay(Duration),
    /// Reads the whole request, then hangs up. The store sees nothing.
    DropRequest,
    /// The store carries out the request, and the client gets no reply.
    LoseReply,
    /// Hangs up halfway through the reply's body.
    CutBody,
    /// Answers 200, blanks and an error document, as S3 may when it completes a multipart upload. The
    /// store sees nothing. Other requests, where S3 never does this, pass.
    ErrorDocument,
    /// The same answer, to any request.
    FalseSuccess,
    /// Answers with this status and a web page, as a gateway in front of the store may. The store sees nothing.
    WebPage(u16),
    /// Reports success for a write whose condition failed, as a store that ignores conditions does.
    IgnoreCondition,
    /// Answers a batch as Azure does when the request inside it gets this status. Other requests pass.
    InsideBatch(u16),
    /// Answers as S3 does to a session token that has expired. The store sees nothing.
    ExpiredToken,
    /// A page of a listing holds at most this many entries. Other requests pass.
    ShortList(usize),
}

impl Fault {
    /// The faults that a client should get past by trying again.
    pub const TRANSIENT: [Self; 10] = [
        Self::Status(429),
        Self::Status(500),
        Self::Status(503),
        Self::Delay(Duration::from_millis(20)),
        Self::DropRequest,
        Self::LoseReply,
        Self::CutBody,
        Self::FalseSuccess,
        Self::WebPage(502),
        Self::ShortList(2),
    ];
}

/// A request that reached the proxy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    pub method: String,
    /// The path, bucket first, and the query.
    pub target: String,
    pub headers: Vec<(String, String)>,
    pub body_len: usize,
}

impl Request {
    pub(super) fn of(message: &Message) -> Request {
        let mut words = message.first_line.split(' ').map(str::to_owned);
        let (method, target) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        Request { method, target, headers: message.headers.clone(), body_len: message.body.len() }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find(|(found, _)| found.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.as_str())
    }

    pub fn is_list(&self) -> bool {
        self.method == "GET" && ["list-type=2", "comp=list"].iter().any(|word| self.target.contains(word))
    }

    pub fn completes_upload(&self) -> bool {
        self.method == "POST" && self.target.contains("uploadId=")
    }
}

type Env = fn(u16) -> Vec<(&'static str, String)>;
type Rule = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

#[derive(Default)]
struct State {
    rule: Option<Rule>,
    latency: Duration,
    history: Vec<(Request, Option<Fault>)>,
    /// The target of each request that was answered in full, with the length of the body.
    replies: Vec<(String, usize)>,
    connections: usize,
    closed: bool,
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<State>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A loopback proxy in front of a [`Minio`] or an [`Azurite`]. It passes everything until it is given a rule; each rule
/// replaces the last.
pub struct FaultyProxy {
    port: u16,
    env: Env,
    state: Shared,
}

impl FaultyProxy {
    pub fn start(store: &Minio) -> Self {
        Self::before(store.port(), minio::env)
    }

    pub fn start_for_azure(store: &Azurite) -> Self {
        Self::before(store.port(), azurite::env)
    }

    /// [`Gcs::env`] reaches the store through it.
    pub fn start_for_google(store: &Gcs) -> Self {
        Self::before(store.port(), |_| Vec::new())
    }

    fn before(upstream: u16, env: Env) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("bind a loopback port");
        let port = listener.local_addr().expect("a bound socket has an address").port();
        let state = Shared::default();
        let shared = state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.lock().closed) {
                let shared = shared.clone();
                shared.lock().connections += 1;
                thread::spawn(move || {
                    let _ = serve(client, upstream, &shared);
                    shared.lock().connections -= 1;
                });
            }
        });
        Self { port, env, state }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The variables that reach the store through this proxy.
    pub fn env(&self) -> Vec<(&'static str, String)> {
        (self.env)(self.port)
    }

    /// Like [`Minio::curl`], through this proxy.
    pub fn curl(&self, method: &str, target: &str) -> Command {
        minio::curl(self.port, method, target)
    }

    /// Asks `rule` about each request.
    pub fn inject(&self, rule: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        self.state.lock().rule = Some(Box::new(rule));
    }

    /// The next requests that match get `faults`, one each. Later ones pass.
    pub fn script(&self, matches: impl Fn(&Request) -> bool + Send + 'static, faults: &[Fault]) {
        let mut faults = Vec::from(faults).into_iter();
        self.inject(move |request| if matches(request) { faults.next() } else { None });
    }

    /// Each request gets one of `faults` with this probability. The seed fixes the fate of the n-th request.
    pub fn inject_at_random(&self, seed: u64, probability: f64, faults: &[Fault]) {
        let (mut random, faults) = (fastrand::Rng::with_seed(seed), faults.to_vec());
        self.inject(move |_| if random.f64() < probability { random.choice(&faults).copied() } else { None });
    }

    /// Removes the rule.
    pub fn heal(&self) {
        self.state.lock().rule = None;
    }

    /// Waits until every client has hung up, and whatever a killed one had sent has been carried out.
    pub fn settle(&self) {
        // Connections are accepted in order, so once this one has been served all earlier ones are counted.
        let mut probe = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).expect("reach the proxy");
        let _ = probe.shutdown(Shutdown::Write).and_then(|()| probe.read(&mut [0]));
        crate::wait_until("the proxy is idle", || self.state.lock().connections == 0);
    }

    /// Delays every request, on top of any fault.
    pub fn set_latency(&self, latency: Duration) {
        self.state.lock().latency = latency;
    }

    /// Every request so far, with the fault that it got.
    pub fn history(&self) -> Vec<(Request, Option<Fault>)> {
        self.state.lock().history.clone()
    }

    /// How many bytes were downloaded so far from the objects whose names hold this text.
    pub fn bytes_read(&self, of: &str) -> u64 {
        self.state
            .lock()
            .replies
            .iter()
            .filter(|(target, _)| target.contains(of))
            .map(|(_, len)| *len as u64)
            .sum()
    }

    /// How many requests got a fault, so that a test can prove that it met some.
    pub fn faults_injected(&self) -> usize {
        self.state.lock().history.iter().filter(|(_, fault)| fault.is_some()).count()
    }
}

impl Drop for FaultyProxy {
    fn drop(&mut self) {
        self.state.lock().closed = true;
        // Wakes the listener, so that it sees the flag.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

/// Serves one connection. Returning hangs up.
fn serve(mut client: TcpStream, upstream: u16, shared: &Shared) -> io::Result<()> {
    client.set_nodelay(true)?;
    let mut input = BufReader::new(client.try_clone()?);
    loop {
        let mut message = Message::read_head(&mut input)?;
        if message.header("Expect").is_some() {
            client.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
        }
        message.read_body(&mut input)?;
        let request = Request::of(&message);

        let (fault, latency) = {
            let mut state = shared.lock();
            if state.closed {
                return Ok(());
            }
            let fault = state.rule.as_mut().and_then(|rule| rule(&request)).filter(|fault| match fault {
                Fault::ErrorDocument => request.completes_upload(),
                Fault::InsideBatch(_) => request.target.contains("comp=batch"),
                Fault::ShortList(_) => request.is_list(),
                _ => true,
            });
            state.history.push((request.clone(), fault));
            (fault, state.latency)
        };
        thread::sleep(latency + if let Some(Fault::Delay(delay)) = fault { delay } else { Duration::ZERO });

        let mut reply = match fault {
            Some(Fault::DropRequest) => return Ok(()),
            Some(Fault::Status(status)) => error_reply(status),
            Some(Fault::ErrorDocument | Fault::FalseSuccess) => error_reply(200),
            Some(Fault::InsideBatch(status)) => batch_reply(status),
            Some(Fault::ExpiredToken) => Message::error(400, "ExpiredToken"),
            Some(Fault::WebPage(status)) => {
                Message::new(&format!("HTTP/1.1 {status} Gateway"), &[], b"<html><p>Sorry.</p></html>".into())
            }
            _ => exchange(upstream, &message)?,
        };
        match fault {
            Some(Fault::LoseReply) => return Ok(()),
            Some(Fault::CutBody) => {
                reply.body.truncate(reply.body.len() / 2);
                return reply.write(&mut client);
            }
            Some(Fault::ShortList(limit)) => {
                if let Some(page) = listing::shorten(&String::from_utf8_lossy(&reply.body), limit) {
                    reply.set_body(page.into());
                }
            }
            Some(Fault::IgnoreCondition) if reply.status() == Some(412) => {
                reply = Message::new("HTTP/1.1 200 OK", &[("ETag", "\"0\"")], Vec::new());
            }
            _ if request.method == "HEAD" => reply.body.clear(),
            _ => {}
        }
        shared.lock().replies.push((request.target, reply.body.len()));
        reply.write(&mut client)?;
    }
}

fn batch_reply(status: u16) -> Message {
    let code = if status == 403 { "AuthorizationPermissionMismatch" } else { "ServerBusy" };
    let body = format!(
        "--reply\r\nContent-Type: application/http\r\nContent-ID: 0\r\n\r\n\
         HTTP/1.1 {status} Refused\r\nx-ms-error-code: {code}\r\n\r\n\r\n--reply--"
    );
    Message::new("HTTP/1.1 202 Accepted", &[("Content-Type", "multipart/mixed; boundary=reply")], body.into())
}

fn error_reply(status: u16) -> Message {
    let code = match status {
        403 => "AccessDenied",
        404 => "NoSuchKey",
        409 => "ConditionalRequestConflict",
        429 | 503 => "SlowDown",
        _ => "InternalError",
    };
    let blanks = if status == 200 { "\n   \n" } else { "" };
    let body = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>{blanks}\
         <Error><Code>{code}</Code><Message>An injected fault.</Message></Error>"
    );
    Message::new(&format!("HTTP/1.1 {status} {code}"), &[("Content-Type", "application/xml")], body.into())
}
