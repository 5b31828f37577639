//! Running programs in a clean environment.

use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output, Stdio};
use std::sync::LazyLock;
use std::{fmt, fs};

/// Variables that could point a test at the developer's own servers, repositories or cloud accounts.
const SCRUBBED: [&str; 7] = ["PG", "AWS_", "AZURE_", "GOOGLE_", "WALG_", "MINIO_", "XDG_"];

/// A command that runs as the servers' user, with an empty home directory and without the caller's
/// `PG*`, `PGREEL_*`, cloud and proxy variables.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    crate::drop_root();
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if SCRUBBED.iter().any(|prefix| upper.starts_with(prefix)) || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    let home = home();
    command.current_dir(home).env("HOME", home).env("LC_ALL", "C").stdin(Stdio::null());
    command.env_remove("USER").env_remove("LOGNAME").env_remove("TMPDIR");
    command
}

fn home() -> &'static Path {
    static HOME: LazyLock<PathBuf> = LazyLock::new(|| {
        let home = crate::cache().join("home");
        // The host's own settings may name a real server. A user's file, though empty, is read instead.
        if Path::new("/etc/pgreel").exists() {
            let dir = home.join(".config/pgreel");
            fs::create_dir_all(&dir)
                .and_then(|()| fs::write(dir.join("pgreel.toml"), ""))
                .expect("hide /etc/pgreel");
        }
        home
    });
    &HOME
}

/// Running a [`Command`] to its end.
pub trait Run {
    /// Runs the command and captures its output, however it exits.
    fn outcome(&mut self) -> Outcome;

    /// Gives the command `input` as its standard input.
    fn input(&mut self, input: impl AsRef<[u8]>) -> &mut Self;

    /// Runs the command, which must succeed, and returns its standard output without the last newline.
    #[track_caller]
    fn succeed(&mut self) -> String {
        self.outcome().success().stdout.trim_end_matches('\n').to_owned()
    }
}

impl Run for Command {
    #[track_caller]
    fn outcome(&mut self) -> Outcome {
        let output = self.output().unwrap_or_else(|error| panic!("cannot run `{}`: {error}", line_of(self)));
        Outcome::of(self, output)
    }

    fn input(&mut self, input: impl AsRef<[u8]>) -> &mut Self {
        let mut file = tempfile::tempfile_in(crate::cache().join("scratch")).expect("create a file");
        file.write_all(input.as_ref()).and_then(|()| file.rewind()).expect("write a command's input");
        self.stdin(file)
    }
}

/// How a command ended. The methods that assert return `self`, so that they chain.
#[derive(Debug, Clone)]
pub struct Outcome {
    line: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

fn line_of(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

impl Outcome {
    pub(crate) fn of(command: &Command, output: Output) -> Self {
        Self {
            line: line_of(command),
            status: output.status,
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    #[track_caller]
    pub fn success(self) -> Self {
        self.code(0)
    }

    #[track_caller]
    pub fn code(self, expected: i32) -> Self {
        assert!(self.status.code() == Some(expected), "expected exit status {expected}, but {self}");
        self
    }

    #[track_caller]
    pub fn stdout_has(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "expected {text:?} on stdout, but {self}");
        self
    }

    #[track_caller]
    pub fn stderr_has(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} on stderr, but {self}");
        self
    }

    /// Standard output, which must be one JSON value.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("expected JSON ({error}), but {self}"),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { line, status, stdout, stderr } = self;
        write!(f, "`{line}` ended with {status}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}
