//! Settings: a flag, then a `PGREEL_*` variable, then the TOML file, then the default.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use pgreel_base::refused;
use pgreel_client::ConnInfo;
use pgreel_repo::{Cluster, Compression, Credential, Options, Repository, SystemId};
use pgreel_store::{Location, StoreOptions};
use serde::Deserialize;
use zeroize::Zeroizing;

const SYSTEM_FILE: &str = "/etc/pgreel/pgreel.toml";

/// The settings that every command takes.
#[derive(clap::Args)]
#[command(next_help_heading = "Settings")]
pub struct Flags {
    /// The repository: a directory, or s3://, gs:// or az:// and a bucket
    #[arg(long, global = true, env = "PGREEL_REPO", value_name = "DIR|URL", hide_env_values = true)]
    repo: Option<String>,
    /// The settings file [default: ~/.config/pgreel/pgreel.toml, or /etc/pgreel/pgreel.toml]
    #[arg(long, global = true, env = "PGREEL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The system identifier of the cluster [default: the one registered last]
    #[arg(long, global = true, env = "PGREEL_CLUSTER", value_name = "SYSID")]
    cluster: Option<SystemId>,
    /// How many cores to use [default: all, but at most 8 for archiving]
    #[arg(long, short, global = true, env = "PGREEL_JOBS", value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// How to compress what is stored [default: pgreel]
    #[arg(long, global = true, env = "PGREEL_CODEC")]
    codec: Option<Codec>,
    /// The key of an encrypted repository
    #[arg(long, global = true, env = "PGREEL_KEY_FILE", value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// The server, as a connection string or URI [default: the PG* variables]
    #[arg(
        long,
        short,
        global = true,
        env = "PGREEL_DBNAME",
        value_name = "CONNINFO",
        hide_env_values = true
    )]
    dbname: Option<String>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Codec {
    /// Understands WAL records and pages
    Pgreel,
    /// Takes about twice the space, and less CPU
    Zstd,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    repo: Option<String>,
    cluster: Option<toml::Value>,
    jobs: Option<NonZeroUsize>,
    codec: Option<Codec>,
    key_file: Option<PathBuf>,
    passphrase_file: Option<PathBuf>,
    dbname: Option<String>,
    password_file: Option<PathBuf>,
    keep: Option<NonZeroUsize>,
    keep_daily: Option<NonZeroUsize>,
    keep_weekly: Option<NonZeroUsize>,
    keep_monthly: Option<NonZeroUsize>,
    keep_yearly: Option<NonZeroUsize>,
    window: Option<String>,
    #[serde(default)]
    storage: StoreOptions,
}

pub struct Settings {
    flags: Flags,
    file: File,
    /// Absolute, if there is a file.
    path: Option<PathBuf>,
}

impl Settings {
    pub fn load(flags: Flags) -> Result<Settings> {
        let usual =
            user_folder().map(|folder| folder.join("pgreel.toml")).into_iter().chain([SYSTEM_FILE.into()]);
        let path = flags.config.clone().or_else(|| usual.into_iter().find(|path| path.exists()));
        let path = path.map(std::path::absolute).transpose()?;
        let read = |path: &PathBuf| {
            read_file(path).with_context(|| format!("cannot use the settings file {}", path.display()))
        };
        Ok(Settings { file: path.as_ref().map(read).transpose()?.unwrap_or_default(), flags, path })
    }

    pub fn json(&self) -> bool {
        self.flags.json
    }

    pub fn keep(&self) -> Option<NonZeroUsize> {
        self.file.keep
    }

    pub fn keep_daily(&self) -> Option<NonZeroUsize> {
        self.file.keep_daily
    }

    pub fn keep_weekly(&self) -> Option<NonZeroUsize> {
        self.file.keep_weekly
    }

    pub fn keep_monthly(&self) -> Option<NonZeroUsize> {
        self.file.keep_monthly
    }

