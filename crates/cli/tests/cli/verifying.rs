//! `verify` against every kind of harm to every kind of object.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use pgreel_testkit::{Cluster, Receiver, copy_tree, file_names, newest, scratch};
use serde_json::json;

use crate::crafted::Crafted;
use crate::support::{Repo, files_under, flip, flip_a_page, mark, marks};

/// A server's archive over two timelines, and a base backup cut down to what `restore` itself looks at.
fn small_source(base: &Path) -> Cluster {
    let mut server = Cluster::builder(&newest()).segment_size_mb(1).plain_archive().start();
    server.base_backup(base, &[]);
    mark(&server, 1);
    // Enough for a block index.
    server.sql("create table filler as select generate_series(1, 3000)");
    server.archive_now();
    server.switch_timeline();
    mark(&server, 2);
    server.archive_now();
    server.stop();
    for name in file_names(base).iter().filter(|name| *name != "global" && base.join(name).is_dir()) {
        fs::remove_dir_all(base.join(name)).unwrap();
    }
    let global = files_under(&base.join("global"));
    global
        .iter()
        .filter(|path| !path.ends_with("pg_control"))
        .for_each(|path| fs::remove_file(path).unwrap());
    server
}

/// A repository with an object of every kind.
fn fill(repo: &Repo, server: &Cluster, base: &Path) {
    let paths = files_under(&server.archive_dir());
    repo.push(&paths.iter().map(|path| path.to_str().unwrap()).collect::<Vec<_>>()).success();
    let adopt = |version: u8| {
        // Long enough for a map of its own, and the same but for its end.
        let content: Vec<u8> = (0..130 * 8192u32).map(|n| (n / 8192) as u8).chain([version]).collect();
        fs::write(base.join("large"), content).unwrap();
        repo.pgreel.run(["backup", "--json", "--jobs", "1", "--adopt", base.to_str().unwrap()])
    };
    let first = adopt(1).success().json();
    repo.pgreel.run(["pin", first["id"].as_str().unwrap()]).success();
    repo.pgreel.run(["expire", "--keep", "1"]).success();
    // A backup that cannot write its manifest leaves a draft.
    let manifests = repo.object("cluster").with_file_name("backups");
    fs::set_permissions(&manifests, Permissions::from_mode(0o500)).unwrap();
    adopt(2).code(1);
    fs::set_permissions(&manifests, Permissions::from_mode(0o700)).unwrap();
    repo.pgreel.run(["verify"]).success();
}

/// The files that a restore lays down, or nothing if it refuses.
fn restored(repo: &Repo) -> Option<BTreeMap<PathBuf, Vec<u8>>> {
    let directory = PathBuf::from(repo.path("restored"));
    let outcome = repo.pgreel.run(["restore", &repo.path("restored"), "--replay", "postgres", "--immediate"]);
    // The settings name the timeline, which depends on the history files that can be read.
    let data = |path: &PathBuf| path.extension().is_none_or(|extension| extension != "conf");
    let files = outcome.status.success().then(|| {
        files_under(&directory)
            .into_iter()
            .filter(data)
            .map(|path| (path.clone(), fs::read(path).unwrap()))
            .collect()
    });
    if files.is_none() {
        outcome.code(1);
    }
    let _ = fs::remove_dir_all(directory);
    files
}

