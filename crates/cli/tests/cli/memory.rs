//! Memory that must not grow with the input.

use std::process::Stdio;

use pgreel_testkit::newest;
use pgreel_testkit::process::wait_with_peak_memory;

use crate::support::{Repo, mark, marks};

#[test]
fn a_huge_logical_message_is_counted_and_replayed_without_being_held() {
    const LEN: u64 = 100_000_000;
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    repo.backup(&server, &[]);
    server.sql(format!("select pg_logical_emit_message(true, 'large', repeat('x', {LEN}))"));
    mark(&server, 1);
    server.sql("checkpoint");
    server.archive_now();

    let restored = repo.fresh_directory();
    for args in [&["restore", &restored][..], &["wal", "stats"]] {
        let mut command = repo.pgreel.env("PGREEL_JOBS", "2").command();
        let (status, memory) =
            wait_with_peak_memory(&mut command.args(args).stdout(Stdio::null()).spawn().unwrap());
        assert!(status.success() && (1..LEN).contains(&memory), "{args:?} took {memory} bytes");
    }
    let largest = &repo.pgreel.json(["wal", "stats"])["kinds"][0];
    assert!((LEN..LEN + 100).contains(&largest["record_bytes"].as_u64().unwrap()), "{largest}");
    let mut copy = pgreel_testkit::Cluster::builder(&postgres).open(restored);
    copy.recover();
    assert_eq!(marks(&copy), "1");
}
