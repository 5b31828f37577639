//! The quick rows of `cargo xtask oracle`, and what its comparison leaves out.

use pgreel_bench::oracle::{Archive, Row, check, coverage, rows};
use pgreel_redo::Statistics;
use pgreel_testkit::{Corpus, Postgres, Workload, newest, test_each_major};
use pgreel_wal::Major;

test_each_major!(every_kind_of_record_replays_as_in_postgres);

fn every_kind_of_record_replays_as_in_postgres(postgres: &Postgres) {
    let mut statistics = Statistics::default();
    for row in rows::quick(postgres.major()) {
        match check(&Corpus::record(row.workload, postgres, &row.options), row.hand_over) {
            Ok(report) => statistics += &report.statistics,
            Err(error) => panic!("{row}: {error:#}"),
        }
    }
    let major = Major::try_from(postgres.major()).unwrap();
    assert_eq!(coverage::uncovered(major, &statistics), [""; 0], "these kinds are applied but not tested");
}

/// The table spans two bottom pages of its free space map.
const THINNED: Workload = Workload::script(
    "thinned",
    &["create table thinned (n int, pad text) with (autovacuum_enabled = off);
       alter table thinned alter pad set storage plain;
       insert into thinned select g, repeat('x', 4000) from generate_series(1, 8400) g;
       vacuum thinned;\n-- backup
       delete from thinned where n % 100 = 1;
       vacuum (index_cleanup on) thinned;"],
);

#[test]
fn space_that_was_freed_in_the_wal_is_used_again() {
    let (postgres, options) = (newest(), Row::new("", &THINNED).options);
    // Without checksums no image of the map is logged, so the map is wholly replay's own work.
    let corpus =
        Corpus::record(&THINNED, &postgres, &pgreel_testkit::Options { checksums: false, ..options });
    let archive = Archive::open(&corpus.base_dir(), &corpus.wal_dir()).unwrap();
    let checkpoint = archive.checkpoints().unwrap().pop().unwrap();
    let mut cluster = corpus.recovering_copy();
    archive.replay(cluster.data_dir(), checkpoint, 2, 16 << 20).unwrap();
    cluster.recover();
    cluster.sql("insert into thinned select g, repeat('y', 4000) from generate_series(1, 84) g");
    assert_eq!(cluster.sql("select pg_relation_size('thinned') / 8192"), "4200");
}
