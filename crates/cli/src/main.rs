//! The `pgreel` command: arguments, settings and output. The work is in `pgreel-ops`.

mod commands;
mod input;
mod output;
mod settings;
mod signals;

use std::panic::catch_unwind;
use std::process::ExitCode;

use clap::Parser;

use commands::Cli;

/// PostgreSQL takes any exit code from 1 to 125 of a `restore_command` for "no such file", and promotes.
const STOP_RECOVERY: u8 = 126;

fn main() -> ExitCode {
    output::start_logging();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            // The arguments made no sense, so only a look at them can tell who the caller is.
            let mentions = |word: &str| std::env::args_os().any(|argument| argument == word);
            return ExitCode::from(match error.exit_code() {
                0 => 0,
                _ if mentions("fetch") => STOP_RECOVERY,
                _ if mentions("push") => 1,
                _ => 2,
            });
        }
    };
    let failure = ExitCode::from(if cli.is_fetch() { STOP_RECOVERY } else { 1 });
    let json = cli.json();
    match catch_unwind(|| cli.run()) {
        Ok(Ok(code)) => code,
        Ok(Err(error)) => {
            output::failure(json, &error);
            failure
        }
        Err(_already_printed) => failure,
    }
}
