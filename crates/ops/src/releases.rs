//! Servers that are newer than this build.

use pgreel_datadir::Release;
use pgreel_repo::backup::BackupInfo;

/// Warns if the backup's server is newer than every release that native replay was compared with.
///
/// A minor can change what a record does without changing its form, which only such a comparison notices.
pub(crate) fn warn_if_unproven(backup: &BackupInfo) {
    if let Some(release) = backup.server_version.as_deref().and_then(Release::parse)
        && let Some(proven) = release.newer_than_proven()
    {
        tracing::warn!(
            "backup {} is from PostgreSQL {release}, and this pgreel was proven only up to {proven}. \
             Upgrade pgreel, or check your data with `pgreel drill --compare`",
            backup.id
        );
    }
}
