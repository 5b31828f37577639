//! Settings: a flag, then a `PGREEL_*` variable, then the TOML file, then the default.
//!
//! [`flags`], [`variables`] and [`mod@file`] read the three sources, and [`mistakes`] says what a bad one stops. The other
//! modules each answer one question from them.

mod cluster;
mod defaults;
mod file;
mod flags;
mod keys;
mod mistakes;
mod program;
mod repos;
mod secrets;
mod server;
mod variables;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::Result;
use pgreel_repo::{Compression, Options, Repository};

pub use defaults::Replay;
use flags::Codec;
pub use flags::Flags;
use keys::Values;
pub use mistakes::Purpose;
pub use program::executable;
pub use secrets::passphrase_from;

const SYSTEM_FILE: &str = "/etc/pgreel/pgreel.toml";

pub struct Settings {
    purpose: Purpose,
    flags: Flags,
    variables: Values,
    file: Values,
    /// Absolute, if there is a file.
    path: Option<PathBuf>,
    repository: OnceLock<Repository>,
}

impl Settings {
    /// `flag_variables` are the variables that belong to a flag of any command.
    pub fn load(flags: Flags, purpose: Purpose, flag_variables: &[String]) -> Result<Settings> {
        let usual =
            user_folder().map(|folder| folder.join("pgreel.toml")).into_iter().chain([SYSTEM_FILE.into()]);
        let path = flags.config.clone().or_else(|| usual.into_iter().find(|path| path.exists()));
        let path = path.map(std::path::absolute).transpose()?;
        let mut mistakes = Vec::new();
        let variables = variables::read(flag_variables, &mut mistakes);
        let mut file =
            path.as_ref().map(|path| file::read(path, &mut mistakes)).transpose()?.unwrap_or_default();
        file.storage = file.storage.with_variables(std::env::vars_os());
        for named in file.repos.values_mut() {
            named.storage = std::mem::take(&mut named.storage).with_lesser_variables(std::env::vars_os());
        }
        let settings = Settings { purpose, flags, variables, file, path, repository: OnceLock::new() };
        settings.judge(mistakes)?;
        Ok(settings)
    }

    pub fn json(&self) -> bool {
        self.flags.json
    }

    pub fn exclude(&self) -> &[String] {
        &self.file.exclude
    }

    pub fn config_path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// A path in the file is relative to the file.
    fn beside_file(&self, path: &Path) -> PathBuf {
        if let (Ok(rest), Some(home)) = (path.strip_prefix("~"), std::env::home_dir()) {
            return home.join(rest);
        }
        self.path.as_deref().and_then(Path::parent).unwrap_or(Path::new("")).join(path)
    }

    pub fn options(&self) -> Result<Options> {
        let (location, credential, compression) = (self.location()?, self.credential()?, self.compression());
        Ok(Options {
            location,
            store: self.store_of(self.table()),
            credential,
            compression,
            jobs: self.jobs(),
        })
    }

    /// For work that runs on the primary all day, and should leave a large host most of its cores.
    pub fn archiver_options(&self) -> Result<Options> {
        let mut options = Options { jobs: self.jobs_by_default_at_most(8), ..self.options()? };
        // PostgreSQL tries again by itself, three times before it lets a shutdown finish.
        options.store.retry_seconds.get_or_insert(5.0);
        Ok(options)
    }

    pub fn jobs(&self) -> usize {
        self.jobs_by_default_at_most(usize::MAX)
    }

    fn jobs_by_default_at_most(&self, most: usize) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from).min(most);
        self.flags
            .jobs
            .or(self.variables.jobs)
            .or(self.file.jobs)
            .map_or_else(cores, |jobs| jobs.get().min(1024))
    }

    pub fn archive_memory(&self) -> u64 {
        self.variables.archive_memory.or(self.file.archive_memory).unwrap_or(384_000_000)
    }

    pub fn compression(&self) -> Compression {
        match self.flags.codec.or(self.variables.codec).or(self.file.codec) {
            Some(Codec::Zstd) => Compression::Zstd,
            Some(Codec::Pgreel) | None => Compression::Pgreel,
        }
    }

    pub fn repository(&self) -> Result<Repository> {
        self.open_once(Repository::open)
    }

    /// The same for work that may add to a copy which takes no other writer. It must be the first to ask.
    pub fn repository_or_copy(&self) -> Result<Repository> {
        self.open_once(Repository::open_copy)
    }

    fn open_once(&self, open: fn(&Options) -> pgreel_base::Result<Repository>) -> Result<Repository> {
        if let Some(open) = self.repository.get() {
            return Ok(open.clone());
        }
        let options = self.options()?;
        let opened = open(&options).map_err(|error| secrets::note_white_space(error, &options))?;
        Ok(self.repository.get_or_init(|| opened).clone())
    }
}

fn user_folder() -> Option<PathBuf> {
    let base = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(base.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("pgreel"))
}
