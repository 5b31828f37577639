use anyhow::Result;
use pgreel_base::refused;
use pgreel_ops::setup::{Registration, Request, setup};
use pgreel_repo::ClusterName;

use crate::output;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// Name the cluster, for --cluster, status and the metrics
    #[arg(long)]
    name: Option<ClusterName>,
    /// Take over from another archiver
    #[arg(long)]
    replace: bool,
    /// Where the module is, if not in the server's library directory
    #[arg(long, value_name = "PATH")]
    module: Option<std::path::PathBuf>,
    /// Set archive_command, even if the module is installed
    #[arg(long, conflicts_with = "module")]
    no_module: bool,
}

pub fn run(settings: &Settings, args: Args) -> Result<()> {
    let repository = settings.repository()?;
    let module = args
        .module
        .map(|path| std::path::absolute(if path.is_dir() { path.join("pgreel.so") } else { path }))
        .transpose()?;
    let request = Request {
        // After an upgrade, the settings file may still name the old cluster.
        cluster: settings.cluster_flag()?,
        name: args.name,
        replace: args.replace,
        without_module: args.no_module,
        module: module.map_or("pgreel".into(), |path| path.display().to_string()),
        config: settings.config_path().map(Into::into),
        program: settings.program(&repository)?,
    };
    let report = setup(&repository, &settings.server()?, &request)?;
    if report.module && repository.master_key().is_some() && !settings.key_is_known_to_servers()? {
        let warning = refused!("the module will not find the repository's key")
            .with_hint("set key_file in a settings file, and run setup again with --config.");
        tracing::warn!("{warning}");
    }
    output::report(settings.json(), &report, |report| {
        let Registration { system_id, name, upgraded_from, other_live_clusters } = &report.cluster;
        let name = name.as_ref().map_or(String::new(), |name| format!(" ({name})"));
        let mut text = format!("Cluster {system_id}{name} archives to {}.\n", repository.location());
        for setting in &report.changed {
            text += &format!("  {} = '{}'\n", setting.name, setting.value);
        }
        if let Some(old) = upgraded_from {
            text +=
                &format!("pg_upgrade made it from cluster {old}, whose backups stay, for --cluster {old}.\n");
        }
        for other in other_live_clusters {
            text += &format!(
                "Cluster {other} is live there too. If it is gone, run `pgreel cluster retire {other}`.\n"
            );
        }
        if !other_live_clusters.is_empty() {
            text += "A command that reaches no server now needs --cluster.\n";
        }
        if !report.module && !args.no_module {
            text += "It uses archive_command. The module is faster: run `pgreel module install` on its host, then setup again.\n";
        }
        text + if report.restart_needed {
            "Restart the server, then run `pgreel check`."
        } else {
            "No restart is needed. Next: `pgreel check`."
        }
    })
}
