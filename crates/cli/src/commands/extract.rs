use anyhow::Result;
use pgreel_history::ClusterHistory;
use pgreel_ops::extract::{Form, Request, extract};

use super::host_flags::HostFlags;
use super::target_flags::TargetFlags;
use crate::output::{self, Progress};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// The table, with its partitions; may be repeated. The name may have a schema, and quotes as in SQL
    #[arg(long, value_name = "NAME", required = true)]
    table: Vec<String>,
    /// The table's database [default: the one that has the table]
    #[arg(long, value_name = "NAME")]
    database: Option<String>,
    /// Load it as a copy of this name, beside the live table; give one for each --table
    #[arg(long = "as", value_name = "NAME")]
    copy: Vec<String>,
    /// Print one table's rows as CSV instead
    #[arg(long, conflicts_with = "copy")]
    csv: bool,
    #[command(flatten)]
    target: TargetFlags,
    #[command(flatten)]
    host: HostFlags,
}

pub fn run(settings: &Settings, args: Args) -> Result<()> {
    crate::signals::exit_on_signal()?;
    if !args.csv {
        output::ensure_piped()?;
    }
    output::stream_whole(settings.json(), |out| {
        let cluster = settings.cluster()?;
        let request = Request {
            goal: args.target.goal(&cluster)?,
            database: args.database.or(settings.database_flag()?),
            tables: args.table,
            form: match (args.csv, args.copy) {
                (true, _) => Form::Csv,
                (_, names) if names.is_empty() => Form::Original,
                (_, names) => Form::Copies(names),
            },
            host: args.host.request(settings)?,
        };
        extract(&ClusterHistory::take(&cluster)?, &request, &Progress::new(), out)
    })
}
