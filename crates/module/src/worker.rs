//! The worker process, and the lines exchanged with it.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use crate::os;

const MAX_REPLY: usize = 64 << 10;
/// How long a worker gets to end, whether asked or killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub enum Reply {
    Archived,
    Failed(String),
}

/// Why a worker is of no further use.
pub enum Fault {
    Gone,
    Garbled(String),
    /// It has not answered within this time.
    Hung(Duration),
}

pub struct Worker {
    child: Child,
    requests: ChildStdin,
    replies: ChildStdout,
    command_line: Vec<OsString>,
    /// The path that it has been asked for and has not answered.
    pending: Option<String>,
    asked_at: Instant,
    line: Vec<u8>,
}

impl Worker {
    pub fn start(command_line: &[OsString]) -> io::Result<Self> {
        let (program, arguments) = command_line.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        os::isolate(&mut command);
        let mut child = command.spawn()?;
        let (requests, replies) =
            child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        // A worker that does not read must not be able to block us.
        os::set_nonblocking(&requests)?;
        Ok(Self {
            child,
            requests,
            replies,
            command_line: command_line.into(),
            pending: None,
            asked_at: Instant::now(),
            line: Vec::new(),
        })
    }

    /// Whether it runs with these settings, and is not busy with another file than `path`.
    pub fn suits(&self, command_line: &[OsString], path: &str) -> bool {
        self.command_line == command_line && self.pending.as_ref().is_none_or(|pending| pending == path)
    }

    /// Whether it ended between requests. An end during one is a [`Fault`].
    pub fn died_idle(&mut self) -> bool {
        self.pending.is_none() && !self.is_running()
    }

    fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Asks for `path`, unless that request is still open. The archiver ignores SIGPIPE.
    pub fn request(&mut self, path: &str) -> Result<(), Fault> {
        if self.pending.is_none() {
            self.requests.write_all(format!("{path}\n").as_bytes()).map_err(|_| Fault::Gone)?;
            self.pending = Some(path.into());
            self.asked_at = Instant::now();
        }
        Ok(())
    }

    /// The time since the last request, which may have been made in an earlier attempt at the same file.
    pub fn busy_for(&self) -> Duration {
        self.asked_at.elapsed()
    }

    /// Waits up to `timeout` for the reply about the file called `name`.
    pub fn reply(&mut self, name: &str, timeout: Duration) -> Result<Option<Reply>, Fault> {
        if !os::wait_readable(&self.replies, timeout) {
            // The pipe outlives a worker whose children hold it open.
            return if self.is_running() { Ok(None) } else { Err(Fault::Gone) };
        }
        let mut buffer = [0; 1024];
        match self.replies.read(&mut buffer) {
            Ok(0) | Err(_) => return Err(Fault::Gone),
            Ok(count) => self.line.extend_from_slice(&buffer[..count]),
        }
        if !self.line.contains(&b'\n') && self.line.len() < MAX_REPLY {
            return Ok(None);
        }
        let text = String::from_utf8_lossy(&self.line);
        let line = text.strip_suffix('\n').filter(|line| !line.contains('\n'));
        let reply = match line.and_then(|line| line.split_once(' ')) {
            Some(("ok", archived)) if archived == name => Reply::Archived,
            Some(("error", message)) => Reply::Failed(message.into()),
            _ => return Err(Fault::Garbled(text.chars().take(100).collect())),
        };
        self.line.clear();
        self.pending = None;
        Ok(Some(reply))
    }

    /// Ends the process: by closing its input if it is idle, else or after that by SIGKILL.
    ///
    /// A process that is stuck in the kernel, as on a dead NFS mount, outlasts even that. It is handed back.
    pub fn stop(self) -> Result<ExitStatus, Child> {
        let Self { mut child, requests, pending, .. } = self;
        drop(requests);
        let voluntary = if pending.is_none() { wait_briefly(&mut child) } else { None };
        let status = voluntary.or_else(|| child.kill().ok().and_then(|()| wait_briefly(&mut child)));
        status.ok_or(child)
    }
}

fn wait_briefly(child: &mut Child) -> Option<ExitStatus> {
    let start = Instant::now();
    loop {
        match child.try_wait() {
            Ok(None) if start.elapsed() < EXIT_TIMEOUT => std::thread::sleep(Duration::from_millis(2)),
            outcome => return outcome.ok().flatten(),
        }
    }
}
