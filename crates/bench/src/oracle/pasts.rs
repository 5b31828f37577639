//! Proves `pgreel open`: at seeded positions, all that it serves equals a sealed restore, with the index and without.

#[path = "../../../shim/src/protocol.rs"]
#[expect(dead_code, reason = "only the shim and its server use the variable")]
mod protocol;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pgreel_datadir::{ControlFile, Layout, PAGE_SIZE, RelationPath};
use pgreel_testkit::{
    Corpus, Opened, Options, Pgreel, Postgres, Run, Workload, file_names, scratch, workloads,
};
use pgreel_wal::typed::tablespace::{self, Tablespace};
use pgreel_wal::{Fork, Lsn};

use super::positions::{Kind, by_kind};
use super::{Archive, WRAPAROUND};

/// So many pages are asked for one by one, before all are scanned.
const LOOKUPS: usize = 100;

/// What has been compared.
#[derive(Debug, Default)]
pub struct Tally {
    pub targets: usize,
    pub pages: u64,
    /// The objects that were hidden for the second turn.
    pub indexes: usize,
}

/// The oracle's workloads, with its options spread over them.
pub fn corpora(major: u32) -> Vec<(&'static Workload, Options)> {
    let plain = |checksums| Options {
        checksums,
        full_page_writes: false,
        segment_size_mb: 1,
        amcheck: true,
        ..Options::default()
    };
    let images = |checksums| Options { full_page_writes: true, size: 50, ..plain(checksums) };
    let odd = major % 2 == 1;
    vec![
        (&workloads::SEALS, Options { timeline_switch: true, ..plain(odd) }),
        (&workloads::DATABASES, plain(!odd)),
        (&workloads::PAGES, plain(odd)),
        (&workloads::TRANSACTIONS, plain(!odd)),
        (
            &workloads::CONCURRENT,
            Options { wal_compression: "pglz".into(), from_standby: true, ..images(odd) },
        ),
        (&workloads::CONCURRENT, Options { backup_spans_load: true, ..images(!odd) }),
        (&workloads::LOGICAL, plain(!odd)),
        (&WRAPAROUND, plain(odd)),
    ]
}

