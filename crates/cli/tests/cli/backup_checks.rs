//! What `backup` reads back, parses and counts, so that a listed backup restores.

use std::fs;
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use pgreel_repo::backup::{BackupId, Node};
use pgreel_testkit::process::Background;
use pgreel_testkit::{Cluster, Miniature, Run, command, majors, newest, newest_with, tools};
use serde_json::{Value, json};

use crate::support::{Repo, files_under, flip, flip_a_page, mark, marks};

fn objects(repo: &Repo, folder: &str) -> Vec<PathBuf> {
    let mut found = files_under(&repo.root());
    found.retain(|path| path.parent().unwrap().ends_with(folder));
    found.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().len()));
    found
}

fn status(repo: &Repo) -> Value {
    repo.pgreel.run(["status", "--json"]).json()["clusters"][0].clone()
}

fn push_archive(repo: &Repo, server: &Cluster) {
    server.archive_now();
    let paths = files_under(&server.archive_dir());
    repo.push(&paths.iter().map(|path| path.to_str().unwrap()).collect::<Vec<_>>()).success();
}

#[test]
fn a_backup_stores_anew_what_was_harmed_and_marks_the_backups_that_needed_it() {
    let postgres = newest();
    type Harm = fn(&Repo);
    let harms: [Harm; 4] = [
        |repo| flip_a_page(&objects(repo, "packs")[0]),
        |repo| flip(&objects(repo, "packs")[0], 40),
        |repo| fs::remove_file(&objects(repo, "packs")[0]).unwrap(),
        |repo| objects(repo, "packs").iter().for_each(|pack| fs::write(pack, "").unwrap()),
    ];
    for harm in harms {
        let repo = Repo::new();
        let server = repo.archiving(&postgres).start();
        mark(&server, 1);
        let earlier = [repo.backup(&server, &[]), repo.backup(&server, &[])];
        harm(&repo);
        let healed = repo.pgreel.server(&server).run(["backup"]).success();
        for id in &earlier {
            healed.clone().stderr_has(&format!("backup {id} cannot be restored"));
        }
        assert_eq!(marks(&repo.recover(&postgres, &[])), "1");
        assert_eq!(repo.pgreel.json(["expire", "--keep", "1"])["expired"], json!(earlier));
    }
}

#[test]
fn a_merge_does_not_hand_on_a_rotten_pack() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    let rotten = repo.backup(&server, &[]);
    mark(&server, 1);
    server.sql("checkpoint");
    mark(&server, 2);
    server.archive_now();
    flip(&objects(&repo, "packs")[0], -100);
    repo.pgreel.run(["merge"]).code(1);
    let backups = status(&repo)["backups"].as_array().unwrap().clone();
    assert!(
        backups.len() == 1 && backups[0]["id"] == rotten && backups[0]["restorable"] == false,
        "{backups:?}"
    );
}

#[test]
fn a_pack_that_the_disk_cannot_read_is_not_shared_and_not_called_damaged() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    mark(&server, 1);
    repo.backup(&server, &[]);
    let pack = objects(&repo, "packs").remove(0);
    fs::set_permissions(&pack, std::os::unix::fs::PermissionsExt::from_mode(0o000)).unwrap();
    repo.pgreel.server(&server).run(["backup"]).success().stderr_has("Permission denied");
    assert_eq!(objects(&repo, "damaged-packs"), [] as [PathBuf; 0]);
    assert_eq!(marks(&repo.recover(&postgres, &[])), "1");
}

#[test]
fn backup_and_verify_both_count_as_a_check() {
    let (repo, miniature) = (Repo::new(), Miniature::get());
    repo.pgreel.run(miniature.push(0..miniature.segments.len())).success();
    for args in [
        &["backup", "--adopt", &miniature.base(0)][..],
        &["backup", "--adopt", &miniature.base(1)],
        &["verify"],
    ] {
        let before = Timestamp::now();
        repo.pgreel.run(args).success();
        let checked: Timestamp = status(&repo)["oldest_check_time"].as_str().unwrap().parse().unwrap();
        assert!(checked > before, "{args:?}");
    }
    repo.pgreel.run(["status"]).success().stdout_has("oldest check");
    repo.pgreel.run(["status", "--prometheus"]).success().stdout_has("pgreel_oldest_check_age_seconds{");
}

#[test]
fn a_control_file_that_is_torn_while_it_is_sent_never_makes_a_bad_backup() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    mark(&server, 1);
    let mut running = repo.pgreel.server(&server).command();
    let mut running = Background(running.args(["backup", "--max-rate", "10MB"]).spawn().unwrap());
    server.wait_until("exists (select from pg_stat_progress_basebackup where backup_streamed > 0)");
    flip(server.data_dir().join("global/pg_control"), 24);
    // A server that sends its copy in memory is not affected.
    if running.0.wait().unwrap().success() {
        assert_eq!(marks(&repo.recover(&postgres, &[])), "1");
    } else {
        assert_eq!(objects(&repo, "backups").len(), 0);
    }
}

