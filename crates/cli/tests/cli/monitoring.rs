//! What cron and a monitor rely on.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use pgreel_testkit::{Run, newest, wait_until};
use serde_json::json;

use crate::support::{Repo, files_under, mark};

const ALERTS: &str = include_str!("../../../../packaging/alerts.yml");
const PAGE: &str = include_str!("../../../../docs/monitoring.md");

#[test]
fn status_check_fails_for_what_is_absent_old_or_unhealthy() {
    let repo = Repo::new();
    let check = |flags: &[&str]| repo.pgreel.run([&["status", "--check"], flags].concat());
    check(&[]).code(1).stdout_has("No live cluster");
    let mut server = repo.archiving(&newest()).start();
    mark(&server, 1);
    server.archive_now();
    check(&[]).code(1).stdout_has("there is no backup");
    repo.backup(&server, &[]);
    repo.pgreel.run(["sync", &repo.path("copy")]).success();
    let segments = [2, 3].map(|value| (mark(&server, value), server.archive_now()).1);
    server.stop();
    check(&[]).success().stdout_has("OK: ");
    assert_eq!(check(&["--quiet"]).success().stdout, "");
    assert_eq!(check(&["--json"]).success().json()["failures"], json!([]));

    check(&["--max-drill-age", "8 Days"]).code(1).stdout_has("there is no drill");
    repo.pgreel.run(["verify"]).success();
    check(&["--max-verify-age", "8d"]).success();
    wait_until("the verify is too old", || check(&["--max-verify-age", "1s"]).status.code() == Some(1));
    check(&["--max-backup-age", "1s"]).code(1).stdout_has("and max_backup_age is 1s");

    let then = SystemTime::now() - Duration::from_hours(30);
    for path in files_under(&repo.root()) {
        File::open(path).unwrap().set_modified(then).unwrap();
    }
    check(&["--quiet"]).code(1).stdout_has("the last WAL is 30h").stdout_has("and max_copy_lag is 26h");
    fs::write(repo.path("limits.toml"), "max_wal_age = '2 days'\nmax_copy_lag = 'off'").unwrap();
    let limits = ["--config", &repo.path("limits.toml")];
    check(&limits).success();
    check(&[&limits[..], &["--max-wal-age", "29h"]].concat()).code(1).stdout_has("has 1 problem.");

    fs::remove_file(repo.object(&segments[0])).unwrap();
    check(&limits).code(1).stdout_has(&format!("gap: {}", segments[0]));
    repo.pgreel.run(["status", "--max-wal-age", "1h"]).code(2).stderr_has("--check");
}

#[test]
fn the_example_alerts_and_the_manual_use_only_metrics_that_exist() {
    let (repo, postgres) = (Repo::new(), newest());
    repo.backup(&repo.archiving(&postgres).start(), &[]);
    repo.pgreel.run(["sync", &repo.path("copy")]).success();
    repo.drill(&postgres, &[]).success();
    let metrics = |place| repo.pgreel.repo(repo.path(place)).run(["status", "--prometheus"]).success().stdout;
    let metrics = metrics("repo") + &metrics("copy");
    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|word| word.len() > 7 && word.starts_with("pgreel_")).map(Into::into).collect()
    };
    let known = names(&metrics);
    for used in [names(ALERTS), names(PAGE)] {
        assert!(!used.is_empty() && used.is_subset(&known), "{:?}", used.difference(&known));
    }
    for name in &known {
        assert!(PAGE.contains(&format!("`{}`", &name["pgreel_".len()..])), "the manual lacks {name}");
    }
    for label in ALERTS.split("$labels.").skip(1).filter_map(|rest| rest.split(' ').next()) {
        assert!(metrics.contains(&format!("{label}=\"")), "{label}");
    }
}

#[test]
fn a_log_has_times_unless_it_is_the_journal() {
    let repo = Repo::new();
    let log = File::create(repo.path("log")).unwrap();
    let stream = log.metadata().map(|it| format!("{}:{}", it.dev(), it.ino())).unwrap();
    let pgreel = repo.pgreel.env("JOURNAL_STREAM", stream);

    // The variable is inherited, and this command writes elsewhere.
    let said = pgreel.run(["init"]).code(1).stderr;
    let (time, _) = said.split_once(" error: ").unwrap();
    assert!(
        time.parse::<jiff::Timestamp>().unwrap().duration_until(jiff::Timestamp::now()).as_hours() == 0,
        "{said}"
    );

    pgreel.command().arg("init").stderr(log).outcome().code(1);
    assert!(fs::read_to_string(repo.path("log")).unwrap().starts_with("error: "));
}
