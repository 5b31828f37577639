//! The `pgreel` command: arguments, settings and output. The work is in `pgreel-ops`.

#[allow(unsafe_code)]
mod allocator;
mod arguments;
mod commands;
mod input;
mod output;
mod settings;
mod signals;

use std::panic::catch_unwind;
use std::process::ExitCode;

/// PostgreSQL takes any exit code from 1 to 125 of a `restore_command` for "no such file", and promotes.
const STOP_RECOVERY: u8 = 126;

fn main() -> ExitCode {
    output::start_logging();
    let cli = match arguments::parse() {
        Ok(cli) => cli,
        Err(code) => return code,
    };
    if cli.is_quiet() {
        output::be_quiet();
    }
    let failure = ExitCode::from(if cli.is_fetch() { STOP_RECOVERY } else { 1 });
    let json = cli.json();
    let run = || match cli.run() {
        Ok(ExitCode::SUCCESS) => Ok(ExitCode::SUCCESS),
        failed => pgreel_ops::ensure_scratch_had_room().map_err(anyhow::Error::from).and(failed),
    };
    match catch_unwind(run) {
        Ok(Ok(ExitCode::SUCCESS)) => ExitCode::SUCCESS,
        Ok(Ok(code)) => {
            output::print_withheld();
            code
        }
        Ok(Err(error)) => {
            output::print_withheld();
            output::failure(json, &error);
            failure
        }
        Err(_already_printed) => failure,
    }
}
