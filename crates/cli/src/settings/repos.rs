//! Which repository a name or an address means, and which part of the settings file holds for it.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::Result;
use pgreel_base::refused;
use pgreel_ops::expire::Policy;
use pgreel_repo::notes::LastSync;
use pgreel_repo::{Cluster, Options};
use pgreel_store::{Location, StoreOptions};

use super::keys::{KEYS, Topic, Values};
use super::{SYSTEM_FILE, Settings};

impl Settings {
    pub fn location(&self) -> Result<Location> {
        match (&self.flags.repo, &self.file.repo) {
            (Some(repo), _) => self.location_of(repo),
            (None, Some(repo)) => self.address_in_file(repo),
            (None, None) => Err(refused!("no repository is set").with_hint(format!(
                "give --repo, set PGREEL_REPO, or put repo = \"...\" into {SYSTEM_FILE}."
            )))?,
        }
    }

    /// How to reach another repository than the command's own, whose key it shares.
    pub fn options_of(&self, repo: &str) -> Result<Options> {
        let store = match self.named_by(repo) {
            Some((_, table)) => self.store_of(table),
            // The past is that of one repository.
            None => self.store_of(&self.file).without_as_of(),
        };
        let (location, compression) = (self.location_of(repo)?, self.compression());
        Ok(Options { location, store, credential: None, compression, jobs: self.jobs() })
    }

    /// Fails for a word that was most likely meant as a name, and would make a directory wherever the command runs.
    pub fn ensure_no_slip(&self, repo: &str) -> Result<()> {
        if !self.file.repos.contains_key(repo) && !repo.contains('/') && !Path::new(repo).exists() {
            let hint = format!("add a table [repos.{repo}], or write ./{repo} for a directory.");
            self.location_of(repo)?;
            Err(refused!("the settings file has no repository named {repo}").with_hint(hint))?;
        }
        Ok(())
    }

    /// What the settings file says that this cluster keeps. The first repository's rules must not cut years from a copy
    /// that is given by its address.
    pub fn retention(&self, cluster: &Cluster) -> Result<Policy> {
        self.ensure_own_retention()?;
        let table = self.table();
        let count = |setting: Option<NonZeroUsize>| setting.map(usize::from);
        let policy = Policy {
            keep: count(table.keep),
            window: table.window,
            keep_daily: count(table.keep_daily),
            keep_weekly: count(table.keep_weekly),
            keep_monthly: count(table.keep_monthly),
            keep_yearly: count(table.keep_yearly),
        };
        let first = self.file.repo.as_deref().and_then(|repo| self.address_in_file(repo).ok());
        let place = cluster.repository().location();
        let is_in_file = self.named().is_some() || first.as_ref() == Some(place);
        if !policy.is_empty() && !is_in_file && !cluster.list_notes::<LastSync>()?.is_empty() {
            Err(refused!(
                "{place} is a copy, and the retention in the settings file may be meant for its original"
            )
            .with_hint("give the copy a table [repos.NAME], with its address as repo and its own rules."))?;
        }
        Ok(policy)
    }

    /// Nor must a variable that is meant for the first repository.
    fn ensure_own_retention(&self) -> Result<()> {
        let keys = KEYS.iter().filter(|key| key.topic == Topic::Retention);
        let mut variables = keys.map(|key| format!("PGREEL_{}", key.name.to_uppercase()));
        match self.named().zip(variables.find(|name| std::env::var_os(name).is_some())) {
            Some(((name, _), variable)) => {
                Err(refused!("{variable} is set, but {name} has its own retention")
                    .with_hint(format!("unset it, and give a flag or put the rule under [repos.{name}].")))?
            }
            None => Ok(()),
        }
    }

    /// The part of the file that has the command's repository, its store and its retention.
    pub(super) fn table(&self) -> &Values {
        self.named().map_or(&self.file, |(_, table)| table)
    }

    pub(super) fn named(&self) -> Option<(&String, &Values)> {
        self.named_by(self.flags.repo.as_deref()?)
    }

    pub(super) fn store_of(&self, table: &Values) -> StoreOptions {
        table.storage.clone().relative_to(&self.beside_file(Path::new("")))
    }

    /// The table with this name or address. A restored server knows its repository by the address.
    fn named_by(&self, repo: &str) -> Option<(&String, &Values)> {
        let address = |table: &Values| self.address_in_file(table.repo.as_deref()?).ok();
        self.file.repos.get_key_value(repo).or_else(|| {
            let wanted =
                Some(repo.parse().ok()?).filter(|wanted| Some(wanted) != address(&self.file).as_ref())?;
            self.file.repos.iter().find(|(_, table)| address(table).as_ref() == Some(&wanted))
        })
    }

    fn location_of(&self, repo: &str) -> Result<Location> {
        match self.file.repos.get(repo).map(|table| &table.repo) {
            None => Ok(repo.parse()?),
            Some(Some(address)) => self.address_in_file(address),
            Some(None) => Err(refused!("[repos.{repo}] in the settings file has no address")
                .with_hint("add repo = \"...\" to it."))?,
        }
    }

    fn address_in_file(&self, repo: &str) -> Result<Location> {
        Ok(match Path::new(repo).starts_with("~") {
            true => self.beside_file(Path::new(repo)).to_string_lossy().parse()?,
            false => Location::relative_to(repo, &self.beside_file(Path::new("")))?,
        })
    }
}