fn harm_every_object(repo: &Repo, archive: &Path) {
    let (pristine, expected, objects) =
        (repo.path("pristine"), restored(repo).unwrap(), files_under(&repo.root()));
    copy_tree(&repo.root(), pristine.as_ref());
    let folders =
        ["backups", "packs", "maps", "history", "partial", "labels", "pins", "horizon", "verifications"];
    for name in folders.into_iter().chain(["wal", "index", "draft", "first-cluster", "cluster"]) {
        assert!(objects.iter().any(|path| path.iter().any(|part| part == name)), "no object under {name}");
    }
    for (index, object) in objects.iter().enumerate() {
        let (content, name) = (fs::read(object).unwrap(), object.file_name().unwrap().to_str().unwrap());
        let sibling = objects.iter().find(|other| *other != object && other.parent() == object.parent());
        for harm in ["flip", "truncation", "swap"] {
            match harm {
                "flip" => flip(object, [-1, 7, content.len() as isize / 2, 40][index % 4]),
                "truncation" => {
                    fs::write(object, &content[..[content.len() - 1, content.len() / 2, 0][index % 3]])
                        .unwrap()
                }
                _ => _ = fs::copy(sibling.unwrap_or(&objects[(index + 1) % objects.len()]), object).unwrap(),
            }
            assert!(
                restored(repo).is_none_or(|files| files == expected),
                "{harm} of {object:?} gave wrong data"
            );
            if archive.join(name).exists() {
                repo.pgreel.run(["wal", "fetch", name, &repo.path("fetched")]).code(126);
            }
            let verified = repo.pgreel.run(["verify"]);
            let said = format!("{}{}", verified.stdout, verified.stderr);
            assert!(verified.status.code() == Some(1) && said.contains(name), "{harm} of {object:?}: {said}");
            fs::remove_dir_all(repo.root()).unwrap();
            copy_tree(pristine.as_ref(), &repo.root());
        }
    }
    repo.pgreel.run(["verify"]).success();
}

#[test]
fn no_harm_to_any_object_goes_unnoticed_or_reaches_a_restore() {
    let base = scratch();
    let base = base.path().join("base");
    let server = small_source(&base);
    for encrypted in [false, true] {
        let repo = Repo::new();
        if encrypted {
            fs::remove_dir_all(repo.root()).unwrap();
            repo.pgreel.env("PGREEL_PASSPHRASE", "a long passphrase").run(["init", "--encrypt"]).success();
        }
        fill(&repo, &server, &base);
        harm_every_object(&repo, &server.archive_dir());
    }
}

#[test]
fn a_restore_passes_over_a_backup_that_verify_found_damaged() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    let sound = repo.backup(&server, &[]);
    let packs = || files_under(&repo.object("cluster").with_file_name("packs"));
    let of_sound = packs();
    mark(&server, 1);
    let damaged = repo.backup(&server, &[]);
    packs().iter().filter(|pack| !of_sound.contains(pack)).for_each(|pack| flip(pack, -1));
    repo.pgreel.run(["verify"]).code(1);

    let (mut copy, report) = repo.restore(&postgres, &[]);
    assert!(report["backup"]["id"] == sound && report["warnings"].to_string().contains(&damaged), "{report}");
    copy.recover();
    assert_eq!(marks(&copy), "1");
    repo.pgreel
        .run(["restore", &repo.path("refused"), "--backup", &damaged])
        .code(1)
        .stderr_has("is damaged");
}

#[test]
fn a_damaged_pack_costs_its_backups_and_is_not_shared_again() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    mark(&server, 1);
    let first = repo.backup(&server, &[]);
    let packs = files_under(&repo.object("cluster").with_file_name("packs"));
    let second = repo.backup(&server, &[]);
    flip_a_page(packs.iter().max_by_key(|path| path.metadata().unwrap().len()).unwrap());

    let report = repo.pgreel.run(["verify", "--json"]).code(1).json();
    let broken = &report["clusters"][0]["broken_backups"];
    assert_eq!([&broken[0]["id"], &broken[1]["id"]], [&json!(first), &json!(second)], "{report}");
    assert!(broken[0]["loss"]["lost_from"].is_string() && broken[0]["loss"]["lost_until"].is_null());
    assert_eq!(repo.pgreel.json(["status"])["clusters"][0]["last_backup_time"], json!(null));
    repo.pgreel.run(["merge"]).code(1).stderr_has("was found damaged");
    assert_eq!(repo.pgreel.json(["expire", "--keep", "1"])["expired"], json!([]));

    repo.backup(&server, &[]);
    assert_eq!(repo.pgreel.json(["expire", "--keep", "1"])["expired"], json!([first, second]));
    assert_eq!(marks(&repo.recover(&postgres, &[])), "1");
    repo.backup(&server, &["--full"]);
    repo.pgreel.run(["expire", "--keep", "1"]).success();
    repo.pgreel.run(["verify"]).success();
    assert_eq!(repo.pgreel.json(["status"])["clusters"][0]["healthy"], true);
}

