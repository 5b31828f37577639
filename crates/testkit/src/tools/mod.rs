//! Finds programs, or installs them into the [cache](crate::cache).
//!
//! Each is looked for in the cache, then on the system, and is then installed from conda-forge or, for
//! root, with apt. Failing that, the error says what to install.

mod bare_server;
mod install;
mod postgres;
mod regress;

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use postgres::Postgres;
pub use regress::regression_suite;

use install::{Slot, all_on_path, apt, conda, on_path, output, run};

/// A tool that is not there and could not be installed.
pub struct Missing {
    tool: String,
    attempts: Vec<String>,
    remedy: String,
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} is not installed", self.tool)?;
        for attempt in &self.attempts {
            writeln!(f, "  {attempt}")?;
        }
        write!(f, "  hint: {}", self.remedy)
    }
}

impl fmt::Debug for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Missing {}

/// The `minio` server.
pub fn minio() -> Result<PathBuf, Missing> {
    let slot = Slot::new("minio", "install micromamba, or put MinIO's server `minio` on PATH");
    slot.obtain(|| slot.program("bin/minio"), &[&|dir| conda(dir, "minio-server")])
}

/// OpenSSH's server. Debian's package would start one for the whole host, so it is not used.
pub fn sshd() -> Result<PathBuf, Missing> {
    let slot = Slot::new("openssh", "install micromamba, or put OpenSSH's `sshd` on PATH");
    system_program("ssh", "openssh-client")?;
    slot.obtain(|| slot.program("bin/sshd"), &[&|dir| conda(dir, "openssh")])
}

/// Azurite's blob server, which runs on the `node` of PATH.
pub fn azurite() -> Result<PathBuf, Missing> {
    let slot = Slot::new("azurite", "install Node.js and npm, or run `npm install --global azurite`");
    let npm = ["install", "--no-audit", "--no-fund", "--ignore-scripts", "azurite@3", "--prefix"];
    slot.obtain(
        || slot.program("node_modules/.bin/azurite-blob"),
        &[&|dir| run(Command::new("npm").args(npm).arg(dir))],
    )
}

/// The `etcd` server, which has `etcdctl` beside it. Debian's package would start one for the whole host.
pub fn etcd() -> Result<PathBuf, Missing> {
    let slot = Slot::new("etcd", "install micromamba, or put `etcd` and `etcdctl` on PATH");
    slot.obtain(|| slot.program("bin/etcd"), &[&|dir| conda(dir, "etcd")])
}

/// Patroni in a virtual environment of its own, with `patronictl` beside it.
pub fn patroni() -> Result<PathBuf, Missing> {
    let slot = Slot::new("patroni", "install Python 3 with its module venv");
    let install = |dir: &Path| {
        let python = on_path("python3").ok_or("there is no python3 on PATH that every user can run")?;
        run(Command::new(python).args(["-m", "venv"]).arg(dir))?;
        run(Command::new(dir.join("bin/pip")).args(["install", "patroni[etcd3,psycopg2-binary]==4.1.*"]))
    };
    slot.obtain(
        || slot.path("bin/patroni"),
        &[&install, &|dir| apt(&["python3-venv"]).and_then(|()| install(dir))],
    )
}

/// The newest pgBackRest on PATH, a peer in benchmarks.
pub fn pgbackrest() -> Result<PathBuf, Missing> {
    let slot = Slot::new("pgbackrest", "install your system's package `pgbackrest`");
    let newest = || all_on_path("pgbackrest").max_by_key(|program| pgbackrest_version(program));
    slot.obtain(newest, &[&|_| apt(&["pgbackrest"])])
}

/// Such as `[2, 54, 1]`. It is empty if the program does not run.
pub fn pgbackrest_version(program: &Path) -> Vec<u32> {
    let banner = output(Command::new(program).arg("version")).unwrap_or_default();
    banner.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok()).collect()
}

/// rclone, a peer in benchmarks.
pub fn rclone() -> Result<PathBuf, Missing> {
    let slot = Slot::new("rclone", "install micromamba, or put `rclone` on PATH");
    slot.obtain(|| slot.program("bin/rclone"), &[&|dir| conda(dir, "rclone")])
}

/// The binary of wal-rus, a peer in benchmarks. Building it takes minutes.
pub fn walrus() -> Result<PathBuf, Missing> {
    let slot = Slot::new("wal-rus", "run `cargo install wal-rus`");
    slot.obtain(
        || slot.program("bin/walrus"),
        &[&|dir| run(Command::new("cargo").args(["install", "wal-rus", "--root"]).arg(dir).current_dir("/"))],
    )
}

/// A program of the system, which apt has in `package`.
pub fn system_program(program: &str, package: &str) -> Result<PathBuf, Missing> {
    let slot = Slot::new(program, &format!("install your system's package `{package}`"));
    slot.obtain(|| on_path(program), &[&|_| apt(&[package])])
}
