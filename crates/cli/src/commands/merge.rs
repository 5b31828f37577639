use anyhow::Result;

use super::Memory;
use crate::output::{self, Progress, bytes};
use crate::settings::Settings;

pub(super) fn run(settings: &Settings, memory: &Memory) -> Result<()> {
    let report = pgreel_ops::merge::merge(&settings.cluster()?, memory.memory, &Progress::new())?;
    output::report(settings.json(), &report, |report| match &report.backup {
        Some(backup) => format!(
            "Rolled backup {} forward through {} of WAL.\n{}\nNext: `pgreel drill --compare` confirms it.",
            report.parent,
            bytes(report.wal_bytes),
            super::backup::describe(backup)
        ),
        None => format!(
            "Nothing to merge: the archive has no checkpoint that backup {} can be rolled forward to.",
            report.parent
        ),
    })
}
