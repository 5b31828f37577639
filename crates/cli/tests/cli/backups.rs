//! Taking backups, and not listing those that failed.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use pgreel_repo::backup::Node;
use pgreel_testkit::process::Background;
use pgreel_testkit::{Cluster, majors, newest, wait_until};

use crate::support::{Repo, files_under, mark, marks};

fn count(repo: &Repo, folder: &str) -> usize {
    let is_object =
        |path: &&std::path::PathBuf| !path.file_name().unwrap().to_str().unwrap().starts_with('.');
    files_under(&repo.root())
        .iter()
        .filter(is_object)
        .filter(|path| path.parent().unwrap().ends_with(folder))
        .count()
}

#[test]
fn a_standby_with_tablespaces_is_backed_up_on_every_major() {
    for postgres in majors() {
        let repo = Repo::new();
        let primary = repo
            .archiving(&postgres)
            .set("archive_timeout", "1s")
            .set("allow_in_place_tablespaces", "on")
            .start();
        let standby = primary.standby();
        primary.sql("create tablespace inside location ''");
        primary.sql("create table t tablespace inside as select generate_series(1, 5000) n; checkpoint");
        mark(&primary, 1);
        standby.catch_up_with(&primary);
        assert_eq!(repo.pgreel.server(&standby).json(["backup"])["from_standby"], true);
        primary.sql("update t set n = -n; checkpoint");
        primary.archive_now();
        let digest = primary.digest();
        assert_eq!(marks(&repo.recover(&postgres, &["--immediate"])), "1");
        repo.recover(&postgres, &[]).assert_digest(&digest);
    }
}

#[test]
fn a_tablespace_with_a_long_path_is_backed_up_on_every_major() {
    for postgres in majors() {
        let repo = Repo::new();
        let (server, long) = (repo.archiving(&postgres).start(), repo.path(&"long".repeat(25)));
        fs::create_dir(&long).unwrap();
        server.sql(format!(
            "create tablespace far location '{long}'; create table t tablespace far as select 7 n"
        ));
        if postgres.major() == 15 {
            repo.pgreel.server(&server).run(["backup"]).code(1).stderr_has("--pgdata");
            repo.backup(&server, &["--pgdata", server.data_dir().to_str().unwrap()]);
        } else {
            repo.backup(&server, &[]);
        }
        let copy = repo.recover(&postgres, &["--tablespace-map", &format!("{long}={}", repo.path("near"))]);
        assert_eq!(copy.sql("table t"), "7");
    }
}

#[test]
fn a_backup_of_a_clone_is_refused_since_the_archived_wal_is_anothers() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut original = repo.archiving(&postgres).start();
    original.stop();
    let mut clone = Cluster::builder(&postgres).set("archive_mode", "off").copy_of(original.data_dir());
    original.start();
    for value in 1..=6 {
        mark(&original, value);
        original.archive_now();
    }
    clone.start();
    for source in [&[][..], &["--pgdata", clone.data_dir().to_str().unwrap()]] {
        repo.pgreel.server(&clone).run([&["backup"], source].concat()).code(1).stderr_has("is this a clone");
    }
    assert_eq!(count(&repo, "backups"), 0);
}

#[test]
fn a_plain_base_backup_is_adopted_once_its_wal_is_pushed() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = Cluster::builder(&postgres).segment_size_mb(1).plain_archive().start();
    mark(&server, 1);
    server.base_backup(repo.path("base").as_ref(), &[]);
    mark(&server, 2);
    server.archive_now();

    repo.pgreel
        .run(["backup", "--adopt", server.data_dir().to_str().unwrap()])
        .code(1)
        .stderr_has("no backup_label");
    repo.pgreel.run(["backup", "--adopt", &repo.path("base")]).code(1).stderr_has("which is not archived");
    repo.push(
        &files_under(&server.archive_dir()).iter().map(|path| path.display().to_string()).collect::<Vec<_>>(),
    )
    .success();
    repo.pgreel.run(["backup", "--adopt", &repo.path("base")]).success();
    assert_eq!(marks(&repo.recover(&postgres, &["--immediate"])), "1");
    assert_eq!(marks(&repo.recover(&postgres, &[])), "1,2");
}

