//! A repository that lies inside the cluster, and would be stored in itself by every backup.

use std::path::Path;

use glob::Pattern;
use pgreel_base::refused;
use pgreel_repo::Cluster;
use pgreel_store::Location;

use super::contents::{self, Contents};
use crate::datadir;

/// Adds the repository to what is left out, if it lies in a data directory of this cluster or in a tablespace.
pub(super) fn leave_out(cluster: &Cluster, contents: &Contents) -> Contents {
    let Location::Directory(root) = cluster.repository().location() else { return contents.clone() };
    let root = datadir::resolve(root);
    let pattern_in = |folder: &Path| {
        let inner = Pattern::escape(&root.strip_prefix(folder).ok()?.to_string_lossy());
        let name = folder.file_name().unwrap_or_default();
        if contents::is_version_folder(name.as_encoded_bytes()) {
            return Some(format!("pg_tblspc/*/{}/{inner}", name.display()));
        }
        let control = datadir::read_control(folder).ok()??;
        (datadir::identity_of(&control) == cluster.identity()).then_some(inner)
    };
    let Some(pattern) = root.ancestors().skip(1).find_map(pattern_in) else { return contents.clone() };
    let warning =
        refused!("the repository {} lies inside the cluster, and is left out of the backup", root.display());
    tracing::warn!(
        "{}",
        warning.with_hint("move it to another disk: here it would be lost with the database.")
    );
    contents.without(Pattern::new(&pattern).expect("all but one * is escaped"))
}
