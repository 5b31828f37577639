//! Finding or making the copy.

use pgreel_base::{ErrorKind, Result, refused};
use pgreel_repo::notes::{self, CopyProgress};
use pgreel_repo::{Cluster, Options, Repository};
use pgreel_store::Location;

/// Opens the copy, or makes it if the place is empty. Says whether it did.
pub fn open_destination(source: &Repository, options: &Options) -> Result<(Repository, bool)> {
    let place = &options.location;
    if let (Location::Directory(ours), Location::Directory(theirs)) = (source.location(), place)
        && theirs.starts_with(ours)
    {
        return Err(refused!("{place} lies in the repository itself").with_hint("give another place."));
    }
    match source.open_peer(options) {
        Err(error) if error.kind() == ErrorKind::NoRepository => {
            // Under an unmounted disk, a new copy would look as good as the real one.
            if let Some((_, known)) = notes_about(source, place)?.first() {
                let detail = format!("There was a copy at {:.0}.", known.time);
                return Err(error.with_detail(detail).with_hint(
                    "is its disk mounted? To make the copy anew, first run this command with --forget.",
                ));
            }
            source.init_copy(options).map(|copy| (copy, true))
        }
        opened => opened.map(|copy| (copy, false)),
    }
}

/// Takes a copy out of `status`. The copy itself is not touched.
pub fn forget(source: &Repository, copy: &Location) -> Result<()> {
    let known = notes_about(source, copy)?;
    if known.is_empty() {
        return Err(refused!("{} knows of no copy at {copy}", source.location())
            .with_hint("`pgreel status` lists the copies."));
    }
    known.iter().try_for_each(|(cluster, _)| cluster.delete_note::<CopyProgress>(&CopyProgress::name(copy)))
}

fn notes_about(source: &Repository, copy: &Location) -> Result<Vec<(Cluster, CopyProgress)>> {
    let mut found = Vec::new();
    for id in source.cluster_ids()? {
        let cluster = match source.cluster(id) {
            Ok(Some(cluster)) => cluster,
            Err(error) if error.may_pass() => return Err(error),
            _ => continue,
        };
        found.extend(notes::readable(&cluster, &CopyProgress::name(copy))?.map(|note| (cluster, note)));
    }
    Ok(found)
}
