//! Replays one corpus both ways.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use pgreel_datadir::{ControlFile, PAGE_SIZE};
use pgreel_redo::{Comparison, FLAGGED_BY_EARLIER_MERGE, Statistics};
use pgreel_testkit::{Cluster, Corpus, Postgres, Run, file_names};
use pgreel_wal::Lsn;

use super::archive::Archive;

/// What the digest does not see, and a wrong handover would lose without any error.
pub(super) const STATE: &str = r"
    select transaction, gid, prepared, database from pg_prepared_xacts order by gid;
    select local_id, external_id, remote_lsn from pg_replication_origin_status order by 1;
    select md5(string_agg(pg_xact_commit_timestamp_origin(xmin)::text, ',' order by oid))
      from pg_class where current_setting('track_commit_timestamp')::bool;
    select format('select %L, count(*) from %1$s', oid::regclass)
      from pg_class where relpersistence = 'u' and relkind in ('r', 'S') order by oid \gexec";

/// The outcome must not depend on these: many jobs, one job, and so little memory that most pages are written
/// many times over. The first run goes on to the target.
const JOBS_AND_MEMORY: [(usize, usize); 3] = [(4, 256 << 20), (1, 16 << 20), (3, 2 << 20)];

/// Which checkpoint to hand over at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandOver {
    Last,
    /// The last but one, which leaves PostgreSQL a real stretch to replay on top of native work.
    Earlier,
}

#[derive(Debug, Default)]
pub struct Report {
    /// Summed over the native runs.
    pub statistics: Statistics,
    pub wal_bytes: u64,
    pub pages: u64,
    pub exempted: BTreeMap<&'static str, u64>,
}

/// Fails unless native replay reaches the checkpoint with the same files as PostgreSQL, and both go on to the same data.
///
/// The corpus needs a checkpoint between the backup and the handover, or PostgreSQL would shut down without writing.
pub fn check(corpus: &Corpus, hand_over: HandOver) -> Result<Report> {
    let archive = Archive::open(&corpus.base_dir(), &corpus.wal_dir())?;
    let checkpoint = archive.checkpoints()?.into_iter().nth_back(usize::from(hand_over == HandOver::Earlier));
    let checkpoint = checkpoint.context("the corpus has too few checkpoints")?;
    let mut stock = replay_with_postgres(corpus, checkpoint.redo)?;

    let mut report = Report::default();
    let mut natives = Vec::new();
    for (jobs, memory) in JOBS_AND_MEMORY {
        let native = recovering_copy(corpus)?;
        let run = || format!("with {jobs} jobs and {} MB", memory >> 20);
        let handover = archive.replay(native.data_dir(), checkpoint, jobs, memory).with_context(run)?;
        let comparison =
            pgreel_redo::compare(native.data_dir(), stock.data_dir(), corpus.postgres().minor())?;
        if comparison.different > 0 {
            return Err(describe(&comparison, &native, &stock)).with_context(run);
        }
        ensure!(
            !comparison.exempted.contains_key(FLAGGED_BY_EARLIER_MERGE),
            "native replay flagged a GiST page"
        );
        report.statistics += &handover.statistics;
        (report.wal_bytes, report.pages, report.exempted) =
            (handover.statistics.wal_bytes, comparison.pages, comparison.exempted);
        natives.push((native, handover.control));
    }

    let (mut native, control) = natives.swap_remove(0);
    let expected = finish(&mut stock, corpus, &control)?;
    let found = finish(&mut native, corpus, &control)?;
    // Any server warns of a tablespace inside `pg_tblspc` when it becomes consistent.
    native.assert_clean_log(&["found in pg_tblspc"]);
    ensure!(found == expected, "after native replay the server says\n{found}\ninstead of\n{expected}");

    // A restore often runs on a later minor than the one that wrote the WAL.
    let newest = Postgres::find(corpus.postgres().major()).map_err(|missing| anyhow::anyhow!("{missing}"))?;
    if newest.minor() > corpus.postgres().minor() && newest.has_compression(&wal_compression(corpus)) {
        let mut upgraded = Cluster::builder(&newest).open(natives[0].0.data_dir());
        configure(&mut upgraded, corpus);
        let found = finish(&mut upgraded, corpus, &control)?;
        ensure!(found == expected, "after native replay {newest} says\n{found}\ninstead of\n{expected}");
    }
    Ok(report)
}

