//! `expire` beside other work, and what ends a lease.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use pgreel_repo::backup::BackupId;
use pgreel_repo::{Hold, Note, Work};
use pgreel_testkit::process::{Background, Signal, descendants, signal};
use pgreel_testkit::{Miniature, Run, command, file_names, newest, wait_until};
use pgreel_wal::Lsn;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::policies::store_miniature;
use crate::support::{Repo, files_under, mark, marks};

fn folder(repo: &Repo, name: &str) -> PathBuf {
    repo.object("cluster").with_file_name(name)
}

fn leases(repo: &Repo) -> usize {
    file_names(&folder(repo, "leases")).iter().filter(|name| !name.starts_with('.')).count()
}

/// Makes every command hang once it has its lease, by a pipe in place of a note that they all read.
fn block(repo: &Repo) -> PathBuf {
    let pipe = folder(repo, "horizon").join("last");
    fs::create_dir_all(pipe.parent().unwrap()).unwrap();
    command("mkfifo").arg(&pipe).succeed();
    pipe
}

/// Starts pgreel by way of these words, and waits for its lease.
fn start(repo: &Repo, through: &[&str], args: &[&str]) -> Background {
    let mut started: Command = command("env");
    started
        .arg("--default-signal")
        .args(through)
        .arg(repo.pgreel.path())
        .args(args)
        .env("PGREEL_REPO", repo.root());
    let running = Background(started.spawn().unwrap());
    wait_until("it has a lease", || leases(repo) == 1);
    running
}

const CONTAINER: [&str; 5] = ["unshare", "--user", "--map-current-user", "--pid", "--fork"];

#[test]
fn a_reader_keeps_its_backup_its_wal_and_its_packs_as_they_are() {
    let (repo, miniature) = (Repo::new(), Miniature::get());
    let ids = store_miniature(&repo.pgreel);
    let (cluster, id) = (repo.stored_cluster(), ids[1].parse::<BackupId>().unwrap());
    let lease = cluster.lease(Work::Restore).unwrap();
    repo.pgreel.run(["expire", "--keep", "1"]).success().stdout_has("Nothing was removed");

    let (manifest, packs) =
        (cluster.manifest(&id).unwrap(), pgreel_snapshot::PageReader::new(&cluster).unwrap());
    lease.narrow(Hold::new([id], manifest.info.start_lsn..Lsn(u64::MAX)));
    repo.pgreel.run(["expire", "--backup", &ids[1]]).code(1).stderr_has("in use");
    let report = repo.pgreel.json(["expire", "--keep", "1"]);
    assert_eq!(
        (&report["expired"], &report["kept"][0]["reason"]),
        (&json!([ids[0], ids[2]]), &json!("in_use"))
    );
    assert_eq!(report["removed_segments"], miniature.needs[1].start);
    // With the listing from before, as a running restore has it.
    for entry in &manifest.entries {
        if let pgreel_repo::backup::Node::File { size, map } = &entry.node {
            let original = fs::read(Path::new(&miniature.base(1)).join(entry.path())).unwrap();
            assert!(packs.file(map, *size).unwrap() == original, "{:?}", entry.path());
        }
    }
    (miniature.needs[1].start..miniature.segments.len())
        .for_each(|at| miniature.assert_fetches(&repo.pgreel, at));
    repo.pgreel.run(["verify"]).success();

    drop(lease);
    let report = repo.pgreel.json(["expire", "--keep", "1"]);
    // Which pages share a pack depends on how the backups' threads ran.
    let packs_shrank = report["rewritten_packs"] != 0 || report["removed_packs"] != 0;
    assert!(report["expired"] == json!([ids[1]]) && packs_shrank, "{report}");
}

#[test]
fn a_writer_keeps_the_packs_that_no_manifest_names_yet() {
    let (repo, miniature) = (Repo::new(), Miniature::get());
    let ids = store_miniature(&repo.pgreel);
    let cluster = repo.stored_cluster();
    for draft in [true, false] {
        let full = repo.pgreel.json(["backup", "--full", "--adopt", &miniature.base(3)]);
        let manifest = cluster.manifest(&full["id"].as_str().unwrap().parse().unwrap()).unwrap();
        fs::remove_file(repo.object(manifest.info.id.as_str())).unwrap();
        let lease = cluster.lease(Work::Backup).unwrap();
        lease.narrow(Hold { draft, ..Hold::new([], manifest.info.start_lsn..Lsn(u64::MAX)) });
        let before = files_under(&folder(&repo, "packs"));
        let report = repo.pgreel.json(["expire", "--reclaim", "--keep", if draft { "3" } else { "1" }]);
        assert_eq!(report["expired"][0], ids[usize::from(!draft)]);
        assert_eq!(files_under(&folder(&repo, "packs")) == before, draft, "{report}");
        lease.while_held(|| cluster.publish(&manifest)).unwrap();
        drop(lease);
        repo.pgreel.run(["verify"]).success();
    }
}

