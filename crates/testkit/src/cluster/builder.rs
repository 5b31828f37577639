//! Making a cluster.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::Cluster;
use crate::cache::{cache, fingerprint, lock};
use crate::{Postgres, Run, copy_tree, free_port, scratch};

/// Small and quick, for tests. A builder's own settings come after these.
const TEST_SETTINGS: &str = "shared_buffers = 16MB\nmax_connections = 30\nfsync = off\n\
    wal_retrieve_retry_interval = 100ms\nlog_timezone = UTC\ntimezone = UTC\n";

/// Options for a new [`Cluster`]. By default it has checksums, 16 MB segments, a superuser `postgres`
/// that needs no password, a private socket and no TCP.
#[derive(Debug, Clone)]
#[must_use]
pub struct Builder {
    postgres: Postgres,
    checksums: bool,
    initdb_args: Vec<String>,
    own_system_id: bool,
    test_settings: bool,
    settings: String,
    env: Vec<(String, String)>,
    tcp: bool,
    plain_archive: bool,
}

impl Builder {
    pub(super) fn new(postgres: &Postgres) -> Self {
        Self {
            postgres: postgres.clone(),
            checksums: true,
            initdb_args: Vec::new(),
            own_system_id: false,
            test_settings: true,
            settings: String::new(),
            env: Vec::new(),
            tcp: false,
            plain_archive: false,
        }
    }

    pub fn checksums(mut self, on: bool) -> Self {
        self.checksums = on;
        self
    }

    pub fn segment_size_mb(self, megabytes: u32) -> Self {
        self.initdb_arg(format!("--wal-segsize={megabytes}"))
    }

    pub fn initdb_arg(mut self, arg: impl Into<String>) -> Self {
        self.initdb_args.push(arg.into());
        self
    }

    /// Runs `initdb`. Without this, clusters with equal options are copies of one cached template, and
    /// **share a system identifier**.
    pub fn own_system_id(mut self) -> Self {
        self.own_system_id = true;
        self
    }

    /// Keeps PostgreSQL's defaults, `fsync` among them, instead of settings that make tests quick.
    pub fn stock_settings(mut self) -> Self {
        self.test_settings = false;
        self
    }

    /// Adds a line to `postgresql.conf`. The value is quoted here.
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.settings += &setting_line(name, &value.to_string());
        self
    }

    /// Sets a variable for the server, and so for its archive and restore commands.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub fn envs(self, variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        variables.into_iter().fold(self, |builder, (name, value)| builder.env(name, value))
    }

    /// Also listens on 127.0.0.1, at [`Cluster::port`].
    pub fn tcp(mut self) -> Self {
        self.tcp = true;
        self
    }

    /// Archives with `cp` into [`Cluster::archive_dir`].
    pub fn plain_archive(mut self) -> Self {
        self.plain_archive = true;
        self
    }

    /// Creates the cluster and starts it.
    #[track_caller]
    pub fn start(self) -> Cluster {
        let mut cluster = self.create();
        cluster.start();
        cluster
    }

    /// Creates the cluster and leaves it stopped.
    #[track_caller]
    pub fn create(mut self) -> Cluster {
        if self.test_settings {
            self.settings.insert_str(0, TEST_SETTINGS);
        }
        self.build(None, |builder, data| match builder.own_system_id {
            true => builder.initdb(data),
            false => copy_tree(&builder.template(), data),
        })
    }

    /// A stopped cluster on an existing data directory, such as a restored one, which stays on drop.
    /// The directory is changed only by [`set`](Self::set).
    #[track_caller]
    pub fn open(self, data: impl Into<PathBuf>) -> Cluster {
        self.build(Some(data.into()), |_, _| ())
    }

    /// A stopped cluster on a copy of a data directory.
    #[track_caller]
    pub fn copy_of(self, source: &Path) -> Cluster {
        self.build(None, |_, data| copy_tree(source, data))
    }

    /// A running standby that streams from `primary`, made with `pg_basebackup`.
    #[track_caller]
    pub fn standby_of(self, primary: &Cluster) -> Cluster {
        let mut standby = self.build(None, |_, data| primary.base_backup(data, &["--wal-method=stream"]));
        fs::write(standby.data_dir().join("standby.signal"), "").expect("create standby.signal");
        standby.override_setting("primary_conninfo", primary.conninfo());
        standby.start();
        standby
    }

    #[track_caller]
    fn build(self, data: Option<PathBuf>, fill: impl FnOnce(&Self, &Path)) -> Cluster {
        let dir = scratch();
        let data = data.unwrap_or_else(|| dir.path().join("data"));
        fill(&self, &data);
        append_settings(&data, &self.settings);
        let port = if self.tcp { free_port() } else { 5432 };
        let mut cluster = Cluster {
            postgres: self.postgres,
            data,
            port,
            env: self.env,
            overrides: Vec::new(),
            server: None,
            dir,
        };
        cluster.override_setting("listen_addresses", if self.tcp { "127.0.0.1" } else { "" });
        if self.plain_archive {
            cluster.archive_into(&cluster.archive_dir());
        }
        cluster
    }

    fn initdb(&self, data: &Path) {
        let mut initdb = self.postgres.command("initdb");
        initdb.args(["--no-sync", "--encoding=UTF8", "--locale=C", "--auth=trust", "--username=postgres"]);
        if self.checksums {
            initdb.arg("--data-checksums");
        } else if self.postgres.major() >= 18 {
            initdb.arg("--no-data-checksums");
        }
        initdb.args(&self.initdb_args).arg(data).succeed();
    }

    fn template(&self) -> PathBuf {
        let key = fingerprint((&self.postgres, self.checksums, &self.initdb_args));
        let template = cache().join("templates").join(format!("{}-{key}", self.postgres));
        let _lock = lock(&template).expect("lock the template");
        if !template.exists() {
            let dir = scratch();
            self.initdb(&dir.path().join("data"));
            fs::rename(dir.path().join("data"), &template).expect("keep the template");
        }
        template
    }
}

pub(super) fn setting_line(name: &str, value: &str) -> String {
    format!("{name} = '{}'\n", value.replace('\\', "\\\\").replace('\'', "''"))
}

#[track_caller]
pub(super) fn append_settings(data: &Path, lines: &str) {
    let path = data.join("postgresql.conf");
    if !lines.is_empty()
        && let Err(error) =
            OpenOptions::new().append(true).open(&path).and_then(|mut file| file.write_all(lines.as_bytes()))
    {
        panic!("cannot add to {}: {error}", path.display());
    }
}
