use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;

use anyhow::Result;
use pgreel_base::refused;
use pgreel_repo::{MasterKey, Repository};
use serde::Serialize;

use super::keys::new_passphrase;
use crate::output;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// Encrypt all that is stored. Takes a passphrase from PGREEL_PASSPHRASE or the terminal, and writes a key file
    #[arg(long)]
    encrypt: bool,
}

#[derive(Serialize)]
struct Report {
    repository: String,
    encrypted: bool,
    key_file: Option<String>,
}

pub fn run(settings: &Settings, args: &Args) -> Result<()> {
    let options = settings.options()?;
    let mut report =
        Report { repository: options.location.to_string(), encrypted: args.encrypt, key_file: None };
    if args.encrypt {
        let passphrase = new_passphrase(settings.passphrase()?, "PGREEL_PASSPHRASE")?;
        let path = settings.key_file()?.ok_or_else(|| {
            refused!("there is no home directory for the key file").with_hint("give --key-file.")
        })?;
        // A key file may be the only way into an earlier repository, so it is never overwritten. Sharing it is safe.
        let existed = path.exists();
        let key = if existed { MasterKey::read(&path)? } else { MasterKey::generate() };
        if !existed {
            let folder = DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path));
            folder.and_then(|()| key.write(&path)).map_err(|error| {
                refused!("cannot write the key file {}: {error}", path.display())
                    .with_hint("--key-file names another place")
            })?;
        }
        Repository::init(&options, Some((key, &passphrase))).inspect_err(|error| {
            // After an outage the repository may exist all the same.
            if !existed && error.kind() == pgreel_base::ErrorKind::Refused {
                let _ = fs::remove_file(&path);
            }
        })?;
        report.key_file = Some(path.display().to_string());
    } else {
        anyhow::ensure!(
            !options.credential.as_ref().is_some_and(|credential| credential.is_explicit()),
            refused!("a key file or passphrase is set, but --encrypt is not given")
                .with_hint("give it, or unset them.")
        );
        Repository::init(&options, None)?;
    }
    output::report(settings.json(), &report, |report| {
        let key = report.key_file.as_ref().map_or(String::new(), |path| {
            format!("Its key is in {path}. Keep the passphrase somewhere else: without one of the two, nothing can be restored.\n")
        });
        format!(
            "Created a repository at {}.\n{key}Next: `pgreel setup` points a server at it.",
            report.repository
        )
    })
}