#[test]
fn a_lease_of_format_1_holds_everything_until_it_lapses() {
    #[derive(Serialize, Deserialize)]
    struct Released(serde_json::Value);
    impl Note for Released {
        const FOLDER: &str = "leases";
    }
    let repo = Repo::new();
    let ids = store_miniature(&repo.pgreel);
    let holder = json!({ "work": "restore", "host": "b", "pid": 7, "since": "2026-03-14T02:00:00Z", "pid_space": null });
    repo.stored_cluster().put_note("00", &Released(holder)).unwrap();
    fs::write(folder(&repo, "leases").join(".nfs0001"), "").unwrap();
    for (age, expired) in [(540, &ids[..0]), (660, &ids[..3])] {
        File::open(repo.object("00"))
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_secs(age))
            .unwrap();
        assert_eq!(repo.pgreel.json(["expire", "--keep", "1"])["expired"], json!(expired));
    }
}

#[test]
fn work_whose_lease_was_taken_for_lapsed_publishes_nothing() {
    let repo = Repo::new();
    store_miniature(&repo.pgreel);
    let lease = repo.stored_cluster().lease(Work::Backup).unwrap();
    // As after the store's clock has jumped ahead.
    let note = files_under(&folder(&repo, "leases")).remove(0);
    File::open(note).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    repo.pgreel.run(["expire", "--keep", "1"]).success();
    assert!(lease.while_held(|| Ok(())).is_err() && lease.renew().is_err());
    assert_eq!(leases(&repo), 0);
}

#[test]
fn a_signal_releases_the_lease_also_in_process_1() {
    let repo = Repo::new();
    store_miniature(&repo.pgreel);
    block(&repo);
    let expire = ["expire", "--keep", "1"];
    for sent in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        let mut running = start(&repo, &[], &expire);
        signal(running.0.id(), sent);
        assert_eq!((running.0.wait().unwrap().signal(), leases(&repo)), (Some(sent as i32), 0));

        let mut running = start(&repo, &CONTAINER, &expire);
        signal(descendants(running.0.id())[0], sent);
        assert_eq!((running.0.wait().unwrap().code(), leases(&repo)), (Some(128 + sent as i32), 0));
    }
    // The lower signal would be handled first.
    let mut running = start(&repo, &["nohup"], &expire);
    [Signal::SIGHUP, Signal::SIGTERM].into_iter().for_each(|sent| signal(running.0.id(), sent));
    assert_eq!(running.0.wait().unwrap().signal(), Some(Signal::SIGTERM as i32));
}

#[test]
fn an_expire_that_was_killed_in_a_container_delays_a_restore_only_briefly() {
    let repo = Repo::new();
    let ids = store_miniature(&repo.pgreel);
    let pipe = block(&repo);
    drop(start(&repo, &CONTAINER, &["expire", "--keep", "1"]));
    fs::remove_file(pipe).unwrap();
    assert_eq!(leases(&repo), 1);

    let mut restore = repo.pgreel.command();
    restore.args(["restore", "--immediate", "--replay", "postgres", "--backup", &ids[0], &repo.path("copy")]);
    let mut restore = Background(restore.stderr(File::create(repo.path("log")).unwrap()).spawn().unwrap());
    wait_until("the restore ends", || restore.0.try_wait().unwrap().is_some());
    let log = fs::read_to_string(repo.path("log")).unwrap();
    assert!(restore.0.wait().unwrap().success() && log.contains("waiting for expire"), "{log}");
}

#[test]
fn a_restored_directory_holds_its_wal_until_recovery_ends_or_for_three_days() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    let first = repo.backup(&server, &[]);
    let xid = mark(&server, 1);
    let segment = server.archive_now();
    let restore = || repo.restore(&postgres, &["--backup", &first, "--xid", &xid, "--replay", "postgres"]).0;
    let (mut started, mut forgotten) = (restore(), restore());
    repo.backup(&server, &[]);
    let expire = || repo.pgreel.json(["expire", "--keep", "1"]);
    let report = expire();
    assert!(report["expired"] == json!([first]) && report["held_wal"][1].is_object(), "{report}");

    started.recover();
    assert_eq!(marks(&started), "1");
    wait_until("its hold is released", || file_names(&folder(&repo, "holds")).len() == 1);
    for (hours, is_held) in [(71, true), (73, false)] {
        let hold = File::open(files_under(&folder(&repo, "holds")).remove(0)).unwrap();
        hold.set_modified(SystemTime::now() - Duration::from_hours(hours)).unwrap();
        assert_eq!(expire()["removed_segments"] == 0, is_held);
    }
    repo.pgreel
        .run(["wal", "fetch", &segment, &repo.path("fetched")])
        .code(126)
        .stderr_has("`pgreel expire`");
    assert!(forgotten.try_recover().is_none() && forgotten.log().contains("`pgreel expire`"));
}
