//! The archivers that are compared, and how a server is set up for each.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::Result;
use pgreel_testkit::process::Background;
use pgreel_testkit::{Cluster, Pgreel, Postgres, Run, command, wait_until};

use super::PgBackRest;

#[derive(Clone)]
pub enum Archiver {
    Nothing,
    Basic,
    /// In its fastest form: a daemon that looks ahead.
    Walrus {
        program: PathBuf,
    },
    PgBackRest {
        program: PathBuf,
        compression: &'static str,
    },
    Pgreel {
        pgreel: Pgreel,
        /// `None` is the default codec.
        codec: Option<&'static str>,
        /// The variables that name and reach a repository, if it is not to be a local directory.
        remote: Vec<(&'static str, String)>,
    },
}

/// A running server that archives, with its repository in its scratch directory.
pub struct Archiving {
    pub cluster: Cluster,
    /// Ours, pointed at the server and the repository.
    pub pgreel: Option<Pgreel>,
    pub pgbackrest: Option<PgBackRest>,
    _daemon: Option<Background>,
}

impl Archiving {
    pub fn repo(&self) -> PathBuf {
        self.cluster.dir().join("repo")
    }
}

impl Archiver {
    pub fn pgreel(pgreel: &Pgreel, codec: Option<&'static str>) -> Self {
        Self::Pgreel { pgreel: pgreel.clone(), codec, remote: Vec::new() }
    }

    /// Starts a durable server on `data` that archives into a new repository.
    pub fn start(&self, postgres: &Postgres, data: &Path, jobs: usize) -> Result<Archiving> {
        let mut cluster = Cluster::builder(postgres).open(data);
        let dir = cluster.dir().to_owned();
        let repo = dir.join("repo");
        std::fs::create_dir(&repo)?;
        for (name, value) in [
            ("archive_mode", "on"),
            ("archive_command", ""),
            ("archive_timeout", "1d"),
            ("fsync", "on"),
            ("autovacuum", "off"),
        ] {
            cluster.override_setting(name, value);
        }
        let (mut ours, mut pgbackrest, mut daemon) = (None, None, None);
        match self {
            Self::Nothing => {
                let mut cc = command("cc");
                cc.args(["-shared", "-fPIC", "-o", "nothing.so", "-x", "c", "-"]).current_dir(&dir);
                cc.arg(format!("-DMAJOR={}", postgres.major())).input(include_str!("nothing.c")).succeed();
                cluster.override_setting("archive_library", dir.join("nothing.so").display());
            }
            Self::Basic => {
                cluster.override_setting("archive_library", "basic_archive");
                cluster.override_setting("basic_archive.archive_directory", repo.display());
            }
            Self::Walrus { program } => {
                let socket = dir.join("walrus.socket");
                let mut walrus = command(program);
                walrus.arg("daemon").arg(&socket).current_dir(data).env("PGDATA", data).stdout(Stdio::null());
                walrus.env("WALG_FILE_PREFIX", &repo).env("WALG_COMPRESSION_METHOD", "zstd");
                walrus.env("WALG_LOG_LEVEL", "ERROR");
                walrus.env("WALG_UPLOAD_CONCURRENCY", jobs.to_string()).env("WALG_THREADS", jobs.to_string());
                daemon = Some(Background(walrus.spawn()?));
                wait_until("wal-rus listens", || socket.exists());
                let (program, socket, data) = (program.display(), socket.display(), data.display());
                let push = format!("'{program}' daemon-client --socket '{socket}' wal-push '{data}/%p'");
                cluster.override_setting("archive_command", push);
            }
            Self::PgBackRest { program, compression } => {
                let configured = PgBackRest::configure(program, &cluster, compression, jobs)?;
                cluster.override_setting("archive_command", configured.archive_command());
                pgbackrest = Some(configured);
            }
            Self::Pgreel { pgreel, codec, remote } => {
                // Later variables win, so a remote repository replaces the local one.
                let mut env =
                    vec![("PGREEL_REPO", repo.display().to_string()), ("PGREEL_JOBS", jobs.to_string())];
                env.extend(
                    codec.map(|codec| ("PGREEL_CODEC", codec.to_owned())).into_iter().chain(remote.clone()),
                );
                let pgreel = pgreel.envs(env.clone()).server(&cluster);
                pgreel.run(["init"]).success();
                pgreel.command().args(["module", "install"]).arg(&dir).succeed();
                cluster.override_setting("archive_library", dir.join("pgreel.so").display());
                let location = env.iter().rfind(|(name, _)| *name == "PGREEL_REPO").map(|(_, value)| value);
                cluster.override_setting("pgreel.repo", location.expect("it was set above"));
                env.into_iter().for_each(|(name, value)| cluster.set_env(name, value));
                ours = Some(pgreel);
            }
        }
        cluster.start();
        // Each registers the cluster once in its life, which is no part of archiving.
        if let Some(pgreel) = &ours {
            pgreel.command().args(["setup", "--replace", "--module"]).arg(&dir).succeed();
        }
        if let Some(pgbackrest) = &pgbackrest {
            pgbackrest.command().arg("stanza-create").succeed();
        }
        Ok(Archiving { cluster, pgreel: ours, pgbackrest, _daemon: daemon })
    }
}

impl fmt::Display for Archiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nothing => write!(f, "a module that does nothing"),
            Self::Basic => write!(f, "basic_archive"),
            Self::Walrus { .. } => write!(f, "wal-rus daemon, zstd"),
            Self::PgBackRest { program, compression } => {
                write!(f, "pgBackRest {} async, {compression}", PgBackRest::version(program))
            }
            Self::Pgreel { codec: Some(codec), .. } => write!(f, "pgreel, {codec}"),
            Self::Pgreel { codec: None, .. } => write!(f, "pgreel"),
        }
    }
}
