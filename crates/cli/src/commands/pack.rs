use std::fs::File;
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::output::{self, bytes};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "IN")]
    input: PathBuf,
    #[arg(value_name = "OUT")]
    output: PathBuf,
}

#[derive(Serialize)]
struct Report {
    input_bytes: u64,
    output_bytes: u64,
}

pub fn pack(settings: &Settings, args: &Args) -> Result<()> {
    convert(settings, args, |input, output| pgreel_repo::loose::pack(input, output, settings.compression()))
}

pub fn unpack(settings: &Settings, args: &Args) -> Result<()> {
    convert(settings, args, |input, output| pgreel_repo::loose::unpack(input, output))
}

/// The output appears whole or not at all, and is durable, since the input may be deleted next.
fn convert(
    settings: &Settings,
    args: &Args,
    work: impl FnOnce(&mut BufReader<File>, &mut dyn Write) -> std::io::Result<()>,
) -> Result<()> {
    let cannot_write = || format!("cannot write {}", args.output.display());
    let mut input = BufReader::new(
        File::open(&args.input).with_context(|| format!("cannot read {}", args.input.display()))?,
    );
    let destination = std::path::absolute(&args.output).with_context(cannot_write)?;
    let folder = destination.parent().unwrap_or(Path::new("/"));
    let mut staged = tempfile::NamedTempFile::new_in(folder).with_context(cannot_write)?;
    work(&mut input, &mut staged).with_context(|| format!("cannot convert {}", args.input.display()))?;
    staged.as_file().sync_all().with_context(cannot_write)?;
    let report = Report {
        input_bytes: input.get_ref().metadata()?.len(),
        output_bytes: staged.as_file().metadata()?.len(),
    };
    anyhow::ensure!(
        std::fs::metadata(&destination).map_or(true, |found| found.is_file()),
        "{} is not a regular file",
        args.output.display()
    );
    staged
        .persist(&destination)
        .map_err(|failure| failure.error)
        .and_then(|_| pgreel_base::sync_folder(folder))
        .with_context(cannot_write)?;
    output::report(settings.json(), &report, |report| {
        format!("{} -> {}", bytes(report.input_bytes), bytes(report.output_bytes))
    })
}
