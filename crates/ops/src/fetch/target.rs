//! Noticing that the target of a restored directory was changed before its server first ran, as Patroni does with the
//! `recovery_conf` of a bootstrap. PostgreSQL would promote at another point than was asked for, and report success.

use std::path::Path;

use anyhow::{Result, ensure};
use pgreel_base::refused;
use pgreel_datadir::BackupLabel;
use pgreel_wal::Lsn;

use crate::conf;

const HINT: &str = "restore again, and give the target to `pgreel restore` alone. Under Patroni, set \
                    keep_existing_recovery_conf and leave recovery_conf out of the bootstrap.";

/// For a `restore_command` that is not the one which `restore` writes for a target.
pub(super) fn ensure_unchanged(root: &Path) -> Result<()> {
    // The server renames this file once it has read the first checkpoint.
    let Ok(label) = std::fs::read(root.join(BackupLabel::PATH)) else { return Ok(()) };
    let [auto, main] =
        [conf::AUTO, conf::MAIN].map(|name| std::fs::read(root.join(name)).unwrap_or_default());
    let Some(written) = conf::value_in(&auto, "pgreel_restore.recovery") else { return Ok(()) };

    let had_target = String::from_utf8_lossy(&written).contains("recovery_target_action:");
    if had_target {
        ensure!(
            conf::value_in(&auto, "recovery_target_action").is_some(),
            refused!("the target that `pgreel restore` wrote has been removed").with_hint(HINT)
        );
    } else if BackupLabel::is_from_replay(&label) {
        let replayed_to = BackupLabel::parse(&label)?.checkpoint;
        // Recovery fails by itself if it never meets a transaction or a name.
        for name in ["recovery_target", "recovery_target_time", "recovery_target_lsn"] {
            let value =
                conf::value_in(&auto, name).or_else(|| conf::value_in(&main, name)).unwrap_or_default();
            let lies_ahead = String::from_utf8_lossy(&value).parse().is_ok_and(|lsn: Lsn| lsn >= replayed_to);
            ensure!(
                value.is_empty() || lies_ahead,
                refused!("{name} was set after the restore, which may have replayed WAL beyond it already")
                    .with_hint(HINT)
            );
        }
    }
    Ok(())
}
