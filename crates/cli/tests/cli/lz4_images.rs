//! WAL of a server with `wal_compression = lz4`, whose page images are stored expanded.

use std::fs;

use pgreel_bench::oracle::{pasts, seals};
use pgreel_testkit::workloads::CONCURRENT;
use pgreel_testkit::{Corpus, Options, Run, newest_with_compression, scratch, tree_size};

use crate::support::binary;

fn options() -> Options {
    Options { wal_compression: "lz4".into(), segment_size_mb: 1, size: 50, ..Options::default() }
}

#[test]
fn it_takes_little_space_and_is_fetched_as_it_was() {
    let Some(postgres) = newest_with_compression("lz4") else { return };
    let (corpus, dir) = (Corpus::record(&CONCURRENT, &postgres, &options()), scratch());
    let [ours, zstd] = ["pgreel", "zstd"].map(|codec| {
        let pgreel = binary().repo(dir.path().join(codec)).env("PGREEL_CODEC", codec);
        pgreel.run(["init"]).success();
        let pushed = pgreel.command().args(["wal", "push"]).args(corpus.segments()).outcome().success();
        assert!(!pushed.stderr.contains("warning"), "{}", pushed.stderr);
        for segment in corpus.segments() {
            let (name, fetched) = (segment.file_name().unwrap(), dir.path().join("fetched"));
            pgreel.command().args(["wal", "fetch"]).arg(name).arg(&fetched).succeed();
            assert!(fs::read(&fetched).unwrap() == fs::read(&segment).unwrap(), "{name:?}");
            fs::remove_file(fetched).unwrap();
        }
        tree_size(&dir.path().join(codec))
    });
    // With opaque images it would be about 70%.
    assert!(ours * 100 < zstd * 40, "{ours} bytes, and {zstd} with zstd");
}

#[test]
fn a_restore_equals_recovery_by_postgres() {
    let Some(postgres) = newest_with_compression("lz4") else { return };
    let tally = seals::check_corpora(&binary(), &postgres, &[(&CONCURRENT, options(), 10)], 3, 1);
    assert_eq!(tally.unwrap_or_else(|error| panic!("{error:#}")).values().sum::<usize>(), 3);
}

#[test]
fn open_serves_the_pages_of_a_restore() {
    let Some(postgres) = newest_with_compression("lz4") else { return };
    let tally =
        pasts::check(&binary(), &postgres, &[(&CONCURRENT, Options { amcheck: true, ..options() })], 1, 1);
    let tally = tally.unwrap_or_else(|error| panic!("{error:#}"));
    assert!(tally.targets == 1 && tally.pages > 2000, "{tally:?}");
}