fn wal_compression(corpus: &Corpus) -> String {
    let mut postgres = corpus.postgres().command("postgres");
    postgres.args(["-C", "wal_compression", "-D"]).arg(corpus.base_dir()).succeed()
}

fn recovering_copy(corpus: &Corpus) -> Result<Cluster> {
    let mut cluster = Cluster::builder(corpus.postgres()).copy_of(&corpus.base_dir());
    fs::write(cluster.data_dir().join("recovery.signal"), "")?;
    configure(&mut cluster, corpus);
    Ok(cluster)
}

fn configure(cluster: &mut Cluster, corpus: &Corpus) {
    cluster.override_setting("restore_command", format!("cp '{}/%f' %p", corpus.wal_dir().display()));
    cluster.override_setting("archive_mode", "off");
    cluster.override_setting("autovacuum", "off");
    cluster.override_setting("allow_in_place_tablespaces", "on");
    cluster.override_setting("shared_buffers", "64MB");
}

fn replay_with_postgres(corpus: &Corpus, redo: Lsn) -> Result<Cluster> {
    // PostgreSQL puts tablespaces where the recorded server had them, and would take over what it finds there.
    let spaces = corpus.dir().join("spaces");
    for name in if spaces.exists() { file_names(&spaces) } else { Vec::new() } {
        fs::remove_dir_all(spaces.join(&name))?;
        fs::create_dir(spaces.join(&name))?;
    }
    let mut stock = recovering_copy(corpus)?;
    stock.override_setting("recovery_target_lsn", redo);
    for (name, value) in [
        ("recovery_target_inclusive", "off"),
        ("recovery_target_action", "shutdown"),
        // Queries would set hint bits.
        ("hot_standby", "off"),
        // The shutdown writes the buffers only if no restartpoint has used up the last checkpoint.
        ("checkpoint_timeout", "1d"),
        ("max_wal_size", "1TB"),
        ("log_checkpoints", "on"),
    ] {
        stock.override_setting(name, value);
    }
    ensure!(stock.try_recover().is_none(), "PostgreSQL did not stop at {redo}");
    let log = stock.log();
    let after_target = log.split_once("shutdown at recovery target").map_or("", |(_, after)| after);
    ensure!(
        after_target.contains("restartpoint complete"),
        "PostgreSQL did not write its state at {redo}:\n{log}"
    );
    Ok(stock)
}

/// Recovers to the corpus's end, checks the data and returns the answers to [`STATE`].
fn finish(cluster: &mut Cluster, corpus: &Corpus, control: &ControlFile) -> Result<String> {
    for (name, value) in [
        ("recovery_target_lsn", ""),
        ("recovery_target_name", "end"),
        ("recovery_target_action", "promote"),
        ("hot_standby", "on"),
    ] {
        cluster.override_setting(name, value);
    }
    control.limits().into_iter().for_each(|(name, value)| cluster.override_setting(name, value));
    cluster.override_setting("track_commit_timestamp", control.track_commit_timestamp());
    if cluster.try_recover().is_none() {
        bail!("the server did not reach the target:\n{}", cluster.log());
    }
    let state = cluster.sql(STATE);
    cluster.assert_same_data(&corpus.digest());
    if control.checksums_enabled() {
        // This also covers the maps, which the comparison does not take byte for byte.
        cluster.assert_checksums();
    }
    cluster.stop();
    Ok(state)
}

/// Lists differences, each with the bytes around it and the LSNs that lead to the records to look at.
pub(super) fn describe(comparison: &Comparison, native: &Cluster, stock: &Cluster) -> anyhow::Error {
    let mut text = format!("{} differences", comparison.different);
    for difference in comparison.differences.iter().take(12) {
        text += &format!("\n{difference}");
        let pgreel_redo::Mismatch::Contents { page, offset } = difference.mismatch else { continue };
        for (side, cluster) in [("native", native), ("stock ", stock)] {
            let mut bytes = [0; PAGE_SIZE];
            if let Ok(file) = fs::File::open(cluster.data_dir().join(&difference.path)) {
                let _ = file.read_at(&mut bytes, u64::from(page) * PAGE_SIZE as u64);
            }
            let header = pgreel_datadir::page::header(&bytes);
            let (lsn, lower, upper, special) = (header.lsn(), header.lower, header.upper, header.special);
            let shown = &bytes[offset..bytes.len().min(offset + 16)];
            text += &format!("\n  {side} LSN {lsn}, free {lower}..{upper}, special {special}: {shown:02X?}");
        }
    }
    anyhow::Error::msg(text)
}
