use anyhow::Result;
use pgreel_ops::clusters;
use pgreel_repo::{ClusterName, ClusterRef};
use serde_json::json;

use crate::output;
use crate::settings::Settings;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Name a cluster, for --cluster, status and the metrics
    Name { name: ClusterName },
    /// Take a cluster that is gone out of the defaults and the alerts. Its backups stay
    Retire {
        /// Its name or system identifier
        #[arg(value_name = "CLUSTER")]
        gone: ClusterRef,
    },
}

pub fn run(settings: &Settings, command: &Command) -> Result<()> {
    match command {
        Command::Name { name } => {
            let cluster = settings.cluster()?;
            clusters::rename(&cluster, name)?;
            let id = cluster.identity().system_id;
            output::report(settings.json(), &json!({ "system_id": id, "name": name }), |_| {
                format!("Cluster {id} is named {name}.")
            })
        }
        Command::Retire { gone } => {
            let repository = settings.repository()?;
            let id = clusters::resolve(&repository, gone)?;
            clusters::retire(&repository, id)?;
            output::report(settings.json(), &json!({ "system_id": id, "retired": true }), |_| {
                format!(
                    "Cluster {id} is retired. Its backups stay, for --cluster {id}.\n\
                     It is live again if it archives another transaction."
                )
            })
        }
    }
}
