//! A backup that the server sends over a replication connection.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail};
use pgreel_base::refused;
use pgreel_client::{ConnInfo, Replication};
use pgreel_datadir::BackupLabel;
use pgreel_repo::backup::{BackupInfo, Node};
use pgreel_repo::{Identity, SystemId};
use pgreel_wal::{Major, Timeline};

use super::intake::Intake;
use super::{Run, tree};
use pgreel_history::BackupEnd;

/// The longest target that a tar header holds.
const LONGEST_LINK: usize = 99;

pub(super) fn backup<'a>(
    server: &ConnInfo,
    begin: impl FnOnce(Identity) -> Result<Run<'a>>,
) -> Result<BackupInfo> {
    let mut session = Replication::connect(server)?;
    let system = session.identify_system()?;
    let system_id = SystemId(system.system_id);
    let run = begin(Identity { system_id, major: session.major(), segment_size: session.segment_size()? })?;
    // On a standby, the primary's setting is what counts.
    if !session.is_standby() && session.show("archive_mode")? == "off" {
        run.ensure_streamed(system.flushed, system.timeline)?;
    }
    let checksums = session.show("data_checksums")? == "on";

    let mut backup = session.base_backup(&format!("pgreel {}", run.id))?;

    let mut locations = backup.tablespaces().iter().filter_map(|tablespace| tablespace.location.as_ref());
    if run.cluster.identity().major == Major::V15
        && let Some(long) = locations.find(|location| location.as_os_str().len() > LONGEST_LINK)
    {
        bail!(
            refused!(
                "PostgreSQL 15 cannot send the tablespace {}, whose path has over {LONGEST_LINK} bytes",
                long.display()
            )
            .with_hint("`pgreel backup --pgdata DIR` reads the files directly.")
        );
    }
    let (start, bytes) =
        (backup.start_position(), backup.tablespaces().iter().map(|tablespace| tablespace.size).sum());
    let (label, taken) = run.take(bytes, checksums.then_some(start.lsn), |intake| {
        let mut label = None;
        while let Some(archive) = backup.next_archive()? {
            let tablespace = archive.tablespace();
            let prefix = tablespace.oid.map_or(String::new(), |oid| format!("pg_tblspc/{oid}"));
            match &tablespace.location {
                Some(location) if location.is_absolute() => {
                    intake.node(
                        prefix.as_bytes(),
                        Node::Tablespace { location: location.as_os_str().as_bytes().to_vec() },
                    );
                }
                Some(_) => intake.node(prefix.as_bytes(), Node::Directory),
                None => {}
            }
            label = unpack(archive, prefix.as_bytes(), intake)?.or(label);
        }
        label.context("the server sent no backup_label")
    })?;
    let end = backup.finish()?;

    // Archiving may have begun after a promotion, and recovery cannot do without these.
    let history = |session: &mut Replication, timeline| {
        anyhow::Ok(run.cluster.store_history(timeline, &session.timeline_history(timeline)?)?)
    };
    if end.timeline > Timeline(1) {
        run.await_wal(end.lsn, end.timeline)?;
        history(&mut session, end.timeline)?;
        for ancestor in pgreel_history::unarchived_ancestors(&run.cluster, end.timeline)? {
            if let Err(error) = history(&mut session, ancestor) {
                tracing::debug!("no history of timeline {ancestor}: {error}");
            }
        }
    }
    drop(session);
    run.finish(&label, BackupEnd::Reported(end.lsn, end.timeline), taken)
}

/// Takes in the members of a tar archive, and returns the backup's label if it is one of them.
fn unpack(archive: impl Read, prefix: &[u8], intake: &Intake) -> Result<Option<BackupLabel>> {
    let mut label = None;
    for member in tar::Archive::new(archive).entries()? {
        let mut member = member?;
        let name = member.path_bytes().into_owned();
        let parts = [prefix].into_iter().chain(name.split(|&byte| byte == b'/'));
        let path = parts.filter(|part| !matches!(*part, b"" | b".")).collect::<Vec<_>>().join(&b'/');
        match member.header().entry_type() {
            _ if tree::is_left_out(&path)
                && path != BackupLabel::PATH.as_bytes()
                && path != b"global/pg_control" => {}
            // The tablespace has an archive of its own, or is so new that the WAL creates it.
            tar::EntryType::Symlink if path.starts_with(b"pg_tblspc/") => {}
            tar::EntryType::Directory => intake.node(&path, Node::Directory),
            tar::EntryType::Regular if path == BackupLabel::PATH.as_bytes() => {
                let mut content = Vec::new();
                member.by_ref().take(1 << 20).read_to_end(&mut content)?;
                label = Some(BackupLabel::parse(&content)?);
                intake.file(&path, content.as_slice())?;
            }
            tar::EntryType::Regular => intake.file(&path, member)?,
            other => bail!(
                "the server sent {} as a {other:?}, which a backup cannot hold",
                String::from_utf8_lossy(&path)
            ),
        }
    }
    Ok(label)
}
