//! Taking in a finished, plain `pg_basebackup`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pgreel_base::{if_there, refused};
use pgreel_datadir::{BackupLabel, ControlFile, tablespace_map};
use pgreel_history::{BackupEnd, BackupWal};
use pgreel_repo::backup::{BackupInfo, Node};

use super::contents;
use super::run::{Ending, Job};
use super::server_manifest::ServerManifest;
use super::tree::Tree;
use crate::datadir;

pub(super) fn backup(job: &Job, directory: &Path) -> Result<BackupInfo> {
    let (control, label) = read_start_files(directory)?;
    let end = || match label.from_standby {
        true => BackupEnd::Recorded(control.min_recovery_point(), control.min_recovery_timeline()),
        false => BackupEnd::InWal,
    };
    let contents = &job.options.contents;
    let mut tree = Tree::scan(directory, control.layout(), contents)?;
    let manifest = ServerManifest::read(directory, control.system_id())?;
    if let Some(manifest) = &manifest {
        manifest.check_names(&tree.files, |path| contents.leaves_out(path, false))?;
    } else {
        for folder in ["base/", "pg_xact/", "pg_multixact/offsets/"] {
            ensure!(
                !directory.join(folder).exists()
                    || tree.files.iter().any(|(path, _)| path.starts_with(folder.as_bytes())),
                refused!("{} is not whole: it has no file in {folder}", directory.display())
            );
        }
        tracing::warn!(
            "there is no backup_manifest, so a file that this copy lacks cannot be noticed. `pgreel drill` tests it"
        );
    }
    tree.drop_unlogged();

    let run = job.begin(datadir::identity_of(&control))?;
    // Before the copying, so that forgetting to push the WAL costs no time.
    BackupWal::confirm(&run.cluster, &label, end(), Duration::ZERO)?;
    let ((), taken) = run.take(control.checksums_enabled(), None, |intake| {
        intake.starts_at(label.start);
        let take = |path: &[u8]| {
            let file = tree.open(path)?.with_context(|| format!("{} has gone", path.escape_ascii()))?;
            match &manifest {
                Some(manifest) => {
                    let _turn = intake.turn_for(&file)?;
                    manifest.check_content(path, file, |content| intake.file(path, content))
                }
                None => intake.file_on_disk(path, &file),
            }
        };
        take(BackupLabel::PATH.as_bytes())?;
        take(ControlFile::PATH.as_bytes())?;
        if manifest.is_some() {
            // It proves that no file is missing, but lists no folders, and a trip through a bucket loses empty ones.
            contents::standard_folders().for_each(|path| intake.node(path.as_bytes(), Node::Directory));
        }
        tree.read_into(intake, take)
    })?;
    run.finish(Ending { end: end(), label, time: None, server_version: None }, taken)
}

fn read_start_files(directory: &Path) -> Result<(ControlFile, BackupLabel)> {
    let not_a_backup = |missing: &str| {
        refused!("{} is not a plain base backup: it has no {missing}", directory.display())
            .with_hint("give the output of `pg_basebackup --format=plain`, in which no server has run since.")
    };
    let read = |name: &str| if_there(fs_err::read(directory.join(name)));
    let control = datadir::read_control(directory)?.ok_or_else(|| not_a_backup(ControlFile::PATH))?;
    let label =
        BackupLabel::parse(&read(BackupLabel::PATH)?.ok_or_else(|| not_a_backup(BackupLabel::PATH))?)?;
    ensure!(
        !directory.join("postmaster.pid").exists(),
        refused!("a server runs or ran in {}", directory.display())
    );
    for tablespace in tablespace_map::parse(&read(tablespace_map::PATH)?.unwrap_or_default())? {
        let link = format!("pg_tblspc/{}", tablespace.oid);
        ensure!(directory.join(&link).is_dir(), not_a_backup(&link));
    }
    Ok((control, label))
}
