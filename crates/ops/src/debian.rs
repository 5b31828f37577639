//! Clusters as Debian's `postgresql-common` keeps them: each has its settings in `/etc/postgresql/MAJOR/NAME`.

use std::path::{Path, PathBuf};

use pgreel_wal::Major;

use crate::{conf, shell_text};

/// Debian's programs take their folder from this variable, and then leave systemd alone.
const ROOT_VARIABLE: &str = "PG_CLUSTER_CONF_ROOT";
/// The variables of the server.
pub(crate) const ENVIRONMENT: &str = "environment";
/// What Debian's programs read beside the server's own files.
pub(crate) const CONTROL_FILES: [&str; 3] = [ENVIRONMENT, "pg_ctl.conf", "start.conf"];
const WITHHELD: &str = "# Not backed up by pgreel: ";

fn chosen_root() -> Option<PathBuf> {
    std::env::var_os(ROOT_VARIABLE).filter(|root| !root.is_empty()).map(PathBuf::from)
}

fn root() -> PathBuf {
    chosen_root().unwrap_or_else(|| "/etc/postgresql".into())
}

/// Whether this host keeps its clusters that way.
pub(crate) fn is_in_use() -> bool {
    root().is_dir()
}

/// The `postgresql.conf` of each cluster of a major.
pub(crate) fn main_files(major: Major) -> Vec<PathBuf> {
    let clusters = std::fs::read_dir(root().join(major.to_string())).into_iter().flatten().flatten();
    let mut files: Vec<PathBuf> = clusters.map(|cluster| cluster.path().join(conf::MAIN)).collect();
    files.sort();
    files
}

/// The name of the cluster whose `postgresql.conf` this is.
pub(crate) fn cluster_name(main: &Path, major: Major) -> Option<&str> {
    let folder = main.parent()?;
    let is_in_place = main.ends_with(conf::MAIN) && folder.parent()? == root().join(major.to_string());
    folder.file_name()?.to_str().filter(|_| is_in_place)
}

pub(crate) fn start_command(major: Major, name: &str) -> String {
    let has_systemd = chosen_root().is_none() && Path::new("/run/systemd/system").is_dir();
    if has_systemd {
        format!("sudo systemctl start {}", shell_text(&format!("postgresql@{major}-{name}")))
    } else {
        format!("pg_ctlcluster {major} {} start", shell_text(name))
    }
}

/// The line that a backup has in the place of a variable which may be secret.
pub(crate) fn withheld(name: &str) -> Vec<u8> {
    format!("{WITHHELD}{name}\n").into()
}

/// The variables that are [`withheld`] in an environment file.
pub(crate) fn withheld_in(environment: &[u8]) -> Vec<&str> {
    let lines = conf::lines(environment).filter_map(|line| str::from_utf8(line).ok());
    lines.filter_map(|line| line.trim_end().strip_prefix(WITHHELD)).collect()
}
