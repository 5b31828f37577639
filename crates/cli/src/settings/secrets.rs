//! Keys, passphrases and passwords.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use pgreel_base::{Error, ErrorKind};
use pgreel_repo::{Credential, Options, Repository};
use pgreel_store::Location;
use zeroize::Zeroizing;

use super::{Settings, user_folder};

impl Settings {
    /// The key file that is set, or else where `init --encrypt` puts this repository's.
    pub fn key_file(&self) -> Result<Option<PathBuf>> {
        let set =
            self.flags.key_file.clone().or(self.file.key_file.as_deref().map(|path| self.beside_file(path)));
        Ok(set.or(default_key_file(&self.location()?)).map(std::path::absolute).transpose()?)
    }

    /// If this repository's key is found without a setting, sees to it that the copy's is too.
    pub fn share_default_key(&self, copy: &Repository) -> Result<()> {
        if let Some(Credential::DefaultKeyFile(_)) = self.credential()?
            && let Some((key, path)) = copy.master_key().zip(default_key_file(copy.location()))
            && !copy.is_opened_by(&path)
            && let Err(error) = key.write(&path)
        {
            tracing::warn!(
                "cannot write {}, so commands on the copy need --key-file: {error}",
                path.display()
            );
        }
        Ok(())
    }

    /// Whether a server finds the key, given only the repository and the settings file.
    pub fn key_is_known_to_servers(&self) -> Result<bool> {
        let in_file = self.file.key_file.is_some() || self.file.passphrase_file.is_some();
        Ok(in_file || (self.flags.key_file.is_none() && self.key_file()?.is_some_and(|path| path.exists())))
    }

    pub fn passphrase(&self) -> Result<Option<Zeroizing<String>>> {
        match passphrase_from("PGREEL_PASSPHRASE")? {
            None => self
                .file
                .passphrase_file
                .as_deref()
                .map(|path| read_secret(&self.beside_file(path)))
                .transpose(),
            found => Ok(found),
        }
    }

    pub(super) fn credential(&self) -> Result<Option<Credential>> {
        let key_file = self.key_file()?;
        if self.flags.key_file.is_some()
            || (self.file.key_file.is_some() && passphrase_from("PGREEL_PASSPHRASE")?.is_none())
        {
            return Ok(key_file.map(Credential::KeyFile));
        }
        let by_default = key_file.filter(|path| path.exists()).map(Credential::DefaultKeyFile);
        Ok(self.passphrase()?.map(Credential::Passphrase).or(by_default))
    }
}

fn default_key_file(location: &Location) -> Option<PathBuf> {
    Some(user_folder()?.join(format!("{:08x}.key", pgreel_wal::crc32c(location.to_string().as_bytes()))))
}

/// White space is never trimmed from a passphrase, since a repository may have been made with it.
pub(super) fn note_white_space(error: Error, options: &Options) -> Error {
    match &options.credential {
        Some(Credential::Passphrase(text))
            if text.trim() != text.as_str() && error.kind() == ErrorKind::Refused =>
        {
            error.with_detail("The passphrase that is set begins or ends with white space, which counts.")
        }
        _ => error,
    }
}

/// A passphrase from a variable, or from the file that the same variable with `_FILE` names.
pub fn passphrase_from(variable: &str) -> Result<Option<Zeroizing<String>>> {
    match std::env::var(variable) {
        Ok(passphrase) if !passphrase.is_empty() => Ok(Some(passphrase.into())),
        Err(std::env::VarError::NotUnicode(_)) => bail!("{variable} is not UTF-8"),
        _ => {
            std::env::var_os(format!("{variable}_FILE")).map(|path| read_secret(Path::new(&path))).transpose()
        }
    }
}

/// The first line of a file, as an editor may have saved it.
pub(super) fn read_secret(path: &Path) -> Result<Zeroizing<String>> {
    let content = pgreel_base::read_text(path)
        .map(Zeroizing::new)
        .with_context(|| format!("cannot read the passphrase or password file {}", path.display()))?;
    let line = content.lines().next().filter(|line| !line.is_empty());
    Ok(line.with_context(|| format!("the first line of {} is empty", path.display()))?.to_owned().into())
}
