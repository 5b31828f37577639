//! `wal fetch`: its exit codes decide whether PostgreSQL promotes.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use pgreel_testkit::process::{self, Background, Signal};
use pgreel_testkit::{Outcome, Run, file_names, newest, wait_until};

use pgreel_wal::write::Identity;
use pgreel_wal::{Major, SegmentSize, Timeline};

use crate::crafted::{Crafted, MB, fill_to};
use crate::support::{Repo, flip, mark, marks};

/// A data directory as far as `wal fetch` looks at one.
struct Recovering<'a> {
    repo: &'a Repo,
    data: PathBuf,
}

impl Recovering<'_> {
    fn new(repo: &Repo) -> Recovering<'_> {
        let data = PathBuf::from(repo.path("data"));
        fs::create_dir_all(data.join("pg_wal")).unwrap();
        fs::write(data.join("recovery.signal"), "").unwrap();
        Recovering { repo, data }
    }

    fn fetch(&self, args: &[&str], destination: &str) -> Outcome {
        let _ = fs::remove_file(self.data.join(destination));
        let outcome = self
            .repo
            .pgreel
            .command()
            .current_dir(&self.data)
            .args(["wal", "fetch"])
            .args(args)
            .arg(destination)
            .outcome();
        assert_eq!(
            self.data.join(destination).exists(),
            outcome.status.success(),
            "a file appears on success only"
        );
        outcome
    }

    fn code(&self, args: &[&str]) -> i32 {
        self.fetch(args, "pg_wal/out").status.code().unwrap()
    }
}

#[test]
fn only_a_proven_or_harmless_absence_exits_with_1() {
    let repo = Repo::new();
    let wal = Crafted::full(&repo, 7, 0, 5);
    repo.push(&[0, 1, 3].map(|index| &wal.paths[index])).success();
    let server = Recovering::new(&repo);
    let [first, second, hole, last, beyond] = [0, 1, 2, 3, 4].map(|index| wal.names[index].as_str());

    assert_eq!(
        [first, hole, last, beyond, "00000002.history"].map(|name| server.code(&[name])),
        [0, 126, 0, 1, 1]
    );
    assert_eq!([second, hole, last].map(|name| server.code(&["--until", second, name])), [0, 1, 1]);
    assert_eq!(server.code(&["--until", beyond, beyond]), 126, "the plan needs it");
    for bad in [
        &["--no-such-flag", first][..],
        &["nonsense"],
        &["--jobs", "0", first],
        &["--config", "absent.toml", first],
        &["--cluster", "8", first],
    ] {
        assert_eq!(server.code(bad), 126, "{bad:?}");
    }

    fs::copy(&wal.paths[0], server.data.join("pg_wal").join(hole)).unwrap();
    assert_eq!(server.code(&[hole]), 126, "a recycled file fills no hole");
    fs::copy(&wal.paths[2], server.data.join("pg_wal").join(hole)).unwrap();
    assert_eq!(server.code(&[hole]), 1);
    fs::remove_file(server.data.join("pg_wal").join(hole)).unwrap();

    // A hole among history files would end the search for the latest timeline early.
    fs::write(repo.path("00000003.history"), "1\t0/300000\n2\t0/400000\n").unwrap();
    repo.push(&[repo.path("00000003.history")]).success();
    assert_eq!(
        ["00000002.history", "00000003.history", "00000004.history"].map(|name| server.code(&[name])),
        [126, 0, 1]
    );

    flip(repo.object(first), -100);
    fs::set_permissions(repo.object(second), Permissions::from_mode(0o000)).unwrap();
    assert_eq!([first, second].map(|name| server.code(&[name])), [126, 126]);
    fs::write(server.data.join("standby.signal"), "").unwrap();
    assert_eq!(
        [first, second, hole].map(|name| server.code(&[name])),
        [126, 1, 1],
        "a standby can stream instead"
    );

    fs::rename(repo.root(), repo.path("unmounted")).unwrap();
    assert_eq!(server.code(&[last]), 1);
    fs::remove_file(server.data.join("standby.signal")).unwrap();
    assert_eq!([beyond, "00000009.history"].map(|name| server.code(&[name])), [126, 126]);
}

#[test]
fn a_storage_fault_stops_recovery_instead_of_promoting() {
    let (repo, postgres) = (Repo::new(), newest());
    let primary = repo.archiving(&postgres).start();
    repo.backup(&primary, &[]);
    let names: Vec<String> = (1..=10).map(|n| (mark(&primary, n), primary.archive_now()).1).collect();
    let (mut copy, _) = repo.restore(&postgres, &[]);

    let (object, saved) = (repo.object(&names[4]), repo.path("saved"));
    fs::copy(&object, &saved).unwrap();
    type Fault = fn(&Path);
    let faults: [Fault; 3] = [
        |path| flip(path, -20),
        |path| fs::set_permissions(path, Permissions::from_mode(0o000)).unwrap(),
        |path| fs::remove_file(path).unwrap(),
    ];
    for fault in faults {
        fault(&object);
        assert!(copy.try_recover().is_none());
        assert!(
            copy.data_dir().join("recovery.signal").exists() && !copy.log().contains("selected new timeline")
        );
        let _ = fs::remove_file(&object);
        fs::copy(&saved, &object).unwrap();
    }
    copy.recover();
    assert_eq!(marks(&copy), "1,2,3,4,5,6,7,8,9,10");

    fs::remove_file(&object).unwrap();
    let refused = repo
        .pgreel
        .run(["restore", &repo.path("refused")])
        .code(1)
        .stderr_has(&names[4])
        .stderr_has("last reachable point");
    assert!(!fs::exists(repo.path("refused")).unwrap(), "{}", refused.stderr);
    assert_eq!(marks(&repo.recover(&postgres, &["--stop-at-gap"])), "1,2,3,4");
}