#[test]
fn a_stored_backup_whose_start_files_are_wrong_is_found_by_verify_and_by_the_next_backup() {
    let miniature = Miniature::get();
    let original = |path: &str| fs::read(format!("{}/{path}", miniature.base(0))).unwrap();
    let mut torn = original("global/pg_control");
    torn[24] ^= 1;
    let standby_label = String::from_utf8(original("backup_label")).unwrap().replace("primary", "standby");
    let faults = [
        ("global/pg_control", torn),
        ("backup_label", original("backup_label")[..30].to_vec()),
        ("backup_label", fs::read(format!("{}/backup_label", miniature.base(1))).unwrap()),
        ("backup_label", standby_label.into_bytes()),
        ("PG_VERSION", b"9.6\n".to_vec()),
    ];
    for (index, (path, content)) in faults.into_iter().enumerate() {
        let repo = Repo::new();
        repo.pgreel.run(miniature.push(0..miniature.segments.len())).success();
        let sound = repo.pgreel.json(["backup", "--adopt", &miniature.base(0)])["id"].clone();

        // As a release would have stored it that did not look at these files.
        let cluster = repo.stored_cluster();
        let mut manifest = cluster.manifest(&sound.as_str().unwrap().parse().unwrap()).unwrap();
        let mut packs = cluster.pack_writer();
        let address = packs.add(&content, false).unwrap();
        packs.finish().unwrap();
        let page = pgreel_repo::backup::Page { hash: cluster.hash_page(&content), address };
        let entry = manifest.entries.iter_mut().find(|entry| entry.path == path.as_bytes()).unwrap();
        entry.node =
            Node::File { size: content.len() as u64, map: cluster.store_map(&[page], None).unwrap().0 };
        manifest.info.time += SignedDuration::from_secs(1);
        manifest.info.id = BackupId::new(manifest.info.time);
        cluster.publish(&manifest).unwrap();

        if index == 0 {
            let next = repo.pgreel.run(["backup", "--adopt", &miniature.base(1)]).success();
            next.stderr_has(&format!("backup {} cannot be restored", manifest.info.id));
        }
        let report = repo.pgreel.run(["verify", "--json"]).code(1).json();
        let broken = report["clusters"][0]["broken_backups"].as_array().unwrap();
        assert!(broken.len() == 1 && broken[0]["id"] == manifest.info.id.as_str(), "{report}");
        assert!(
            broken[0]["problem"].as_str().unwrap().contains(path.trim_start_matches("global/")),
            "{report}"
        );
    }
}

#[test]
fn an_adopted_backup_must_be_what_its_manifest_says() {
    let Some(newest) = newest_with("pg_basebackup") else { return };
    for postgres in majors().into_iter().filter(|postgres| postgres.major() <= newest.major()) {
        let repo = Repo::new();
        let server = Cluster::builder(&postgres).segment_size_mb(1).plain_archive().start();
        mark(&server, 1);
        let table = server.sql("select pg_relation_filepath('mark')");
        let odd_name = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(b"caf\xe9 \"notes\"");
        fs::write(server.data_dir().join(odd_name), "a name that is not UTF-8").unwrap();
        let base = PathBuf::from(repo.path("base"));
        let adopt = || repo.pgreel.run(["backup", "--adopt", &repo.path("base")]);
        let all = ["NONE", "SHA224", "SHA256", "SHA384", "SHA512", "CRC32C"];
        for algorithm in if postgres == newest { &all[..] } else { &all[5..] } {
            let _ = fs::remove_dir_all(&base);
            let flags = [
                "--checkpoint=fast",
                "--no-sync",
                "--write-recovery-conf",
                "--manifest-checksums",
                algorithm,
            ];
            server.command("pg_basebackup").arg("-D").arg(&base).args(flags).succeed();
            push_archive(&repo, &server);
            if *algorithm != "NONE" {
                flip(base.join("pg_xact/0000"), 8000);
                adopt().code(1).stderr_has("pg_xact/0000").stderr_has("checksum");
                flip(base.join("pg_xact/0000"), 8000);
            }
            adopt().success();
        }

        let listed = objects(&repo, "backups").len();
        let refused = |path: &str, harm: &dyn Fn(&Path), reason: &str| {
            let (file, before) = (base.join(path), fs::read(base.join(path)).ok());
            harm(&file);
            adopt().code(1).stderr_has(path).stderr_has(reason);
            before.map_or_else(|| fs::remove_file(&file), |content| fs::write(&file, content)).unwrap();
        };
        refused(&table, &|file| fs::remove_file(file).unwrap(), "is missing");
        refused(&table, &|file| fs::write(file, "").unwrap(), "has 0 bytes");
        refused(&format!("{table}.1"), &|file| fs::write(file, "x").unwrap(), "is not listed");
        refused("backup_label", &|file| flip(file, -30), "checksum");
        let edit = |file: &Path| {
            fs::write(file, fs::read_to_string(file).unwrap().replacen("8192", "8193", 1)).unwrap();
        };
        refused("backup_manifest", &edit, "its own checksum");
        refused("backup_manifest", &|file| fs::write(file, "{ \"Post").unwrap(), "cannot use");
        assert_eq!(objects(&repo, "backups").len(), listed);

        // A trip through a bucket loses empty folders, which the manifest does not list.
        for folder in ["pg_notify", "pg_tblspc", "pg_logical/snapshots"] {
            fs::remove_dir(base.join(folder)).unwrap();
        }
        let id = adopt().success().stdout.split(' ').nth(1).unwrap().to_owned();
        assert_eq!(marks(&repo.recover(&postgres, &["--backup", &id])), "1");
    }
}

