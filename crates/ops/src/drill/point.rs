//! One comparison: two copies, recovered to the same record by native replay and by PostgreSQL alone.

use anyhow::{Context, Result, ensure};
use pgreel_base::{Error, ErrorKind, if_there, refused};
use pgreel_datadir::{BackupLabel, ControlFile};
use pgreel_history::Plan;
use pgreel_redo::{Difference, Promotion};
use pgreel_repo::backup::BackupInfo;
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::{Lsn, Timeline};

use super::copies::{Copies, Restored};
use crate::restore::Replay;
use crate::wal_settings::WalSettings;

const DIFFERENCES_SHOWN: usize = 10;

#[derive(Clone, Copy)]
pub(super) struct Point<'a> {
    /// Native replay starts from this backup.
    pub native: &'a BackupInfo,
    /// PostgreSQL starts from this one, which is trusted.
    pub stock: &'a BackupInfo,
    pub timeline: Timeline,
    /// Everything before this position is replayed.
    pub end: Lsn,
    /// Native replay goes all the way, and does not hand over at a checkpoint.
    pub seals: bool,
}

/// Whatever keeps the two copies from being compared is an error, and no verdict.
pub(super) enum Verdict {
    Equal {
        pages: u64,
    },
    /// Its detail says how.
    Different(Error),
}

impl Point<'_> {
    pub(super) fn compare(self, copies: &Copies) -> Result<Verdict> {
        let plan = |backup| copies.plan(backup, self.timeline, Some(self.end));
        let (native_plan, stock_plan) = (plan(self.native)?, plan(self.stock)?);
        if let Some((at, path)) = stock_plan.survey.tablespaces.first() {
            let error = refused!(
                "backup {} cannot be confirmed: PostgreSQL's replay would create the tablespace {} at its original path, at {at}",
                self.native.id,
                path.display()
            );
            return Err(error
                .with_hint("`pgreel backup` takes a real backup, from which later merges can be confirmed.")
                .into());
        }
        ensure!(
            native_plan.survey.replayed_to() == stock_plan.survey.replayed_to(),
            refused!(
                "backups {} and {} do not lead to the same record at {}",
                self.native.id,
                self.stock.id,
                self.end
            )
        );
        tracing::info!("comparing with PostgreSQL's replay at {}", self.end);
        let native = copies.restore("native", &native_plan, Replay::Native, self.seals)?;
        let stock = copies.restore("postgres", &stock_plan, Replay::Postgres, false)?;
        let verdict = self.judge(copies, &native, &stock, &stock_plan)?;
        native.remove()?;
        stock.remove()?;
        Ok(verdict)
    }

    fn judge(
        self,
        copies: &Copies,
        native: &Restored,
        stock: &Restored,
        stock_plan: &Plan,
    ) -> Result<Verdict> {
        let logged = WalSettings::read(stock_plan, &stock.base.control)?;
        let control_of = |copy: &Restored| {
            anyhow::Ok(ControlFile::parse(&fs_err::read(copy.data.join(ControlFile::PATH))?)?)
        };
        let control = control_of(native)?;
        let label = if_there(fs_err::read(native.data.join(BackupLabel::PATH)))?;
        let label = label.map(|label| BackupLabel::parse(&label)).transpose()?;
        // The server replaces most of what pgreel wrote there, so that is checked before it starts.
        if let Some(label) = label.filter(|label| *label != stock.base.label) {
            let expected = control_at(&label, stock_plan, &stock.base.control, &logged)?;
            let differences = pgreel_redo::compare_control_files(&control, &expected);
            if !differences.is_empty() {
                return Ok(self.different(&differences, differences.len() as u64));
            }
        }

        let wal_log_hints_changed = logged.wal_log_hints_changed();
        let mut settings = logged.at_end().to_vec();
        settings.extend(wal_log_hints_changed.then_some(("wal_log_hints", "off")));
        settings.push(("fsync", "off"));
        // A promoted server takes this from its settings, and not from the WAL.
        settings.push((
            "full_page_writes",
            if control.checkpoint().full_page_writes == 0 { "off" } else { "on" },
        ));
        let promoted = copies.recover(stock, &settings)?;
        let at_promotion = control_of(stock)?;
        promoted.stop()?;
        if native.is_sealed {
            let differences = pgreel_redo::compare_seal(control.checkpoint(), at_promotion.checkpoint());
            if !differences.is_empty() {
                return Ok(self.different(&differences, differences.len() as u64));
            }
        }
        match copies.recover(native, &settings) {
            Ok(server) => server.stop()?,
            // It has just replayed the same WAL on the other copy.
            Err(error) if crate::describe(&error).kind() == ErrorKind::Damaged => {
                return Ok(Verdict::Different(self.difference().with_detail(error.to_string())));
            }
            Err(error) => return Err(error),
        }

        let promotion = Promotion {
            minor: copies.programs.minor,
            handover: *control.checkpoint(),
            wal_log_hints_changed,
        };
        let outcome = pgreel_redo::compare_promoted(&native.data, &stock.data, &promotion)?;
        Ok(match outcome.different {
            0 => Verdict::Equal { pages: outcome.pages },
            count => self.different(&outcome.differences, count),
        })
    }

    fn different(self, differences: &[Difference], count: u64) -> Verdict {
        let mut lines: Vec<String> =
            differences.iter().take(DIFFERENCES_SHOWN).map(Difference::to_string).collect();
        let unlisted = count - lines.len() as u64;
        lines.extend((unlisted > 0).then(|| format!("and {unlisted} more")));
        Verdict::Different(self.difference().with_detail(lines.join("\n")))
    }

    fn difference(self) -> Error {
        let Point { native, stock, end, .. } = self;
        let message = format!(
            "backup {} with native replay differs from backup {} with PostgreSQL's, at {end}",
            native.id, stock.id
        );
        Error::new(ErrorKind::Failed, message)
    }
}

/// The control file of a standby that began with `in_backup`, after a restartpoint at the checkpoint that `label` names.
fn control_at(
    label: &BackupLabel,
    plan: &Plan,
    in_backup: &ControlFile,
    logged: &WalSettings,
) -> Result<ControlFile> {
    let found =
        plan.wal.find_record(label.checkpoint..Lsn(label.checkpoint.0.saturating_add(1)), |record| {
            match xlog::parse(record).ok()??.widen() {
                Xlog::FullCheckpoint { checkpoint, .. } => Some((checkpoint, record.end())),
                _ => None,
            }
        })?;
    let (checkpoint, end) = found
        .with_context(|| format!("backup_label names {}, where there is no checkpoint", label.checkpoint))?;
    let mut control = in_backup.clone();
    control.set_parameters(&logged.before(Lsn(checkpoint.redo.get())));
    control.set_restartpoint(&checkpoint, label.checkpoint, end);
    Ok(control)
}