#[test]
fn the_cache_never_serves_a_partial_stale_or_foreign_file() {
    let (repo, other) = (Repo::new(), Repo::new());
    let (wal, foreign) = (Crafted::full(&repo, 7, 1, 12), Crafted::full(&other, 7, 2, 12));
    repo.push(&wal.paths).success();
    other.push(&foreign.paths).success();
    let server = Recovering::new(&repo);
    let cache = server.data.join("pg_wal/pgreel-prefetch");
    let cached = |index: usize| {
        let names = if cache.exists() { file_names(&cache) } else { Vec::new() };
        names
            .into_iter()
            .find(|name| name.starts_with(&wal.names[index]) && !name.ends_with("staged"))
            .map(|name| cache.join(name))
    };
    let assert_served = |args: &[&str], wal: &Crafted, index: usize| {
        server.fetch(&[args, &[&wal.names[index]]].concat(), "pg_wal/RECOVERYXLOG").success();
        assert!(
            fs::read(server.data.join("pg_wal/RECOVERYXLOG")).unwrap()
                == fs::read(&wal.paths[index]).unwrap(),
            "segment {index}"
        );
    };

    // `pg_rewind` names the file itself, and must find nothing else in the directory afterwards.
    server.fetch(&[&wal.names[0]], &format!("pg_wal/{}", wal.names[0])).success();
    assert_eq!(file_names(&server.data.join("pg_wal")), wal.names[..1]);

    // The test starts the prefetcher itself, so that it can kill it.
    fs::create_dir(&cache).unwrap();
    fs::write(cache.join("position"), &wal.names[0]).unwrap();
    let mut command = repo.pgreel.command();
    command.current_dir(&server.data).args(["wal", "fetch", "--ahead", &wal.names[0], "pg_wal/RECOVERYXLOG"]);
    let prefetcher = Background(command.spawn().unwrap());
    wait_until("segments are prefetched", || (1..=4).all(|index| cached(index).is_some()));
    process::signal(prefetcher.0.id(), Signal::SIGSTOP);

    let object = repo.object(&wal.names[1]);
    fs::rename(&object, repo.path("away")).unwrap();
    assert_served(&[], &wal, 1);
    fs::rename(repo.path("away"), &object).unwrap();

    fs::File::options().write(true).open(cached(2).unwrap()).unwrap().set_len(8192).unwrap();
    assert_served(&[], &wal, 2);
    assert_served(&["--repo", &other.path("repo")], &foreign, 3);
    fs::write(server.data.join("postmaster.pid"), "1\nanother run\n").unwrap();
    fs::remove_file(repo.object(&wal.names[4])).unwrap();
    server.fetch(&[&wal.names[4]], "pg_wal/RECOVERYXLOG").code(126);

    drop(prefetcher);
    fs::write(cache.join(format!("{}.staged", wal.names[7])), "half a file").unwrap();
    (7..12).for_each(|index| assert_served(&[], &wal, index));
    server.fetch(&["00000001000000000000000D"], "pg_wal/RECOVERYXLOG").code(1);
    fs::remove_file(server.data.join("recovery.signal")).unwrap();
    wait_until("the cache is removed", || !cache.exists());
}

#[test]
fn prefetching_on_one_timeline_never_holds_up_another() {
    let repo = Repo::new();
    let old = Crafted::full(&repo, 7, 1, 6);
    let mut new = Crafted::write(&repo, "forked", 7, MB, |writer| {
        fill_to(writer, 1, 7 * MB / 2);
        let mut identity = Identity::new(Major::V18, 7);
        (identity.segment_size, identity.timeline) = (SegmentSize::new(MB as u64).unwrap(), Timeline(2));
        writer.set_identity(identity);
        fill_to(writer, 2, 7 * MB - 8192);
        writer.switch().unwrap();
    });
    for (name, path) in new.names.iter_mut().zip(&mut new.paths) {
        name.replace_range(..8, "00000002");
        fs::rename(&path, repo.path(name)).unwrap();
        *path = repo.path(name);
    }
    repo.push(&[&old.paths[..], &new.paths[2..]].concat()).success();
    let server = Recovering::new(&repo);
    for round in 0..50 {
        for (wal, index) in [(&old, round % 2), (&new, 2), (&new, 3 + round % 3)] {
            server.fetch(&[&wal.names[index]], "pg_wal/RECOVERYXLOG").success();
            assert!(
                fs::read(server.data.join("pg_wal/RECOVERYXLOG")).unwrap()
                    == fs::read(&wal.paths[index]).unwrap()
            );
        }
    }
}

#[test]
fn a_target_that_was_added_after_the_restore_must_lie_beyond_what_was_replayed() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    repo.backup(&server, &[]);
    let early = (mark(&server, 1), server.lsn()).1;
    mark(&server, 2);
    server.sql("checkpoint");
    let late = (mark(&server, 3), server.lsn()).1;
    mark(&server, 4);
    server.archive_now();

    let restored_with = |name: &str, value: &str| {
        let (copy, _) = repo.restore(&postgres, &[]);
        copy.set(name, value);
        copy.set("recovery_target_inclusive", "off");
        copy.set("recovery_target_action", "promote");
        copy
    };
    for (name, value) in [("recovery_target_lsn", early.as_str()), ("recovery_target", "immediate")] {
        let mut copy = restored_with(name, value);
        assert!(
            copy.try_recover().is_none() && copy.log().contains(&format!("{name} was set after the restore"))
        );
    }
    let mut copy = restored_with("recovery_target_lsn", &late);
    copy.recover();
    assert_eq!(marks(&copy), "1,2,3");
}
