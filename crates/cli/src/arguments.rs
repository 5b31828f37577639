//! The command line, and what the habits of other programs put there.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser};
use pgreel_base::refused;

use crate::commands::Cli;
use crate::{STOP_RECOVERY, output};

/// Commands of other backup tools, and what does their job here.
const HABITS: [(&[&str], &str); 4] = [
    (&["info", "list", "ls", "show", "list-backups", "backup-list"], "status"),
    (&["archive-push", "wal-push"], "wal push"),
    (&["archive-get", "wal-fetch"], "wal fetch"),
    (&["stanza-create"], "setup"),
];

/// The command, or else the exit code after help or an error was printed.
pub fn parse() -> Result<Cli, ExitCode> {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    if let Some(index) = bare_h(&arguments) {
        arguments[index] = "-?".into();
    }
    let parsed = match lost_dash(&arguments) {
        Some(error) => Err(error),
        None => Cli::try_parse_from(&arguments),
    };
    parsed.map_err(|error| {
        // The arguments made no sense, so only a look at them can tell who the caller is.
        let mentions = |word: &str| arguments.iter().any(|argument| argument == word);
        let code = match error.exit_code() {
            0 => 0,
            _ if mentions("fetch") || mentions("archive-get") || mentions("wal-fetch") => STOP_RECOVERY,
            _ if mentions("push") => 1,
            _ => 2,
        };
        match habit(&error).or_else(|| from_patroni(&arguments).filter(|_| code != 0)) {
            Some(failure) => output::failure(mentions("--json"), &failure.into()),
            None if code != 0 && mentions("--json") => {
                let failure =
                    refused!("the arguments are wrong").with_detail(error.render().to_string().trim_end());
                output::failure(
                    true,
                    &failure.with_hint("`pgreel help COMMAND` lists a command's flags.").into(),
                );
            }
            None => drop(error.print()),
        }
        code.into()
    })
}

/// The position of an `-h` that asks for help. Beside other flags for a server it has lost its host, as to an unset
/// variable, and help with success would pass for the command's.
fn bare_h(arguments: &[OsString]) -> Option<usize> {
    let index =
        arguments.iter().take_while(|argument| *argument != "--").position(|argument| argument == "-h")?;
    let is_for_server = |argument: &OsString| {
        let flags = ["-p", "-U", "-d", "--port", "--user", "--dbname"];
        flags.iter().any(|flag| argument.as_encoded_bytes().starts_with(flag.as_bytes()))
    };
    let is_bare = match &arguments[index + 1..] {
        [] => !arguments.iter().any(is_for_server),
        [command] if index == 1 => Cli::command().find_subcommand(command).is_some(),
        _ => false,
    };
    is_bare.then_some(index)
}

/// `-dry-run` would be `-d ry-run`, and `-help` a host named `elp`. The command would then really run.
fn lost_dash(arguments: &[OsString]) -> Option<clap::Error> {
    let words = arguments.iter().skip(1).take_while(|word| *word != "--").filter_map(|word| word.to_str());
    let mut clustered =
        words.filter(|word| word.starts_with('-') && !word.starts_with("--") && word.len() > 3);
    clustered.find_map(|word| {
        let typed = word.split('=').next()?.replace(['-', '_'], "");
        let resembles = |flag: &String| {
            let flag = flag.replace('-', "");
            (typed.len() > 2 && flag.starts_with(&typed))
                || (flag.len() > 4 && strsim::damerau_levenshtein(&typed, &flag) <= 1)
        };
        let flag = long_flags(&Cli::command()).into_iter().find(resembles)?;
        let (short, value) = word.split_at_checked(2)?;
        let message = format!("{word} could mean --{flag} or \"{short} {value}\"; write one of those");
        Some(Cli::command().error(ErrorKind::UnknownArgument, message))
    })
}

fn long_flags(command: &clap::Command) -> Vec<String> {
    let own = command.get_arguments().filter_map(|flag| flag.get_long()).map(str::to_owned);
    own.chain(command.get_subcommands().flat_map(long_flags)).collect()
}

fn habit(error: &clap::Error) -> Option<pgreel_base::Error> {
    let (ErrorKind::InvalidSubcommand, Some(ContextValue::String(typed))) =
        (error.kind(), error.get(ContextKind::InvalidSubcommand))
    else {
        return None;
    };
    let (_, command) = HABITS.iter().find(|(words, _)| words.contains(&typed.as_str()))?;
    Some(refused!("there is no command {typed:?}").with_hint(format!("`pgreel {command}` does that.")))
}

/// Patroni adds these to the command of a bootstrap or of a new replica.
fn from_patroni(arguments: &[OsString]) -> Option<pgreel_base::Error> {
    let has = |flag: &str| arguments.iter().any(|word| word.as_encoded_bytes().starts_with(flag.as_bytes()));
    (has("--scope=") && has("--datadir=")).then(|| {
        refused!("Patroni has added --scope and --datadir, which pgreel does not take")
            .with_hint("put `no_params: true` beside this command, and name the data directory in it.")
    })
}