/// Opens `count` positions, which are spread over the corpora.
pub fn check(
    pgreel: &Pgreel,
    postgres: &Postgres,
    corpora: &[(&'static Workload, Options)],
    count: usize,
    seed: u64,
) -> Result<Tally> {
    let (mut random, mut tally) = (fastrand::Rng::with_seed(seed), Tally::default());
    for (done, (workload, options)) in corpora.iter().enumerate() {
        let (corpus, dir) = (Corpus::record(workload, postgres, options), scratch());
        let repo = dir.path().join("repo");
        let pgreel = pgreel.repo(&repo).env("PGREEL_BINDIR", postgres.bindir()).env("TMPDIR", dir.path());
        pgreel.run(["init"]).success();
        pgreel.command().args(["wal", "push"]).args(corpus.wal_files()).succeed();
        pgreel.command().args(["backup", "--adopt"]).arg(corpus.base_dir()).succeed();
        let archive = Archive::open(&corpus.base_dir(), &corpus.wal_dir())?;
        let clusters = repo.join("clusters");
        let index = clusters.join(&file_names(&clusters)[0]).join("index");
        tally.indexes += files_below(&index, "").len();

        let mut kinds: Vec<_> = by_kind(&archive)?.into_iter().collect();
        random.shuffle(&mut kinds);
        // A corpus has at most one such position, which no seed should miss.
        kinds.sort_by_key(|(kind, _)| *kind != Kind::AfterAbandonedRecord);
        for turn in 0..(count - tally.targets).div_ceil(corpora.len() - done) {
            kinds.retain(|(_, positions)| !positions.is_empty());
            // A backup that spans the load leaves only a few.
            let Some(at) = turn.checked_rem(kinds.len()) else { break };
            let (kind, positions) = &mut kinds[at];
            let lsn = positions.swap_remove(random.usize(..positions.len()));
            let place =
                || format!("{} on {postgres}, before {lsn} ({kind:?})", options.corpus_name(workload));
            let target = ["--exclusive", "--lsn", &lsn.to_string()];
            let (restored, hidden) = (scratch(), dir.path().join("hidden"));
            let sealed = restore(&pgreel, &target, &tablespaces_before(&archive, lsn)?, restored.path())?;

            let opened = Opened::start(&pgreel, postgres, &target);
            tally.pages += compare(&opened, &sealed, &mut random).with_context(place)?;
            amcheck(&opened).with_context(place)?;
            opened.close();

            // With little room, so that scans take several windows and pages leave the cache.
            let has_index = fs::rename(&index, &hidden).is_ok();
            let opened = Opened::start(&pgreel, postgres, &[&target[..], &["--cache=8MB"]].concat());
            compare(&opened, &sealed, &mut random).context("without the index").with_context(place)?;
            opened.close();
            if has_index {
                fs::rename(&hidden, &index)?;
            }
            tally.targets += 1;
        }
    }
    Ok(tally)
}

fn tablespaces_before(archive: &Archive, lsn: Lsn) -> Result<BTreeSet<String>> {
    let mut paths = BTreeSet::new();
    archive.find(|record| {
        if record.lsn() < lsn
            && let Some(Tablespace::Create { path: path @ [_, ..], .. }) = tablespace::parse(record)?
        {
            paths.insert(String::from_utf8(path.to_vec())?);
        }
        Ok((record.lsn() >= lsn).then_some(()))
    })?;
    Ok(paths)
}

/// Gives the data directory.
fn restore(pgreel: &Pgreel, target: &[&str], tablespaces: &BTreeSet<String>, into: &Path) -> Result<PathBuf> {
    let (mut restore, data) = (pgreel.command(), into.join("data"));
    restore.args(["--json", "restore"]);
    for (number, path) in tablespaces.iter().enumerate() {
        restore.arg(format!("--tablespace-map={path}={}/tablespace{number}", into.display()));
    }
    let report = restore.args(target).arg(&data).outcome().success().json();
    ensure!(report["sealed_timeline"].is_u64(), "the restore was not sealed: {report}");
    Ok(data)
}

/// The paths of the files in a folder of `root`, from there.
fn files_below(root: &Path, folder: &str) -> Vec<String> {
    let names = if root.join(folder).is_dir() { file_names(&root.join(folder)) } else { Vec::new() };
    let paths = names.into_iter().map(|name| Path::new(folder).join(name).display().to_string());
    paths
        .flat_map(|path| if root.join(&path).is_dir() { files_below(root, &path) } else { vec![path] })
        .collect()
}

/// The lengths of the files that decide what a query sees. The maps and the contents of unlogged relations do not.
fn deciding_files(data: &Path, layout: Layout) -> Result<BTreeMap<String, u64>> {
    let folders = ["base", "global", "pg_tblspc", "pg_xact", "pg_multixact", "pg_twophase"];
    let mut files = BTreeMap::new();
    for path in folders.into_iter().flat_map(|folder| files_below(data, folder)) {
        let length = fs::metadata(data.join(&path))?.len();
        let decides = match RelationPath::parse(&path, layout) {
            Some(file) if file.fork == Fork::Main => {
                let init = RelationPath { fork: Fork::Init, segment: 0, ..file };
                !data.join(init.format(layout)).exists() && (length > 0 || file.segment == 0)
            }
            Some(file) => file.fork == Fork::Init,
            None if path.starts_with("pg_") && !path.starts_with("pg_tblspc") => true,
            None => path.ends_with("/pg_filenode.map") || path.ends_with("/PG_VERSION"),
        };
        files.extend(decides.then_some((path, length)));
    }
    Ok(files)
}

/// Says how many pages are equal.
fn compare(opened: &Opened, sealed: &Path, random: &mut fastrand::Rng) -> Result<u64> {
    let data = PathBuf::from(opened.sql("show data_directory"));
    let control_of = |data: &Path| anyhow::Ok(ControlFile::parse(&fs::read(data.join(ControlFile::PATH))?)?);
    let (control, found) = (control_of(sealed)?, *control_of(&data)?.checkpoint());
    let mut expected = *control.checkpoint();
    (expected.oldest_commit_ts_xid, expected.newest_commit_ts_xid) = (0.into(), 0.into());
    (expected.time, expected.timeline) = (found.time, found.timeline);
    ensure!(found == expected, "the checkpoint is {found:?} instead of {expected:?}");

    let (files, served) =
        (deciding_files(sealed, control.layout())?, deciding_files(&data, control.layout())?);
    if let Some(path) = files.keys().chain(served.keys()).find(|path| files.get(*path) != served.get(*path)) {
        bail!("{path} has the length {:?} instead of {:?}", served.get(path), files.get(path));
    }
    let pieces = |step: usize| {
        let of_file = move |(path, &length)| {
            (0..length).step_by(step).map(move |at| (path, at, step.min((length - at) as usize)))
        };
        files.iter().flat_map(of_file)
    };
    let lookups = random.choose_multiple(pieces(PAGE_SIZE), LOOKUPS);
    for (path, offset, length) in lookups.into_iter().chain(pieces(16 * PAGE_SIZE)) {
        let mut expected = vec![0; length];
        fs::File::open(sealed.join(path))?.read_exact_at(&mut expected, offset)?;
        let found = read(opened, &data.join(path), offset, length);
        let found = found.with_context(|| format!("{path} cannot be read at {offset}:\n{}", opened.log()))?;
        if found != expected {
            let at = offset as usize + found.iter().zip(&expected).take_while(|(a, b)| a == b).count();
            bail!("{path} differs in page {}, at byte {}", at / PAGE_SIZE, at % PAGE_SIZE);
        }
    }
    Ok(files.values().sum::<u64>() / PAGE_SIZE as u64)
}

/// Asks as the shim does. Through SQL, the pages would come with the hint bits that the server has set since.
fn read(opened: &Opened, path: &Path, offset: u64, length: usize) -> Result<Vec<u8>> {
    let (metadata, mut bytes) = (fs::metadata(path)?, vec![0; length]);
    if metadata.mode() & 0o400 != 0 {
        fs::File::open(path)?.read_exact_at(&mut bytes, offset)?;
        return Ok(bytes);
    }
    let mut provider = UnixStream::connect(opened.socket_directory().join(protocol::SOCKET_NAME))?;
    let request: protocol::Read = [metadata.ino(), offset, length as u64].map(u64::to_ne_bytes);
    provider.write_all(request.as_flattened())?;
    let mut announced = [0; 4];
    provider.read_exact(&mut announced)?;
    ensure!(u32::from_ne_bytes(announced) as usize == length, "the answer has another length");
    provider.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Databases that were made from `template0` lack the extension, and are passed over.
fn amcheck(opened: &Opened) -> Result<()> {
    let outcome = opened.command("pg_amcheck").args(["--all", "--heapallindexed"]).outcome();
    ensure!(outcome.status.success() && !outcome.stderr.contains("database \"postgres\""), "{outcome}");
    Ok(())
}
