//! One module per command: its arguments, and how its result reads.

mod backup;
mod check;
mod cluster;
mod diff;
mod drill;
mod expire;
mod extract;
mod fetch;
mod host_flags;
mod init;
mod inspect;
mod keys;
mod merge;
mod module;
mod open;
mod pack;
mod push;
mod receive;
mod restore;
mod setup;
mod status;
mod sync;
mod target_flags;
mod timeline;
mod transaction_flags;
mod undo;
mod verify;

use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgAction, CommandFactory, Parser, Subcommand};

use crate::output;
use crate::settings::{Flags, Purpose, Settings};

/// Continuous archiving, backup and point-in-time recovery for PostgreSQL 15 to 19
#[derive(Parser)]
#[command(name = "pgreel", version, disable_help_flag = true)]
pub struct Cli {
    /// Print help. So does -h without a host
    #[arg(long, short = '?', global = true, action = ArgAction::Help)]
    help: Option<bool>,
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Create a repository
    Init(init::Args),
    /// Point a running server at the repository
    Setup(setup::Args),
    /// Prove that archiving works end to end, now
    Check(check::Args),
    /// Take a backup
    Backup(backup::Args),
    /// Make a data directory that recovers to a point in time
    Restore(restore::Args),
    /// Query the database as it was at a point in time, without a restore
    Open(open::Args),
    /// Print SQL for psql that loads tables as they were, dropped ones too
    Extract(extract::Args),
    /// Show the rows that a transaction deleted, inserted and updated
    Diff(diff::Args),
    /// Print SQL for psql that puts back the rows that a transaction changed
    Undo(undo::Args),
    /// Show backups, recoverable windows, gaps and space
    Status(status::Args),
    /// Read everything back, and say what any damage costs
    Verify(verify::Args),
    /// Bring a second repository up to date, and make it if need be
    Sync(sync::Args),
    /// Remove old backups, and the data and WAL that only they need
    Expire(expire::Args),
    /// Keep a backup from expire
    Pin(expire::PinArgs),
    /// Undo `pin`
    Unpin(expire::UnpinArgs),
    /// Roll the newest backup forward into a new one, inside the repository
    Merge(merge::Args),
    /// Restore to a scratch directory, start it, check it and report
    Drill(drill::Args),
    /// Stream WAL into the repository, as a standby does
    Receive(receive::Args),
    /// Name or retire a cluster
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Say which of two competing timelines is a stray
    #[command(subcommand)]
    Timeline(timeline::Command),
    /// Archive, fetch and look inside WAL
    #[command(subcommand)]
    Wal(Wal),
    /// Manage the archive module, pgreel.so
    #[command(subcommand)]
    Module(module::Command),
    /// Manage the passphrase of an encrypted repository
    #[command(subcommand)]
    Passphrase(keys::Passphrase),
    /// Manage the key file of an encrypted repository
    #[command(subcommand)]
    Key(keys::Key),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// The recovery_end_command of a restored server
    #[command(hide = true)]
    ForgetRecovery,
    /// Clear a scratch directory once its process has ended
    #[command(hide = true)]
    ClearScratch { directory: std::path::PathBuf },
    /// Write the manual pages into a directory
    #[command(hide = true)]
    Man { directory: std::path::PathBuf },
}

#[derive(Subcommand)]
enum Wal {
    /// Archive files: the archive_command, and the way to import a plain archive
    Push(push::Args),
    /// Get a file from the archive: the restore_command
    ///
    /// Exits with 1 if PostgreSQL may go on without the file, and with 126 on any other failure, which stops recovery.
    Fetch(fetch::Args),
    /// List drops, truncations and mass changes, and the commands that take one back
    Events(inspect::events::Args),
    /// Show where the WAL volume goes
    Stats(inspect::stats::Args),
    /// Print records, one a line
    Dump(inspect::dump::Args),
    /// Compress one file with the WAL codec, without a repository
    Pack(pack::Args),
    /// Undo `wal pack`
    Unpack(pack::Args),
    /// Serve the archive module
    #[command(hide = true)]
    Worker,
}

#[derive(clap::Args)]
struct Memory {
    /// The most memory for native replay [default: 1GB]
    #[arg(long, value_name = "SIZE", value_parser = crate::input::size, env = "PGREEL_MEMORY")]
    memory: Option<u64>,
}

impl Memory {
    fn bytes(&self, settings: &Settings) -> u64 {
        self.memory.or(settings.defaults().memory).unwrap_or(1 << 30)
    }
}

impl Cli {
    pub fn is_fetch(&self) -> bool {
        matches!(self.command, Command::Wal(Wal::Fetch(_)))
    }

