//! Finding or making the copy, and telling it from any other repository.

use std::path::{Path, PathBuf};

use pgreel_base::{ErrorKind, Result, refused};
use pgreel_repo::notes::{self, CopyProgress, LAST, LastSync};
use pgreel_repo::{Cluster, Options, Repository};
use pgreel_store::Location;

/// Opens the copy, or makes it if the place is empty. Says whether it did. With `as_copy`, any repository that has the
/// same key is taken.
pub fn open_destination(source: &Repository, options: &Options, as_copy: bool) -> Result<(Repository, bool)> {
    let place = &options.location;
    match source.open_peer(options) {
        Err(error) if error.kind() == ErrorKind::NoRepository => {
            if lies_in(place, source.location()) {
                return Err(
                    refused!("{place} lies in the repository itself").with_hint("give another place.")
                );
            }
            // Under an unmounted disk, a new copy would look as good as the real one.
            if let Some((_, known)) = notes_about(source, place)?.first() {
                let detail = format!("There was a copy at {:.0}.", known.time);
                return Err(error.with_detail(detail).with_hint(
                    "is its disk mounted? To make the copy anew, first run this command with --forget.",
                ));
            }
            source.init_copy(options).map(|copy| (copy, true))
        }
        Err(error) => Err(error),
        Ok(copy) if as_copy => end_being_copy_of(source, &copy).map(|()| (copy, false)),
        Ok(copy) => ensure_is_copy(source, &copy).map(|()| (copy, false)),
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

/// With the two swapped, the original would get back all that it has expired.
fn ensure_is_copy(source: &Repository, copy: &Repository) -> Result<()> {
    let (ours, theirs) = (source.location(), copy.location());
    if !copied_from(copy, source)?.is_empty() || is_unused(copy, source)? {
        return Ok(());
    }
    Err(if copied_from(source, copy)?.is_empty() {
        refused!("{theirs} is a repository in use, and no copy of {ours}")
            .with_hint("give an empty place. If it is to be this one's copy from now on, add --as-copy.")
    } else {
        refused!("{theirs} is the original, and {ours} is its copy")
            .with_hint("are the two swapped? If they are to change roles from now on, add --as-copy.")
    })
}

/// Whether it holds nothing but registrations of the original's clusters.
fn is_unused(copy: &Repository, source: &Repository) -> Result<bool> {
    let known = source.cluster_ids()?;
    for id in copy.cluster_ids()? {
        let has_data = |it: Cluster| -> Result<bool> {
            Ok(!(it.segment_folders()?.is_empty() && it.tails()?.is_empty() && it.backup_ids()?.is_empty()))
        };
        if !known.contains(&id) || copy.cluster(id)?.map_or(Ok(false), has_data)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// When the two change roles, what each says of the other is no longer true.
fn end_being_copy_of(source: &Repository, former_original: &Repository) -> Result<()> {
    for (cluster, _) in notes_about(former_original, source.location())? {
        cluster.delete_note::<CopyProgress>(&CopyProgress::name(source.location()))?;
    }
    copied_from(source, former_original)?.iter().try_for_each(|cluster| cluster.delete_note::<LastSync>(LAST))
}

/// The clusters of `copy` that came from `original`.
fn copied_from(copy: &Repository, original: &Repository) -> Result<Vec<Cluster>> {
    let mut found = Vec::new();
    for cluster in readable_clusters(copy)? {
        if notes::readable::<LastSync>(&cluster, LAST)?.is_some_and(|it| it.repository_id == original.id()) {
            found.push(cluster);
        }
    }
    Ok(found)
}

fn notes_about(source: &Repository, copy: &Location) -> Result<Vec<(Cluster, CopyProgress)>> {
    let mut found = Vec::new();
    for cluster in readable_clusters(source)? {
        found.extend(notes::readable(&cluster, &CopyProgress::name(copy))?.map(|note| (cluster, note)));
    }
    Ok(found)
}

fn readable_clusters(repository: &Repository) -> Result<Vec<Cluster>> {
    let mut clusters = Vec::new();
    for id in repository.cluster_ids()? {
        match repository.cluster(id) {
            Err(error) if error.may_pass() => return Err(error),
            found => clusters.extend(found.ok().flatten()),
        }
    }
    Ok(clusters)
}

/// Buckets of one name may be in different stores, so only directories can be told.
fn lies_in(inner: &Location, outer: &Location) -> bool {
    let real = |path: &Path| -> PathBuf {
        path.ancestors().find_map(|existing| existing.canonicalize().ok()).unwrap_or_default()
    };
    match (inner, outer) {
        (Location::Directory(inner), Location::Directory(outer)) => real(inner).starts_with(real(outer)),
        (Location::Sftp(_), Location::Sftp(_)) => inner.to_string().starts_with(&format!("{outer}/")),
        _ => false,
    }
}
