//! The flags that every command takes.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::NonEmptyStringValueParser;
use pgreel_repo::ClusterRef;

// Only the variables that archiving cannot do without are left to clap, for which any bad value is fatal.
#[derive(clap::Args)]
#[command(next_help_heading = "Settings")]
pub struct Flags {
    /// The repository: a directory, sftp:// and a host, s3://, gs:// or az:// and a bucket, or a name in the settings
    #[arg(long, global = true, env = "PGREEL_REPO", value_name = "DIR|URL", hide_env_values = true)]
    pub(super) repo: Option<String>,
    /// The settings file [default: ~/.config/pgreel/pgreel.toml, or /etc/pgreel/pgreel.toml]
    #[arg(long, global = true, env = "PGREEL_CONFIG", value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// The cluster [default: the server's, or the only live one] [env: PGREEL_CLUSTER]
    #[arg(long, global = true, value_name = "NAME|SYSID")]
    pub(super) cluster: Option<ClusterRef>,
    /// How many cores to use [default: all, but at most 8 for archiving] [env: PGREEL_JOBS]
    #[arg(long, short, global = true, value_name = "N")]
    pub(super) jobs: Option<NonZeroUsize>,
    /// How to compress what is stored [default: pgreel] [env: PGREEL_CODEC]
    #[arg(long, global = true, ignore_case = true)]
    pub(super) codec: Option<Codec>,
    /// The key of an encrypted repository
    #[arg(long, global = true, env = "PGREEL_KEY_FILE", value_name = "FILE")]
    pub(super) key_file: Option<PathBuf>,
    /// The server, as a connection string or URI [default: the PG* variables] [env: PGREEL_DBNAME]
    #[arg(long, short, global = true, value_name = "CONNINFO")]
    pub(super) dbname: Option<String>,
    /// The server's host or socket directory
    #[arg(long, short = 'h', global = true, value_parser = NonEmptyStringValueParser::new())]
    pub(super) host: Option<String>,
    /// The server's port
    #[arg(long, short, global = true, value_parser = ports)]
    pub(super) port: Option<String>,
    /// The role to log in as
    #[arg(long, short = 'U', global = true, alias = "user", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub(super) username: Option<String>,
    /// Print the result, or the failure, as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Print only warnings, failures, and what a command exists to show
    #[arg(long, short, global = true)]
    pub quiet: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Codec {
    /// Understands WAL records and pages
    Pgreel,
    /// Takes about twice the space, and less CPU
    Zstd,
}

/// One port, or one for each host. It is checked even where no server is needed, since `pg_waldump -p` is a directory.
fn ports(text: &str) -> Result<String, &'static str> {
    let is_port = |port: &str| port.trim().parse::<std::num::NonZeroU16>().is_ok();
    text.split(',').all(is_port).then(|| text.to_owned()).ok_or("expected the server's port, such as 5432")
}
