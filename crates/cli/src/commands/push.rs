use std::ffi::OsStr;
use std::io::{self, BufRead, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use pgreel_ops::archive::{Outcome, PushOptions, Pushed, Worker, open_for, push};
use serde::Serialize;

use crate::output::{self, Progress, bytes};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// Put a sound file in the place of a damaged copy, which is kept
    #[arg(long)]
    repair: bool,
    /// Segments, and .history, .backup and .partial files
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    files: Vec<Pushed>,
    passed_over: Vec<String>,
    errors: Vec<String>,
    /// The first of them, as other commands give their failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<pgreel_base::Error>,
}

pub fn run(settings: &Settings, args: &Args) -> Result<ExitCode> {
    let repository = open_for(&settings.options()?, &args.files[0])?;
    let options = PushOptions { cluster: settings.cluster_id()?, repair: args.repair };
    let pushed = push(&repository, &args.files, options, &Progress::new());
    let errors: Vec<_> = pushed.errors.iter().map(pgreel_ops::describe).collect();
    let report = Report {
        files: pushed.files,
        passed_over: pushed.passed_over.iter().map(|path| path.display().to_string()).collect(),
        errors: errors.iter().map(ToString::to_string).collect(),
        error: errors.into_iter().next(),
    };
    report.errors.iter().for_each(|error| tracing::error!("{error}"));
    output::report(settings.json(), &report, |Report { files, passed_over, .. }| {
        // As an archive_command it would fill the server's log.
        if args.files.len() == 1 && !args.repair {
            return String::new();
        }
        let count = |outcome| files.iter().filter(|file| file.outcome == outcome).count();
        let rest = match passed_over.len() {
            0 => String::new(),
            count => format!("\nPassed over {} with no finished WAL.", output::counted(count, "file")),
        };
        format!(
            "Stored {} in {}, repaired {}, and found {} archived already.{rest}",
            output::counted(count(Outcome::Stored), "file"),
            bytes(files.iter().map(|file| file.stored_bytes).sum()),
            count(Outcome::Repaired),
            count(Outcome::AlreadyStored)
        )
    })?;
    Ok(if report.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Answers each path on stdin with one line on stdout, until the module closes the pipe.
pub fn serve_module(settings: Result<Settings>) -> Result<()> {
    let worker = settings.and_then(|it| Ok(Worker::new(it.archiver_options()?, it.archive_memory())));
    let (mut worker, mut answers) = (worker, io::stdout().lock());
    for path in io::stdin().lock().split(b'\n') {
        let path = path?;
        let answer = match &mut worker {
            Ok(worker) => worker
                .archive(Path::new(OsStr::from_bytes(&path)))
                .map_err(|error| pgreel_ops::describe(&error).to_string()),
            Err(error) => Err(pgreel_ops::describe(error).to_string()),
        };
        match answer {
            Ok(pushed) => writeln!(answers, "ok {}", pushed.name)?,
            Err(error) => {
                writeln!(answers, "error {}", error.lines().map(str::trim).collect::<Vec<_>>().join("; "))?
            }
        }
        // The module starts another, which reads the settings again.
        if worker.is_err() {
            break;
        }
    }
    // Files that were being stored ahead are not acknowledged, so there is no need to wait for them.
    std::process::exit(0)
}
