//! The package managers.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::Missing;
use crate::cache::{cache, lock};
use crate::user::is_root;

/// One way to install a tool, given an absent directory that it may create.
pub(super) type Installer<'a> = &'a dyn Fn(&Path) -> Result<(), String>;

/// A tool's directory in the cache.
pub(super) struct Slot {
    name: String,
    remedy: String,
}

impl Slot {
    pub fn new(name: &str, remedy: &str) -> Self {
        Self { name: name.to_owned(), remedy: remedy.to_owned() }
    }

    /// Conda writes its prefix into what it installs, so a slot cannot be filled elsewhere and renamed.
    /// This file exists while the slot is incomplete.
    fn marker(&self) -> PathBuf {
        cache().join(format!("{}.incomplete", self.name))
    }

    /// A path in the slot, if it exists and the slot is complete.
    pub fn path(&self, relative: &str) -> Option<PathBuf> {
        let path = cache().join(&self.name).join(relative);
        (path.exists() && !self.marker().exists()).then_some(path)
    }

    /// A program in the slot, else the one of that name on PATH.
    pub fn program(&self, relative: &str) -> Option<PathBuf> {
        self.path(relative).or_else(|| on_path(relative.rsplit('/').next()?))
    }

    /// Tries installers in turn until `find` has an answer.
    pub fn obtain<T>(&self, find: impl Fn() -> Option<T>, installers: &[Installer]) -> Result<T, Missing> {
        if let Some(found) = find() {
            return Ok(found);
        }
        let missing = |attempts| Missing { tool: self.name.clone(), attempts, remedy: self.remedy.clone() };
        let dir = cache().join(&self.name);
        let _lock = lock(&dir).map_err(|error| {
            missing(vec![format!(
                "cannot install into {}: {error}; `cargo xtask` installs tools first",
                dir.display()
            )])
        })?;
        if let Some(found) = find() {
            return Ok(found);
        }
        eprintln!("Installing {}", self.name);
        let mut attempts = Vec::new();
        for installer in installers {
            match self.fill(&dir, installer).map(|()| find()) {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => attempts.push("what was installed is not usable".to_owned()),
                Err(why) => attempts.push(why),
            }
        }
        Err(missing(attempts))
    }

    fn fill(&self, dir: &Path, installer: Installer) -> Result<(), String> {
        fs::write(self.marker(), "").map_err(|error| error.to_string())?;
        let _ = fs::remove_dir_all(dir);
        installer(dir)?;
        fs::remove_file(self.marker()).map_err(|error| error.to_string())
    }
}

fn path_entries(program: &str) -> impl Iterator<Item = PathBuf> {
    let dirs: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    dirs.into_iter().map(move |dir| dir.join(program)).filter(|path| path.is_file())
}

/// A program on PATH that the servers' user can run. For root, that rules out its own home directory.
pub(super) fn on_path(program: &str) -> Option<PathBuf> {
    all_on_path(program).next()
}

/// Like [`on_path`], but each program of that name.
pub(super) fn all_on_path(program: &str) -> impl Iterator<Item = PathBuf> {
    let open_to_all = |path: &Path| fs::metadata(path).is_ok_and(|metadata| metadata.mode() & 0o001 != 0);
    path_entries(program).filter(move |path| !is_root() || path.ancestors().all(open_to_all))
}

/// Runs an installer quietly and returns its output; on failure, the last lines that it wrote.
pub(super) fn output(command: &mut Command) -> Result<String, String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output =
        command.stdin(Stdio::null()).output().map_err(|error| format!("cannot run {program}: {error}"))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let text =
        String::from_utf8_lossy(if output.stderr.is_empty() { &output.stdout } else { &output.stderr });
    let lines: Vec<_> = text.lines().collect();
    Err(format!("{program} failed:\n    {}", lines[lines.len().saturating_sub(5)..].join("\n    ")))
}

pub(super) fn run(command: &mut Command) -> Result<(), String> {
    output(command).map(drop)
}

pub(super) fn conda(dir: &Path, package: &str) -> Result<(), String> {
    let program = ["micromamba", "mamba", "conda"]
        .into_iter()
        .find_map(|program| path_entries(program).next())
        .ok_or("none of micromamba, mamba and conda is on PATH")?;
    let create = ["create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge", "--prefix"];
    run(Command::new(program).args(create).arg(dir).arg(package))
}

pub(super) fn apt(packages: &[&str]) -> Result<(), String> {
    if !is_root() {
        return Err("only root can install with apt".to_owned());
    }
    let apt_get = |args: &[&str]| {
        let options = ["-qq", "--yes", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=120"];
        run(Command::new("apt-get").args(options).args(args).env("DEBIAN_FRONTEND", "noninteractive"))
    };
    let install = [&["install"], packages].concat();
    // A new machine has no package lists, or stale ones.
    apt_get(&install).or_else(|_| apt_get(&["update"]).and_then(|()| apt_get(&install)))
}
