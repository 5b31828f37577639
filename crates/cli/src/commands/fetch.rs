use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::Result;
use pgreel_ops::fetch::{Fetched, Request, fetch, prefetch};
use pgreel_wal::{FileName, SegmentName};

use crate::settings::{Settings, executable};

#[derive(clap::Args)]
pub struct Args {
    /// Treat segments after this one as absent
    #[arg(long, value_name = "NAME", value_parser = |name: &str| SegmentName::parse(name).ok_or("not the name of a segment"))]
    until: Option<SegmentName>,
    /// Recovery must get as far as this segment, and goes on with what was archived since
    #[arg(long, value_name = "NAME", conflicts_with = "until", value_parser = |name: &str| SegmentName::parse(name).ok_or("not the name of a segment"))]
    at_least: Option<SegmentName>,
    /// The file's name: %f
    #[arg(value_parser = |name: &str| FileName::parse(name).ok_or("not the name of a WAL file"))]
    name: FileName,
    /// Where to write it: %p
    path: PathBuf,
    /// Be the background process that fetches the following segments
    #[arg(long, hide = true)]
    ahead: bool,
}

pub fn run(settings: &Settings, args: &Args) -> Result<ExitCode> {
    let options = settings.options()?;
    let request = Request {
        name: args.name,
        destination: &args.path,
        until: args.until,
        at_least: args.at_least,
        cluster: settings.cluster_id()?,
    };
    if args.ahead {
        // An orphan's parent may be a postmaster that is process 1, and takes any other exit code for a crash.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| prefetch(&options, &request)));
        return Ok(ExitCode::SUCCESS);
    }
    let mut prefetcher = Command::new(executable()?);
    prefetcher.args(std::env::args_os().skip(1)).arg("--ahead");
    Ok(match fetch(&options, &request, prefetcher)? {
        Fetched::Delivered => ExitCode::SUCCESS,
        Fetched::Absent => ExitCode::FAILURE,
    })
}