    pub fn keep_yearly(&self) -> Option<NonZeroUsize> {
        self.file.keep_yearly
    }

    pub fn window(&self) -> Result<Option<jiff::Span>> {
        let window = self.file.window.as_deref().map(crate::input::retention).transpose();
        window.map_err(|error| anyhow!("cannot use the setting window: {error}"))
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

    pub fn location(&self) -> Result<Location> {
        Ok(match (&self.flags.repo, &self.file.repo) {
            (Some(repo), _) => repo.parse()?,
            (None, Some(repo)) if repo.contains("://") || repo.is_empty() => repo.parse()?,
            (None, Some(repo)) => self.beside_file(Path::new(repo)).to_string_lossy().parse()?,
            (None, None) => bail!(refused!("no repository is set").with_hint(format!(
                "give --repo, set PGREEL_REPO, or put repo = \"...\" into {SYSTEM_FILE}."
            ))),
        })
    }

    pub fn cluster_id(&self) -> Result<Option<SystemId>> {
        let in_file = self
            .file
            .cluster
            .as_ref()
            .map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned).parse());
        Ok(self.flags.cluster.or(in_file.transpose().map_err(|error: String| anyhow!(error))?))
    }

    /// The key file that is set, or else where `init --encrypt` puts this repository's.
    pub fn key_file(&self) -> Result<Option<PathBuf>> {
        let set =
            self.flags.key_file.clone().or(self.file.key_file.as_deref().map(|path| self.beside_file(path)));
        let name = format!("{:08x}.key", pgreel_wal::crc32c(self.location()?.to_string().as_bytes()));
        Ok(set.or(user_folder().map(|folder| folder.join(name))).map(std::path::absolute).transpose()?)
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

    fn credential(&self) -> Result<Option<Credential>> {
        let key_file = self.key_file()?.map(Credential::KeyFile);
        if self.flags.key_file.is_some()
            || (self.file.key_file.is_some() && passphrase_from("PGREEL_PASSPHRASE")?.is_none())
        {
            return Ok(key_file);
        }
        let by_default = self.key_file()?.filter(|path| path.exists()).map(Credential::DefaultKeyFile);
        Ok(self.passphrase()?.map(Credential::Passphrase).or(by_default))
    }

    pub fn options(&self) -> Result<Options> {
        let (location, credential, compression) = (self.location()?, self.credential()?, self.compression());
        let store = self.file.storage.clone().relative_to(&self.beside_file(Path::new("")));
        Ok(Options { location, store, credential, compression, jobs: self.jobs() })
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
        self.flags.jobs.or(self.file.jobs).map_or_else(cores, |jobs| jobs.get().min(1024))
    }

    /// The flags that make another command, typed in the same directory, mean the same repository and cluster.
    pub fn given_flags(&self) -> Vec<String> {
        let Flags { repo, config, cluster, key_file, .. } = &self.flags;
        let path = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        let flags = [
            ("--repo", repo.clone()),
            ("--config", path(config)),
            ("--cluster", cluster.map(|id| id.to_string())),
            ("--key-file", path(key_file)),
        ];
        flags.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])).flatten().collect()
    }

    pub fn compression(&self) -> Compression {
        match self.flags.codec.or(self.file.codec) {
            Some(Codec::Zstd) => Compression::Zstd,
            Some(Codec::Pgreel) | None => Compression::Pgreel,
        }
    }

    pub fn repository(&self) -> Result<Repository> {
        Ok(Repository::open(&self.options()?)?)
    }

    pub fn cluster(&self) -> Result<Cluster> {
        pgreel_ops::choose_cluster(&self.repository()?, self.cluster_id()?)
    }

    /// Whether the user has said where a server is.
    pub fn names_a_server(&self) -> bool {
        self.flags.dbname.is_some()
            || self.file.dbname.is_some()
            || ["PGHOST", "PGHOSTADDR", "PGSERVICE"].iter().any(|name| std::env::var_os(name).is_some())
    }

    pub fn server(&self) -> Result<ConnInfo> {
        let mut server = ConnInfo::resolve(self.flags.dbname.as_deref().or(self.file.dbname.as_deref()))?;
        let from_argv =
            self.flags.dbname.is_some() && self.flags.dbname != std::env::var("PGREEL_DBNAME").ok();
        ensure!(
            !(from_argv && server.has_inline_password()),
            refused!("a password on the command line is visible to every user of this host")
                .with_hint("use ~/.pgpass, PGPASSWORD, or password_file in the settings file.")
        );
        if let Some(path) =
            self.file.password_file.as_deref().filter(|_| std::env::var_os("PGPASSWORD").is_none())
        {
            server.set_password(&read_secret(&self.beside_file(path))?)?;
        }
        if server.dbname().is_none() {
            server.set_dbname("postgres")?;
        }
        Ok(server)
    }

    /// The words that make a server run pgreel on this repository, without this process's directory and variables.
    pub fn program(&self, repository: &Repository) -> Result<Vec<OsString>> {
        let mut words = vec![executable()?.into(), "--repo".into(), repository.location().to_string().into()];
        words.extend(self.path.iter().flat_map(|path| ["--config".into(), path.into()]));
        if let Some(variable) = self.file.storage.secret_variable(repository.location()) {
            tracing::warn!(
                "the server will need {variable} and the store's other variables in its environment\n  \
                 hint: under systemd it has none of yours. The [storage] table of a settings file can name files instead."
            );
        }
        if repository.master_key().is_some() {
            match self.key_file()?.filter(|path| repository.is_opened_by(path)) {
                Some(path) => words.extend(["--key-file".into(), path.into()]),
                None if self.file.passphrase_file.is_some() => {}
                None => tracing::warn!(
                    "the server will need PGREEL_PASSPHRASE in its environment, since no key file is set\n  \
                     hint: `pgreel key export FILE` writes one, for --key-file."
                ),
            }
        }
        Ok(words)
    }
}

