//! What `status` says of a sound archive, and of one with holes.

use std::fs;

use pgreel_testkit::newest;
use serde_json::{Value, json};

use crate::support::{Repo, mark};

#[test]
fn an_empty_repository_has_a_status() {
    let repo = Repo::new();
    repo.pgreel.run(["status"]).success().stdout_has("Nothing is stored yet");
    repo.pgreel.run(["status", "--prometheus"]).success().stdout_has("pgreel_clusters 0");
    assert_eq!(repo.pgreel.json(["status"])["clusters"], json!([]));
    repo.pgreel.run(["status", "--cluster", "7"]).code(1).stderr_has("holds no cluster 7");
}

#[test]
fn a_gap_splits_the_windows_of_every_timeline_that_descends_from_it() {
    let repo = Repo::new();
    let mut server = repo.archiving(&newest()).start();
    let first = repo.backup(&server, &[]);
    let segments = [1, 2, 3].map(|value| (mark(&server, value), server.archive_now()).1);
    let second = repo.backup(&server, &[]);
    server.switch_timeline();
    mark(&server, 4);
    server.archive_now();
    server.stop();

    let status = || repo.pgreel.json(["status"])["clusters"][0].clone();
    let windows = |status: &Value, line: usize| {
        let windows = status["timelines"][line]["windows"].as_array().unwrap();
        Value::from_iter(windows.iter().map(|window| window["backups"].clone()))
    };
    let sound = status();
    assert_eq!((&sound["healthy"], &sound["gaps"]), (&json!(true), &json!([])), "{sound}");
    assert_eq!((windows(&sound, 1), &sound["timelines"][1]["parent"]), (json!([[first, second]]), &json!(1)));
    assert!(sound["space"]["saved_bytes"].as_u64() > sound["backups"][0]["bytes"].as_u64());

    fs::remove_file(repo.object(&segments[1])).unwrap();
    let holed = status();
    assert_eq!([windows(&holed, 0), windows(&holed, 1)], [0, 1].map(|_| json!([[first], [second]])));
    let [gap] = holed["gaps"].as_array().unwrap().as_slice() else { panic!("{holed}") };
    assert_eq!((&gap["first_segment"], &gap["segments"]), (&json!(segments[1]), &json!(1)));
    assert_eq!(gap["lost_until"], holed["backups"][1]["time"]);
    let shown =
        repo.pgreel.run(["status"]).success().stdout_has("✕").stdout_has(&format!("gap: {}", segments[1]));
    println!("{}", shown.stdout);
    let gaps = format!("pgreel_wal_gaps{{system_id={}}} 1\n", holed["system_id"]);
    repo.pgreel.run(["status", "--prometheus"]).success().stdout_has(&gaps);
}
