use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use pgreel_base::refused;
use serde_json::json;
use zeroize::Zeroizing;

use crate::output;
use crate::settings::{Settings, passphrase_from};

#[derive(clap::Subcommand)]
pub enum Passphrase {
    /// Set a new passphrase, from PGREEL_NEW_PASSPHRASE or the terminal. No data is rewritten, and key files stay valid
    Change,
}

#[derive(clap::Subcommand)]
pub enum Key {
    /// Write the repository's key to a new private file, as for a server on another host
    Export { file: PathBuf },
}

pub fn passphrase(settings: &Settings, Passphrase::Change: &Passphrase) -> Result<()> {
    const VARIABLE: &str = "PGREEL_NEW_PASSPHRASE";
    let repository = settings.repository()?;
    ensure!(repository.master_key().is_some(), "{} is not encrypted", repository.location());
    repository.change_passphrase(&new_passphrase(passphrase_from(VARIABLE)?, VARIABLE)?)?;
    output::report(settings.json(), &json!({ "changed": true }), |_| "The passphrase is changed.".into())
}

pub fn key(settings: &Settings, Key::Export { file }: &Key) -> Result<()> {
    let repository = settings.repository()?;
    let key =
        repository.master_key().with_context(|| format!("{} is not encrypted", repository.location()))?;
    key.write(file).with_context(|| format!("cannot write {}", file.display()))?;
    output::report(settings.json(), &json!({ "key_file": file.to_string_lossy() }), |_| {
        format!("Wrote the key to {}.", file.display())
    })
}

/// The passphrase that was given, or else one that is typed twice.
pub fn new_passphrase(given: Option<Zeroizing<String>>, variable: &str) -> Result<Zeroizing<String>> {
    if let Some(passphrase) = given {
        return Ok(passphrase);
    }
    let terminal = console::Term::stderr();
    ensure!(
        terminal.is_term() && std::io::stdin().is_terminal(),
        refused!("no passphrase is given").with_hint(format!("set {variable}, or run this in a terminal."))
    );
    let ask =
        |prompt| terminal.write_str(prompt).and_then(|()| terminal.read_secure_line()).map(Zeroizing::new);
    let passphrase = ask("New passphrase: ")?;
    ensure!(!passphrase.is_empty(), "the passphrase is empty");
    ensure!(passphrase == ask("Once more: ")?, "the two passphrases differ");
    Ok(passphrase)
}
