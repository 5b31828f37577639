//! Results go to stdout; logs and progress to stderr.

use std::fmt::{self, Display};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};
use pgreel_base::{Error, ErrorKind, lock, refused};
use serde::Serialize;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::{self, Layer, SubscriberExt};

/// Without a terminal, long work logs a line this often.
const LINE_INTERVAL: Duration = Duration::from_secs(30);

/// A command that runs for months must not gather warnings for ever.
const MOST_WARNINGS: usize = 1000;

/// For the result in JSON.
static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());
static QUIET: AtomicBool = AtomicBool::new(false);
/// The result of a quiet command, which is printed only if the command fails.
static WITHHELD: Mutex<String> = Mutex::new(String::new());
static BAR: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);
/// A person sees a line as it comes, and systemd's journal notes the time by itself.
static NEEDS_TIME: LazyLock<bool> = LazyLock::new(|| !io::stderr().is_terminal() && !is_journal());

/// The variable is inherited, also by a process whose stderr has been sent elsewhere.
fn is_journal() -> bool {
    let stream = rustix::fs::fstat(io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

pub fn start_logging() {
    let ours =
        if std::env::var_os("PGREEL_DEBUG").is_some() { LevelFilter::DEBUG } else { LevelFilter::INFO };
    let subscriber =
        tracing_subscriber::registry().with(Log.with_filter(Targets::new().with_target("pgreel", ours)));
    let _ = tracing::subscriber::set_global_default(subscriber);
}

/// From now on only warnings and failures are printed.
pub fn be_quiet() {
    QUIET.store(true, Relaxed);
}

pub fn print_withheld() {
    let _the_exit_code_tells = write(lock(&WITHHELD).as_bytes());
}

struct Log;

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: layer::Context<'_, S>) {
        let prefix = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            Level::INFO if QUIET.load(Relaxed) => return,
            _ => "",
        };
        let mut line = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| line += &format!("{value:?}"));
        if *event.metadata().level() == Level::WARN {
            let mut warnings = lock(&WARNINGS);
            if warnings.len() < MOST_WARNINGS && !warnings.contains(&line) {
                warnings.push(line.clone());
            }
        }
        // One write, so that lines stay whole in a log that the server writes to as well.
        let time = NEEDS_TIME.then(|| jiff::Timestamp::now().strftime("%Y-%m-%d %H:%M:%SZ ").to_string());
        let line = format!("{}{prefix}{}\n", time.unwrap_or_default(), harmless(&line));
        BAR.suspend(|| drop(io::stderr().write_all(line.as_bytes())));
    }
}

/// Names come from servers and repositories, and must not be able to steer a terminal.
pub fn harmless(text: &str) -> String {
    let escape =
        |c: char| if c.is_control() && c != '\n' { c.escape_debug().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}

/// Writes to stdout. A reader that has had enough is no error.
pub fn write(bytes: &[u8]) -> Result<()> {
    BAR.finish_and_clear();
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the result"),
    }
}

