//! `sync --follow`, and copies of real servers.

use std::process::Stdio;

use pgreel_repo::Repository;
use pgreel_testkit::process::Background;
use pgreel_testkit::{Cluster, Fault, FaultyProxy, Minio, Pgreel, Receiver, newest, wait_until};

use super::{Two, objects, status};
use crate::support::{Repo, mark, marks, options};

fn follow(pgreel: &Pgreel, place: &str) -> Background {
    Background(pgreel.command().args(["sync", place, "--follow"]).stdout(Stdio::null()).spawn().unwrap())
}

#[test]
fn following_lists_nothing_in_the_copy_and_outlasts_an_outage() {
    let (two, minio) = (Two::new(), Minio::start());
    let (proxy, place, miniature) = (FaultyProxy::start(&minio), minio.url("copy"), &two.miniature);
    let (pgreel, copy) = (&two.repo.pgreel, two.repo.pgreel.repo(&place).envs(minio.env()));
    two.add(0);
    let _follower = follow(&pgreel.envs(proxy.env()).env("PGREEL_RETRY_SECONDS", "0.1"), &place);
    wait_until("the copy is up to date", || status(pgreel)["copies"][0]["lag_seconds"] == 0);

    let (before, segments) = (proxy.history().len(), miniature.needs[0].end..miniature.needs[2].end);
    let indexed_before = objects(two.repo.root(), "index").len();
    for index in segments.clone() {
        pgreel.run(miniature.push(index..index + 1)).success();
        let is_copied = || {
            proxy
                .history()
                .iter()
                .any(|(it, _)| it.method == "PUT" && it.target.ends_with(miniature.name(index)))
        };
        wait_until("the segment is copied", is_copied);
    }
    let requests = proxy.history().split_off(before);
    // The notes for `status` go by the clock.
    let is_for_wal =
        |target: &str| !target.ends_with("/syncs/last") && !target.ends_with("/pgreel-repository");
    let count = requests.iter().filter(|(request, _)| is_for_wal(&request.target)).count();
    // Each segment costs a look at the horizon and a write, and a write for its block index if it has one.
    let allowed = 2 * segments.len() + objects(two.repo.root(), "index").len() - indexed_before;
    assert!(count <= allowed && !requests.iter().any(|(it, _)| it.is_list()), "{requests:#?}");

    proxy.inject(|_| Some(Fault::Status(503)));
    let id = two.add(3);
    wait_until("the outage is met", || proxy.faults_injected() > 0);
    proxy.heal();
    wait_until("the copy is up to date", || status(pgreel)["copies"][0]["lag_seconds"] == 0);
    miniature.assert_restores(&copy, &id, 3);
    copy.run(["verify"]).success();
}

#[test]
fn streamed_commits_and_a_failover_are_restored_from_the_copy_alone() {
    let (repo, postgres) = (Repo::new(), newest());
    let (place, copy) = (repo.path("copy"), repo.pgreel.repo(repo.path("copy")));
    // Segments of this size are stored in parts.
    let mut server = repo.archiving(&postgres).segment_size_mb(32).start();
    let follower = follow(&repo.pgreel, &place);
    server.sql("create table filler as select g, repeat('x', 900) from generate_series(1, 20000) g");
    repo.backup(&server, &[]);
    mark(&server, 1);
    server.archive_now();
    server.stop();

    let primary = repo.recover(&postgres, &["--archive"]);
    let receiver = Receiver::attach(&repo.pgreel, &primary);
    let has_reached = |server: &Cluster| {
        let lsn: pgreel_wal::Lsn = server.sql("select pg_current_wal_flush_lsn()").parse().unwrap();
        wait_until("the copy has the commit", || {
            let listed = copy.run(["status", "--json"]).json();
            let end = listed["clusters"][0]["timelines"][1]["windows"][0]["end_lsn"].as_str();
            end.is_some_and(|end| end.parse::<pgreel_wal::Lsn>().unwrap() >= lsn)
        });
    };
    for value in [2, 3] {
        mark(&primary, value);
        has_reached(&primary);
        if value == 2 {
            primary.archive_now();
        }
    }
    let stored = Repository::open(&options(place.as_ref())).unwrap().clusters().unwrap().remove(0);
    wait_until("the copy has dropped the tails of whole segments", || stored.tails().unwrap().len() == 1);
    drop((follower, receiver, primary));
    assert!(objects(&place, "wal").iter().any(|path| path.to_string_lossy().contains(".part-")));

    std::fs::remove_dir_all(repo.root()).unwrap();
    let repo = Repo { pgreel: copy, ..repo };
    repo.pgreel.run(["verify"]).success();
    assert_eq!(marks(&repo.recover(&postgres, &["--backup", "latest"])), "1,2,3");
}

#[test]
fn following_writes_nothing_into_a_repository_that_took_the_copys_place() {
    let (two, other) = (Two::new(), Repo::new());
    let (pgreel, miniature) = (&two.repo.pgreel, &two.miniature);
    other.pgreel.run(miniature.push(0..1)).success();
    pgreel.run(miniature.push(0..2)).success();
    two.sync();
    let synced = status(pgreel)["copies"][0]["last_sync_time"].take();
    let mut follower = follow(pgreel, &two.place);
    wait_until("it follows", || status(pgreel)["copies"][0]["last_sync_time"] != synced);

    std::fs::rename(&two.place, two.repo.path("unmounted")).unwrap();
    std::fs::rename(other.root(), &two.place).unwrap();
    pgreel.run(miniature.push(2..3)).success();
    wait_until("it gives up", || follower.0.try_wait().unwrap().is_some());
    assert_eq!(objects(&two.place, "wal").len(), 1);
}
