//! Proves sealed restores: at seeded positions, the `pgreel` binary seals and PostgreSQL recovers and promotes.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, bail, ensure};
use pgreel_datadir::ControlFile;
use pgreel_redo::Promotion;
use pgreel_testkit::{Cluster, Corpus, Options, Pgreel, Postgres, Run, Workload, scratch, workloads};
use pgreel_wal::Lsn;

use super::check::{STATE, describe};
use super::positions::by_kind;
use super::{Archive, WRAPAROUND};

pub use super::positions::Kind;

/// `pg_amcheck` takes as long as all the rest, and pages that are equal get the same verdict.
const CHECKED_EVERY: usize = 8;

/// Each with its share of the positions, in tenths.
fn corpora(major: u32) -> [(&'static Workload, Options, usize); 4] {
    let plain = Options { full_page_writes: false, segment_size_mb: 1, ..Options::default() };
    let with_images = Options { full_page_writes: true, wal_compression: "pglz".into(), ..plain.clone() };
    [
        (
            &workloads::SEALS,
            Options { checksums: major.is_multiple_of(2), timeline_switch: true, ..plain.clone() },
            4,
        ),
        (&workloads::TRANSACTIONS, plain.clone(), 2),
        (&WRAPAROUND, plain, 2),
        (&workloads::CONCURRENT, Options { size: 50, ..with_images }, 2),
    ]
}

/// Seals at about `count` positions, and says how many were of each kind.
pub fn check(pgreel: &Pgreel, postgres: &Postgres, count: usize, seed: u64) -> Result<BTreeMap<Kind, usize>> {
    check_corpora(pgreel, postgres, &corpora(postgres.major()), count, seed)
}

/// Like [`check`], in these corpora, each with its share of the positions in tenths.
pub fn check_corpora(
    pgreel: &Pgreel,
    postgres: &Postgres,
    corpora: &[(&'static Workload, Options, usize)],
    count: usize,
    seed: u64,
) -> Result<BTreeMap<Kind, usize>> {
    let (mut random, mut tally) = (fastrand::Rng::with_seed(seed), BTreeMap::new());
    for (workload, options, tenths) in corpora {
        let (corpus, repo) = (Corpus::record(workload, postgres, options), scratch());
        let pgreel = pgreel.repo(repo.path());
        pgreel.run(["init"]).success();
        pgreel.command().args(["wal", "push"]).args(corpus.wal_files()).succeed();
        pgreel.command().args(["backup", "--adopt"]).arg(corpus.base_dir()).succeed();

        let mut kinds: Vec<_> =
            by_kind(&Archive::open(&corpus.base_dir(), &corpus.wal_dir())?)?.into_iter().collect();
        random.shuffle(&mut kinds);
        for turn in 0..(count * tenths).div_ceil(10) {
            // The kind that was met least so far.
            kinds.retain(|(_, positions)| !positions.is_empty());
            let rarest = kinds.iter_mut().min_by_key(|(kind, _)| tally.get(kind).copied().unwrap_or(0));
            let (kind, positions) = rarest.context("the corpus has too few records")?;
            let lsn = positions.swap_remove(random.usize(..positions.len()));
            check_at(&pgreel, &corpus, lsn, turn.is_multiple_of(CHECKED_EVERY)).with_context(|| {
                format!("{} on {postgres}, before {lsn} ({kind:?})", options.corpus_name(workload))
            })?;
            *tally.entry(*kind).or_default() += 1;
        }
    }
    Ok(tally)
}

fn control_of(cluster: &Cluster) -> Result<ControlFile> {
    Ok(ControlFile::parse(&fs::read(cluster.data_dir().join(ControlFile::PATH))?)?)
}

fn check_at(pgreel: &Pgreel, corpus: &Corpus, lsn: Lsn, is_thorough: bool) -> Result<()> {
    let dir = scratch();
    let data = dir.path().join("data");
    let restore = ["--json", "restore", "--exclusive", "--lsn", &lsn.to_string()];
    let report = pgreel.command().args(restore).arg(&data).outcome().success().json();
    ensure!(report["sealed_timeline"].is_u64(), "the restore was not sealed: {report}");
    let mut native = Cluster::builder(corpus.postgres()).open(data);
    let sealed = control_of(&native)?;

    let mut stock = corpus.recovering_copy();
    stock.override_setting("recovery_target_name", "");
    stock.override_setting("recovery_target_lsn", lsn);
    stock.override_setting("recovery_target_inclusive", "off");
    let wal_level = if sealed.parameters().wal_level == 2 { "logical" } else { "replica" };
    for cluster in [&mut native, &mut stock] {
        for (name, value) in [("hot_standby", "off"), ("autovacuum", "off"), ("shared_buffers", "32MB")] {
            cluster.override_setting(name, value);
        }
        cluster.override_setting("max_logical_replication_workers", 0);
        // A promoted server takes these from its settings, and not from the WAL.
        cluster.override_setting("wal_level", wal_level);
        cluster.override_setting("track_commit_timestamp", sealed.track_commit_timestamp());
        cluster.override_setting("full_page_writes", sealed.checkpoint().full_page_writes);
    }
    ensure!(stock.try_recover().is_some(), "PostgreSQL did not promote:\n{}", stock.log());
    let promoted = control_of(&stock)?;
    stock.stop();
    if let [first, ..] = &pgreel_redo::compare_seal(sealed.checkpoint(), promoted.checkpoint())[..] {
        bail!("the checkpoints differ: {first}");
    }
    ensure!(sealed.checkpoint().timeline == promoted.checkpoint().timeline, "the timelines differ");

    ensure!(native.try_recover().is_some(), "the sealed copy did not start:\n{}", native.log());
    native.stop();
    ensure!(!native.log().contains("redo starts"), "the sealed copy was recovered:\n{}", native.log());
    let promotion = Promotion {
        minor: corpus.postgres().minor(),
        handover: *sealed.checkpoint(),
        wal_log_hints_changed: false,
    };
    let comparison = pgreel_redo::compare_promoted(native.data_dir(), stock.data_dir(), &promotion)?;
    if comparison.different > 0 {
        return Err(describe(&comparison, &native, &stock));
    }

    let answers = |cluster: &mut Cluster| {
        cluster.start();
        let state = cluster.sql(STATE);
        // They would hold their locks for ever.
        for line in
            cluster.sql("select database, format('commit prepared %L', gid) from pg_prepared_xacts").lines()
        {
            let (database, commit) = line.split_once('|').expect("two columns");
            cluster.sql_in(database, commit);
        }
        format!("{state}\n{}", cluster.digest())
    };
    let (found, expected) = (answers(&mut native), answers(&mut stock));
    ensure!(found == expected, "the sealed copy says\n{found}\ninstead of\n{expected}");
    if is_thorough {
        native.assert_intact();
    }
    native.assert_clean_log(&[]);
    Ok(())
}
