//! One connection, made by the system's `ssh`. Any number of threads have requests on it at once.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use pgreel_base::{lock, refused};

use super::Address;
use super::packet::{Failure, Reply, Request, Result, kind};
use crate::StoreOptions;

const VERSION: u32 = 3;
const MAX_PACKET_LEN: usize = 1 << 20;
/// ssh notices a dead network sooner. This is for a server whose disk hangs.
const SILENCE: Duration = Duration::from_secs(60);

/// These outrank every file of ssh's. Nobody is there to answer a prompt or to judge an unknown host key.
const SSH_OPTIONS: [&str; 13] = [
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "NoHostAuthenticationForLocalhost=no",
    "ConnectTimeout=15",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ClearAllForwardings=yes",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "RequestTTY=no",
    "LogLevel=ERROR",
];

pub(super) struct Session {
    ssh: Mutex<Child>,
    /// What ssh has printed.
    messages: File,
    /// A thread does the writing, so that a full pipe blocks nobody. Each caller has a bounded number of requests here.
    outgoing: Sender<Vec<u8>>,
    state: Arc<Mutex<State>>,
    extensions: Vec<Bytes>,
}

struct State {
    /// By the ids of their requests. Absent once the connection has ended.
    waiting: Option<HashMap<u32, Sender<Reply>>>,
    last_id: u32,
    heard: Instant,
}

/// The reply to a request that was sent.
pub(super) struct Pending<'a> {
    session: &'a Session,
    reply: Receiver<Reply>,
}

impl Session {
    pub(super) fn start(address: &Address, options: &StoreOptions) -> Result<Session> {
        let cannot_run = |error| {
            Failure::Other(
                refused!("cannot run ssh: {error}")
                    .with_hint("install OpenSSH's client, and put it on PATH."),
            )
        };
        let messages = rustix::fs::memfd_create("ssh", rustix::fs::MemfdFlags::CLOEXEC);
        let messages = File::from(messages.map_err(|errno| cannot_run(errno.into()))?);
        let mut command = options.variables.command("ssh");
        if let Some(path) = &options.ssh_config_file {
            command.arg("-F").arg(path);
        }
        command.args(SSH_OPTIONS.iter().flat_map(|option| ["-o", option]));
        command.args(address.user.iter().flat_map(|user| ["-l", user]));
        command.args(address.port.iter().flat_map(|port| ["-p".into(), port.to_string()]));
        command.args(["-s", "--", address.host.trim_matches(['[', ']']), "sftp"]);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(messages.try_clone().map_err(cannot_run)?);
        // Ctrl-C must leave it alive, to release leases. It ends when its input does.
        let mut ssh = command.process_group(0).spawn().map_err(cannot_run)?;

        let (mut input, output) = ssh.stdin.take().zip(ssh.stdout.take()).expect("both are piped");
        let (outgoing, packets) = mpsc::channel::<Vec<u8>>();
        thread::spawn(move || packets.iter().try_for_each(|packet| input.write_all(&packet)));
        // The first packet each way has the version where all others have an id.
        let state = State { waiting: Some(HashMap::new()), last_id: VERSION - 1, heard: Instant::now() };
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        thread::spawn(move || {
            hand_out_replies(BufReader::new(output), &shared);
            lock(&shared).waiting = None;
        });
        let mut session = Session { ssh: Mutex::new(ssh), messages, outgoing, state, extensions: Vec::new() };
        let mut greeting = session.ask(Request::new(kind::INIT), kind::VERSION)?;
        while !greeting.body.is_empty() {
            let (name, _version) = (greeting.string()?, greeting.string()?);
            session.extensions.push(name);
        }
        Ok(session)
    }

    pub(super) fn has_extension(&self, name: &str) -> bool {
        self.extensions.iter().any(|offered| offered == name)
    }

    pub(super) fn is_open(&self) -> bool {
        lock(&self.state).waiting.is_some()
    }

    pub(super) fn send(&self, request: Request) -> Pending<'_> {
        let ((sender, reply), mut state) = (mpsc::channel(), lock(&self.state));
        let id = state.last_id.wrapping_add(1);
        state.last_id = id;
        if let Some(waiting) = &mut state.waiting {
            waiting.insert(id, sender);
            let _noticed_by_the_reader = self.outgoing.send(request.finish(id));
        }
        Pending { session: self, reply }
    }

    pub(super) fn ask(&self, request: Request, wanted: u8) -> Result<Reply> {
        self.send(request).wait(wanted)
    }

    /// A request whose reply is a status alone.
    pub(super) fn order(&self, request: Request) -> Result<()> {
        self.ask(request, kind::STATUS).map(drop)
    }

    fn end(&self) {
        lock(&self.state).waiting = None;
        let mut ssh = lock(&self.ssh);
        let _ = ssh.kill().and_then(|()| ssh.wait());
    }

    fn last_words(&self) -> String {
        // It closes its output a moment before it says why.
        let began = Instant::now();
        while matches!(lock(&self.ssh).try_wait(), Ok(None)) && began.elapsed() < Duration::from_millis(500) {
            thread::sleep(Duration::from_millis(5));
        }
        let mut text = [0; 4096];
        let start = self.messages.metadata().map_or(0, |file| file.len().saturating_sub(text.len() as u64));
        let len = self.messages.read_at(&mut text, start).unwrap_or(0);
        String::from_utf8_lossy(&text[..len])
            .replace(|c: char| c.is_control() && c != '\n', "")
            .trim()
            .to_owned()
    }
}

impl Pending<'_> {
    pub(super) fn wait(self, wanted: u8) -> Result<Reply> {
        let mut left = SILENCE;
        loop {
            match self.reply.recv_timeout(left) {
                Ok(reply) => return reply.of_kind(wanted),
                Err(RecvTimeoutError::Disconnected) => return Err(Failure::Lost(self.session.last_words())),
                Err(RecvTimeoutError::Timeout) => {
                    left = SILENCE.saturating_sub(lock(&self.session.state).heard.elapsed())
                }
            }
            if left.is_zero() {
                self.session.end();
                return Err(Failure::Lost(format!(
                    "The server was silent for {} seconds.",
                    SILENCE.as_secs()
                )));
            }
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.end();
    }
}

/// Returns when the connection ends, or carries something else than replies.
fn hand_out_replies(mut input: impl Read, state: &Mutex<State>) -> Option<()> {
    loop {
        let mut len = [0; 4];
        input.read_exact(&mut len).ok()?;
        let mut packet =
            vec![0; Some(u32::from_be_bytes(len) as usize).filter(|&len| len <= MAX_PACKET_LEN)?];
        input.read_exact(&mut packet).ok()?;
        let mut body = Bytes::from(packet);
        let (kind, id) = (body.try_get_u8().ok()?, body.try_get_u32().ok()?);
        let mut state = lock(state);
        state.heard = Instant::now();
        let _nobody_waits_for_some = state.waiting.as_mut()?.remove(&id)?.send(Reply { kind, body });
    }
}