#[test]
fn segments_that_do_not_fit_together_are_found_though_each_is_sound() {
    let repo = Repo::new();
    let (ours, theirs) = (Crafted::full(&repo, 7, 0, 3), Crafted::full(&repo, 7, 1, 3));
    // In this order, neither push can see the edge.
    repo.push(&theirs.paths[1..]).success();
    repo.push(&ours.paths[..1]).success();
    let damage = || repo.pgreel.json(["status"])["clusters"][0]["damage"].clone();
    assert_eq!(damage(), json!([]));
    repo.pgreel.run(["verify"]).code(1).stdout_has(&format!("damage: {} has", ours.names[1]));
    assert_eq!(damage()[0]["segment"], ours.names[1]);

    fs::remove_file(repo.object(&ours.names[0])).unwrap();
    repo.push(&theirs.paths[..1]).success();
    repo.pgreel.run(["verify"]).success();
    assert_eq!(damage(), json!([]));
}

#[test]
fn a_file_that_the_disk_cannot_read_is_named_with_the_way_out() {
    let repo = Repo::new();
    let wal = Crafted::full(&repo, 7, 0, 3);
    repo.push(&wal.paths).success();
    let (name, object) = (&wal.names[1], repo.object(&wal.names[1]));
    fs::remove_file(&object).unwrap();
    // Reading the start of this file fails as a bad sector does.
    std::os::unix::fs::symlink("/proc/self/mem", &object).unwrap();
    repo.pgreel.run(["verify"]).code(1).stderr_has(name).stderr_has("Move it out of the repository");
    repo.pgreel.run(["wal", "fetch", name, &repo.path("fetched")]).code(126);

    fs::remove_file(&object).unwrap();
    repo.pgreel.run(["verify"]).code(1).stdout_has(&format!("gap: {name} is missing"));
    repo.push(&wal.paths[1..2]).success();
    repo.pgreel.run(["verify"]).success();
}

#[test]
fn a_streamed_tail_extends_the_window_and_is_verified() {
    let repo = Repo::new();
    let server = Cluster::builder(&newest()).segment_size_mb(1).start();
    let mut receiver = Receiver::attach(&repo.pgreel, &server);
    repo.backup(&server, &[]);
    for n in [1, 2] {
        mark(&server, n);
        receiver.catch_up_with(&server);
    }
    receiver.stop(pgreel_testkit::process::Signal::SIGINT);
    repo.pgreel.run(["expire", "--keep", "1"]).success();
    repo.pgreel.run(["verify"]).success();
    let status = || repo.pgreel.json(["status"])["clusters"][0].clone();
    let line = status()["timelines"][0].clone();
    let (name, end) = (line["unfinished_segment"].as_str().unwrap(), &line["windows"][0]["end_time"]);
    let covered =
        format!("select pg_walfile_name('{}') = '{name}'", line["windows"][0]["end_lsn"].as_str().unwrap());
    assert!(server.sql(covered) == "t" && *end != line["windows"][0]["start_time"], "{line}");

    let pieces = files_under(&repo.object("cluster").with_file_name("tail"));
    flip(pieces.iter().filter(|path| path.to_str().unwrap().contains(name)).min().unwrap(), 100);
    repo.pgreel.run(["verify"]).code(1).stdout_has(&format!("damage: {name} has"));
    assert_eq!(status()["damage"][0]["segment"], name);
}