#[test]
fn a_wrong_clock_on_the_client_reaches_neither_the_id_nor_the_time() {
    let faketime = tools::system_program("faketime", "faketime").unwrap();
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    let (data, base) = (server.data_dir().to_str().unwrap(), repo.path("base"));
    for source in [&[][..], &["--pgdata", data], &["--adopt", &base]] {
        for offset in ["+365d", "-365d", "+90"] {
            mark(&server, 1);
            let committed = Timestamp::now();
            mark(&server, 2);
            if source.contains(&"--adopt") {
                let _ = fs::remove_dir_all(&base);
                server.base_backup(base.as_ref(), &[]);
            }
            let mut backup = command(&faketime);
            backup
                .envs(server.client_env())
                .envs([("FAKETIME_DONT_FAKE_MONOTONIC", "1"), ("NO_FAKE_STAT", "1")]);
            backup.args(["-f", offset]).arg(repo.pgreel.path());
            backup.args(["backup", "--json", "--repo", &repo.path("repo")]).args(source);
            let info = backup.outcome().success().json();

            let second = SignedDuration::from_secs(1);
            let time: Timestamp = info["time"].as_str().unwrap().parse().unwrap();
            assert!((committed..Timestamp::now() + second).contains(&time), "{source:?} {offset}: {info}");
            let [earliest, latest] = [committed - second, Timestamp::now() + second].map(BackupId::new);
            let id: BackupId = info["id"].as_str().unwrap().parse().unwrap();
            assert!(!id.began_before(&earliest) && !latest.began_before(&id), "{source:?} {offset}: {id}");
        }
    }
}

#[test]
fn corrupt_pages_stay_counted_until_they_change() {
    let Some(postgres) = newest_with("pg_checksums") else { return };
    let repo = Repo::new();
    let mut server = repo.archiving(&postgres).set("autovacuum", "off").start();
    server.sql("create table t as select generate_series(1, 2000) n");
    let path = server.sql("select pg_relation_filepath('t')");
    server.stop();
    // In the rows, and in the page's LSN, which then lies beyond the backup.
    flip(server.data_dir().join(&path), 8192 + 5000);
    flip(server.data_dir().join(&path), 3 * 8192 + 2);
    server.start();
    let counted = |server: &Cluster| repo.pgreel.server(server).json(["backup"]);
    let first = counted(&server);
    assert_eq!(first["corrupt_blocks"], json!([{"path": path, "block": 1}, {"path": path, "block": 3}]));
    assert_eq!([&first["corrupt_pages"], &counted(&server)["corrupt_pages"]], [2, 2]);

    server.stop();
    server.command("pg_checksums").args(["--disable", "--no-sync", "-D"]).arg(server.data_dir()).succeed();
    // Even without checksums, the server would refuse a page whose header makes no sense.
    flip(server.data_dir().join(&path), 5 * 8192 + 11);
    server.start();
    assert_eq!([&counted(&server)["corrupt_pages"], &counted(&server)["corrupt_pages"]], [3, 3]);
    server.sql("truncate t; checkpoint");
    assert_eq!(counted(&server)["corrupt_pages"], 0);
}

#[test]
fn a_backup_records_the_exact_version_of_its_server() {
    for postgres in majors() {
        let repo = Repo::new();
        let server = repo.archiving(&postgres).start();
        let number: u32 = server.sql("show server_version_num").parse().unwrap();
        let version = format!("{}.{}", number / 10000, number % 10000);
        repo.backup(&server, &[]);
        repo.backup(&server, &["--pgdata", server.data_dir().to_str().unwrap()]);
        mark(&server, 1);
        server.sql("checkpoint");
        mark(&server, 2);
        server.archive_now();
        repo.pgreel.run(["merge"]).success();
        let backups = status(&repo)["backups"].as_array().unwrap().clone();
        assert_eq!(
            backups.iter().map(|info| &info["server_version"]).collect::<Vec<_>>(),
            [&json!(version); 3]
        );
    }
}
