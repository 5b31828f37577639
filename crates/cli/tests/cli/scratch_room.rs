//! Scratch work stops before it fills a disk, which may be the primary's.

use std::os::unix::fs::MetadataExt;

use pgreel_testkit::{Run, command, newest_with};

use crate::support::Repo;

/// Mounts 200 MB on `$0`, takes `$1` of them, and runs the rest as the user and group that come first.
const ON_SMALL_DISK: &str = r#"mount -t tmpfs -o size=200m small "$0" && fallocate -l "$1"m "$0/taken" && shift &&
    exec unshare --user "$@""#;

#[test]
fn a_reserve_is_checked_before_the_work_and_watched_during_it() {
    let (repo, postgres) = (Repo::new(), newest_with("psql").unwrap());
    repo.backup(&repo.archiving(&postgres).start(), &[]);
    let disk = repo.path("disk");
    std::fs::create_dir(&disk).unwrap();
    let owner = std::fs::metadata(&disk).unwrap();
    let assert_stops = |taken: &str, name: &str, args: &[&str], reason: &str| {
        let mut unshare = command("unshare");
        unshare.args(["--user", "--map-root-user", "--mount", "sh", "-c", ON_SMALL_DISK, &disk, taken]);
        unshare.args([format!("--map-user={}", owner.uid()), format!("--map-group={}", owner.gid())]);
        unshare.arg(repo.pgreel.path()).args([
            "--repo",
            &repo.path("repo"),
            name,
            "--json",
            "--scratch",
            &disk,
        ]);
        let outcome = unshare.arg("--bindir").arg(postgres.bindir()).args(args).outcome();
        let outcome = outcome.code(1).stderr_has(reason).stderr_has("hint: --scratch");
        assert_eq!(outcome.json()["error"]["kind"], "full");
    };

    // The reserve is 20 MB. The backup alone would fit into 35.
    assert_stops("165", "drill", &[], "the backup does not fit");
    assert_stops("190", "open", &["--", "true"], "is nearly full");

    // This leaves 10 MB, so no write fails.
    let fill = format!("fallocate -l $(($(df -m --output=avail {disk} | tail -1) - 10))m {disk}/more");
    let sql = format!("copy (select where false) to program '{fill}'; select pg_sleep(3600)");
    assert_stops("1", "drill", &["--sql", &sql], "is nearly full");
    let script = format!("{fill}; psql -Xqc 'select pg_sleep(3600)'");
    assert_stops("1", "open", &["--", "sh", "-c", &script], "is nearly full");
    assert!(repo.pgreel.json(["status"])["clusters"][0]["last_drill"].is_null());
}
