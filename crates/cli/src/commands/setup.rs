use anyhow::Result;
use pgreel_ops::setup::{Request, setup};

use crate::output;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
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
        replace: args.replace,
        without_module: args.no_module,
        module: module.map_or("pgreel".into(), |path| path.display().to_string()),
        config: settings.config_path().map(Into::into),
        program: settings.program(&repository)?,
    };
    let report = setup(&repository, &settings.server()?, &request)?;
    if report.module && repository.master_key().is_some() && !settings.key_is_known_to_servers()? {
        tracing::warn!(
            "the module will not find the repository's key\n  hint: set key_file in a settings file, and run setup again with --config."
        );
    }
    output::report(settings.json(), &report, |report| {
        let mut text = format!("Cluster {} archives to {}.\n", report.system_id, repository.location());
        for setting in &report.changed {
            text += &format!("  {} = '{}'\n", setting.name, setting.value);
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