#[test]
fn a_backup_that_failed_is_not_listed() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut server = repo.archiving(&postgres).start();
    mark(&server, 1);
    server.archive_now();
    let pgreel = repo.pgreel.server(&server);

    let packs = repo.object("cluster").with_file_name("packs");
    fs::create_dir(&packs).unwrap();
    fs::set_permissions(&packs, Permissions::from_mode(0o500)).unwrap();
    pgreel.run(["backup"]).code(1).stderr_has("Permission denied");
    fs::set_permissions(&packs, Permissions::from_mode(0o700)).unwrap();

    let streaming = "exists (select from pg_stat_progress_basebackup where backup_streamed > 0)";
    let killed = Background(pgreel.command().args(["backup", "--max-rate", "1MB"]).spawn().unwrap());
    server.wait_until(streaming);
    drop(killed);
    server.wait_until(&format!("not {streaming}"));
    let mut cut_off = Background(pgreel.command().args(["backup", "--max-rate", "8MB"]).spawn().unwrap());
    server.wait_until(streaming);
    server.sql("select pg_terminate_backend(pid) from pg_stat_progress_basebackup");
    assert_eq!(cut_off.0.wait().unwrap().code(), Some(1));

    // Now all the files get stored, but the WAL that they need does not.
    server.set("pgreel.repo", repo.path("nowhere"));
    server.restart();
    let before = count(&repo, "packs");
    let waiting = Background(pgreel.command().arg("backup").spawn().unwrap());
    wait_until("the files are stored", || count(&repo, "packs") > before);
    drop(waiting);
    pgreel.run(["backup", "--wal-timeout", "1s"]).code(1).stderr_has("was not archived within");
    assert_eq!(count(&repo, "backups"), 0);
    repo.pgreel.run(["restore", &repo.path("refused")]).code(1).stderr_has("no backup");

    server.set("pgreel.repo", repo.path("repo"));
    server.reload();
    repo.backup(&server, &[]);
    let copy = repo.recover(&postgres, &[]);
    copy.assert_same_data(&server.digest());
}

#[test]
fn large_files_come_back_whole_and_are_not_mixed_in_the_packs() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    // One ends with a piece, one with a page, and one inside a page.
    let files = [("large1", 34 << 20), ("large2", (33 << 20) + 8192), ("large3", (33 << 20) + 5)].map(
        |(name, len)| {
            let mut content = vec![0; len];
            for (number, page) in content.chunks_exact_mut(8192).enumerate() {
                page[..12].copy_from_slice(format!("{name}{number:06}").as_bytes());
            }
            fs::write(server.data_dir().join(name), &content).unwrap();
            (name, content)
        },
    );
    repo.backup(&server, &["--pgdata", server.data_dir().to_str().unwrap(), "--jobs", "4"]);

    let (cluster, mut places) = (repo.stored_cluster(), Vec::new());
    for entry in cluster.manifest(&cluster.backup_ids().unwrap()[0]).unwrap().entries {
        if let (Node::File { size, map }, true) = (&entry.node, entry.path.starts_with(b"large")) {
            places.extend(cluster.load_map(map, *size).unwrap().iter().map(|page| (page.address, *size)));
        }
    }
    places.sort();
    for pack in places.chunk_by(|(a, _), (b, _)| a.pack == b.pack) {
        assert!(pack.chunk_by(|(_, a), (_, b)| a == b).count() <= files.len());
    }
    let (copy, _) = repo.restore(&postgres, &[]);
    for (name, content) in files {
        assert!(fs::read(copy.data_dir().join(name)).unwrap() == content, "{name} differs");
    }
}
