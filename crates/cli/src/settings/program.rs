//! The words that make another process use the same settings.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use pgreel_base::refused;
use pgreel_repo::Repository;

use super::Settings;

impl Settings {
    /// The flags that make another command, typed in the same directory, mean the same repository and cluster.
    pub fn given_flags(&self) -> Vec<String> {
        let path = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        let flags = [
            ("--repo", self.flags.repo.clone()),
            ("--config", path(&self.flags.config)),
            ("--cluster", self.flags.cluster.as_ref().map(ToString::to_string)),
            ("--key-file", path(&self.flags.key_file)),
        ];
        flags.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])).flatten().collect()
    }

    /// The words that make a server run pgreel on this repository, without this process's directory and variables.
    pub fn program(&self, repository: &Repository) -> Result<Vec<OsString>> {
        let mut words = vec![executable()?.into(), "--repo".into(), repository.location().to_string().into()];
        words.extend(self.path.iter().flat_map(|path| ["--config".into(), path.into()]));
        if let Some(variable) = self.table().storage.secret_variable(repository.location()) {
            let warning = refused!("the server will need {variable} and the store's other variables in its environment")
                .with_hint("under systemd it has none of yours. The [storage] table of a settings file can name files instead.");
            tracing::warn!("{warning}");
        }
        if repository.master_key().is_some() {
            match self.key_file()?.filter(|path| repository.is_opened_by(path)) {
                Some(path) => words.extend(["--key-file".into(), path.into()]),
                None if self.file.passphrase_file.is_some() => {}
                None => {
                    let warning = refused!(
                        "the server will need PGREEL_PASSPHRASE in its environment, since no key file is set"
                    )
                    .with_hint("`pgreel key export FILE` writes one, for --key-file.");
                    tracing::warn!("{warning}");
                }
            }
        }
        Ok(words)
    }
}

pub fn executable() -> Result<PathBuf> {
    std::env::current_exe().context("cannot tell where pgreel is installed")
}