    pub fn json(&self) -> bool {
        self.flags.json
    }

    /// What these commands print is what they are for.
    pub fn is_quiet(&self) -> bool {
        let shows = match &self.command {
            Command::Status(args) => !args.check,
            Command::Open(_)
            | Command::Diff(_)
            | Command::Wal(Wal::Events(_) | Wal::Stats(_) | Wal::Dump(_)) => true,
            _ => false,
        };
        self.flags.quiet && !shows
    }

    pub fn run(self) -> Result<ExitCode> {
        if let Command::ClearScratch { directory } = &self.command {
            pgreel_ops::past::clear_scratch_once_abandoned(directory);
            return Ok(ExitCode::SUCCESS);
        }
        if let Command::Open(_)
        | Command::Extract(_)
        | Command::Diff(_)
        | Command::Undo(_)
        | Command::Merge(_)
        | Command::Verify(_)
        | Command::Sync(_)
        | Command::Expire(_) = self.command
        {
            crate::allocator::share_freed_memory();
        }
        if let Command::Backup(_) | Command::Wal(Wal::Worker) = self.command {
            crate::allocator::return_large_buffers();
        }
        let purpose = match self.command {
            Command::Wal(Wal::Push(_) | Wal::Fetch(_) | Wal::Worker) | Command::ForgetRecovery => {
                Purpose::Archive
            }
            Command::Receive(_) => Purpose::Receive,
            Command::Expire(_) => Purpose::Expire,
            _ => Purpose::Other,
        };
        let settings = Settings::load(self.flags, purpose, &variables_of(&Cli::command()));
        if let Command::Wal(Wal::Worker) = self.command {
            return push::serve_module(settings).map(|()| ExitCode::SUCCESS);
        }
        let settings = &settings?;
        match self.command {
            Command::Init(args) => init::run(settings, &args)?,
            Command::Setup(args) => setup::run(settings, args)?,
            Command::Check(args) => check::run(settings, &args)?,
            Command::Backup(args) => backup::run(settings, args)?,
            Command::Restore(args) => restore::run(settings, args)?,
            Command::Open(args) => return open::run(settings, args),
            Command::Extract(args) => extract::run(settings, args)?,
            Command::Diff(args) => diff::run(settings, args)?,
            Command::Undo(args) => undo::run(settings, args)?,
            Command::Status(args) => return status::run(settings, &args),
            Command::Merge(args) => merge::run(settings, &args)?,
            Command::Drill(args) => drill::run(settings, args)?,
            Command::Receive(args) => receive::run(settings, args)?,
            Command::Verify(args) => return verify::run(settings, &args),
            Command::Sync(args) => return sync::run(settings, &args),
            Command::Expire(args) => expire::run(settings, &args)?,
            Command::Pin(args) => expire::pin(settings, args)?,
            Command::Unpin(args) => expire::unpin(settings, &args)?,
            Command::Wal(Wal::Push(args)) => return push::run(settings, &args),
            Command::Wal(Wal::Fetch(args)) => return fetch::run(settings, &args),
            Command::Wal(Wal::Events(args)) => inspect::events::run(settings, args)?,
            Command::Wal(Wal::Stats(args)) => inspect::stats::run(settings, &args)?,
            Command::Wal(Wal::Dump(args)) => inspect::dump::run(settings, args)?,
            Command::Wal(Wal::Pack(args)) => pack::pack(settings, &args)?,
            Command::Wal(Wal::Unpack(args)) => pack::unpack(settings, &args)?,
            Command::Wal(Wal::Worker) | Command::ClearScratch { .. } => {}
            Command::Cluster(command) => cluster::run(settings, &command)?,
            Command::Timeline(command) => timeline::run(settings, &command)?,
            Command::Module(command) => module::run(settings, command)?,
            Command::Passphrase(command) => keys::passphrase(settings, &command)?,
            Command::Key(command) => keys::key(settings, &command)?,
            Command::ForgetRecovery => restore::forget_recovery(settings)?,
            Command::Man { directory } => {
                std::fs::create_dir_all(&directory)?;
                clap_mangen::generate_to(Cli::command(), directory)?;
            }
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "pgreel", &mut script);
                output::write(&script)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The variables that clap reads for a command and those below it.
fn variables_of(command: &clap::Command) -> Vec<String> {
    let own = command.get_arguments().filter_map(|argument| Some(argument.get_env()?.to_str()?.to_owned()));
    own.chain(command.get_subcommands().flat_map(variables_of)).collect()
}

#[test]
fn the_arguments_are_consistent() {
    Cli::command().debug_assert();
}