pub fn executable() -> Result<PathBuf> {
    std::env::current_exe().context("cannot tell where pgreel is installed")
}

fn user_folder() -> Option<PathBuf> {
    let base = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(base.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("pgreel"))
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
fn read_secret(path: &Path) -> Result<Zeroizing<String>> {
    let content = Zeroizing::new(
        pgreel_base::read_text(path)
            .with_context(|| format!("cannot read the passphrase or password file {}", path.display()))?,
    );
    let line = content.lines().next().filter(|line| !line.is_empty());
    Ok(line.with_context(|| format!("{} is empty", path.display()))?.to_owned().into())
}

fn read_file(path: &Path) -> Result<File> {
    let text = &pgreel_base::read_text(path)?;
    // The parser's own report quotes the line, which may hold a secret.
    toml::from_str(text).map_err(|error| {
        let line = error.span().map_or(0, |span| text.as_bytes()[..span.start.min(text.len())].iter().filter(|&&byte| byte == b'\n').count()) + 1;
        let names: Vec<&str> = error.message().split('`').skip(1).step_by(2).collect();
        match names.split_first().filter(|_| error.message().starts_with("unknown field")) {
            Some((unknown, known)) => match known.iter().min_by_key(|known| strsim::damerau_levenshtein(&unknown.to_lowercase(), known)) {
                Some(nearest) if strsim::jaro(&unknown.to_lowercase(), nearest) > 0.7 => anyhow!(refused!("line {line}: there is no setting {unknown:?}").with_hint(format!("did you mean {nearest:?}?"))),
                _ => anyhow!(refused!("line {line}: there is no setting {unknown:?}").with_hint(format!("in this part of the file there are {}.", known.join(", ")))),
            },
            None => anyhow!(refused!("line {line}: {}", error.message().trim().replace("a nonzero usize", "a whole number from 1")).with_hint("the file is TOML, as in repo = \"/var/backups/pgreel\", jobs = 4 and window = \"14 days\".")),
        }
    })
}