/// For a result of any size. Says whether the reader took all of it.
pub fn stream(produce: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<bool> {
    let mut stdout = BufWriter::with_capacity(1 << 16, Stdout { is_closed: false });
    match produce(&mut stdout).and_then(|()| Ok(stdout.flush()?)) {
        Err(_) if stdout.get_ref().is_closed => Ok(false),
        produced => produced.map(|()| true),
    }
}

/// Tells a reader that has gone from any other broken pipe.
struct Stdout {
    is_closed: bool,
}

impl Stdout {
    fn attempt<T>(&mut self, step: impl FnOnce(&mut io::Stdout) -> io::Result<T>) -> io::Result<T> {
        BAR.suspend(|| step(&mut io::stdout())).map_err(|error| {
            self.is_closed |= error.kind() == io::ErrorKind::BrokenPipe;
            io::Error::new(error.kind(), format!("cannot write the result: {error}"))
        })
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|stdout| stdout.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.attempt(Write::flush)
    }
}

/// On a terminal, a script that ends with `commit` looks like work that is done.
pub fn ensure_piped() -> Result<()> {
    if io::stdout().is_terminal() {
        return Err(refused!("this command prints SQL for psql, and changes nothing by itself")
            .with_hint("add `| psql -X -d DATABASE` to run it, or `> FILE` to read it first.")
            .into());
    }
    Ok(())
}

/// Prints a script or a file, which is of no use unless it is read to its end.
pub fn stream_whole(json: bool, produce: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    if json {
        return Err(refused!("this command has no JSON")
            .with_hint("`pgreel diff --json` has a transaction's rows.")
            .into());
    }
    match stream(produce)? {
        true => Ok(()),
        false => {
            Err(Error::new(ErrorKind::Failed, "the program that reads the output stopped before its end")
                .into())
        }
    }
}

/// Like [`report`] with `json`, for a result of any size.
pub fn stream_json<T: Serialize>(value: &T) -> Result<()> {
    let result = WithWarnings { value, warnings: std::mem::take(&mut *lock(&WARNINGS)) };
    let print = |out: &mut dyn Write| {
        serde_json::to_writer_pretty(&mut *out, &result)?;
        Ok(writeln!(out)?)
    };
    stream(print).map(drop)
}

#[derive(Serialize)]
struct WithWarnings<'a, T> {
    #[serde(flatten)]
    value: &'a T,
    warnings: Vec<String>,
}

/// Logs why a command failed. With `json`, that is also its result.
pub fn failure(json: bool, error: &anyhow::Error) {
    let error = pgreel_ops::describe(error);
    tracing::error!("{error}");
    let _already_logged = report(json, &serde_json::json!({ "error": error }), |_| String::new());
}

/// Prints a command's result, as JSON or as `text` gives it.
pub fn report<T: Serialize>(json: bool, value: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
    let with_warnings = || WithWarnings { value, warnings: std::mem::take(&mut *lock(&WARNINGS)) };
    let text =
        if json { serde_json::to_string_pretty(&with_warnings())? } else { harmless(text(value).trim_end()) };
    if text.is_empty() {
        Ok(())
    } else if QUIET.load(Relaxed) && !json {
        *lock(&WITHHELD) += &(text + "\n");
        Ok(())
    } else {
        write((text + "\n").as_bytes())
    }
}

/// A time in this host's zone.
pub fn local(time: jiff::Timestamp) -> String {
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S%.6f%:z").to_string()
}

pub fn bytes(count: u64) -> impl Display {
    HumanBytes(count)
}

/// As in "1 backup" and "2 backups".
pub fn counted<N: Display + PartialEq + From<u8>>(count: N, noun: &str) -> String {
    format!("{count} {noun}{}", if count == N::from(1) { "" } else { "s" })
}

/// A bar on a terminal, and a line now and then elsewhere.
pub struct Progress {
    next_line: Option<Mutex<Instant>>,
}

impl Progress {
    pub fn new() -> Progress {
        if !io::stderr().is_terminal() || QUIET.load(Relaxed) {
            return Progress { next_line: Some(Mutex::new(Instant::now() + LINE_INTERVAL)) };
        }
        let style = ProgressStyle::with_template(
            "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left",
        );
        BAR.set_style(style.expect("the template is valid"));
        Progress { next_line: None }
    }
}

impl pgreel_base::Progress for Progress {
    fn begin(&self, stage: &'static str, bytes: u64) {
        BAR.set_message(stage);
        BAR.set_length(bytes);
        BAR.reset();
        if self.next_line.is_none() {
            BAR.set_draw_target(ProgressDrawTarget::stderr());
        }
    }

    fn advance(&self, count: u64) {
        BAR.inc(count);
        if let Some(Ok(mut next_line)) = self.next_line.as_ref().map(Mutex::try_lock)
            && *next_line <= Instant::now()
        {
            *next_line = Instant::now() + LINE_INTERVAL;
            tracing::info!(
                "{}: {} of about {}",
                BAR.message(),
                bytes(BAR.position()),
                bytes(BAR.length().unwrap_or(0))
            );
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        BAR.finish_and_clear();
    }
}
