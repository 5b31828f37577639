//! The layouts that a restore brings back, and what `--delta` may destroy.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use pgreel_testkit::{Cluster, Run, command, newest};

use crate::support::{Repo, files_under, flip, flip_a_page, mark, marks};

/// With what links lead to.
fn contents(directory: impl AsRef<Path>) -> BTreeMap<PathBuf, Vec<u8>> {
    files_under(directory.as_ref()).into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

fn directory(server: &Cluster) -> String {
    server.data_dir().to_str().unwrap().to_owned()
}

/// A stopped server whose WAL is in `outside/wal`, and whose table `mark` is in `outside/space`. Row 2 came after the backup.
fn linked_server(repo: &Repo) -> Cluster {
    let mut server = repo.archiving(&newest()).create();
    fs::create_dir_all(repo.path("outside/space")).unwrap();
    command("mv").arg(server.wal_dir()).arg(repo.path("outside/wal")).succeed();
    symlink(repo.path("outside/wal"), server.data_dir().join("pg_wal")).unwrap();
    server.start();
    server.sql(format!(
        "create tablespace far location '{}'; create table mark (n int) tablespace far",
        repo.path("outside/space")
    ));
    mark(&server, 1);
    repo.backup(&server, &[]);
    mark(&server, 2);
    server.stop();
    server
}

#[test]
fn delta_follows_a_link_only_to_what_is_proven_its_own() {
    let repo = Repo::new();
    let mut server = linked_server(&repo);
    let (before, original) = (contents(server.data_dir()), directory(&server));
    let map = format!("--tablespace-map={}={}", repo.path("outside/space"), repo.path("own/space"));
    let waldir = format!("--waldir={}", repo.path("own/wal"));

    // Hard links are shared as well.
    let copy = server.dir().join("copy").to_str().unwrap().to_owned();
    command("cp").args(["-al", &original, &copy]).succeed();
    repo.pgreel.run(["restore", &copy, "--delta", "--immediate"]).code(1).stderr_has("uses too");
    fs::remove_file(format!("{copy}/postmaster.opts")).unwrap();
    repo.pgreel
        .run(["restore", &copy, "--delta", "--immediate", &waldir])
        .code(1)
        .stderr_has("space, and nothing proves");
    repo.pgreel
        .run(["restore", &copy, "--delta", "--immediate", &map])
        .code(1)
        .stderr_has("wal, and nothing proves");
    repo.pgreel.run(["restore", &copy, "--delta", &map, &waldir]).success();
    // Its new places are its own, but not those of a copy of it.
    repo.pgreel.run(["restore", &copy, "--delta", "--immediate"]).success();
    command("cp").args(["-a", &copy, &repo.path("second")]).succeed();
    repo.pgreel.run(["restore", &repo.path("second"), "--delta"]).code(1).stderr_has("nothing proves");
    let mut copy = Cluster::builder(server.postgres()).open(copy);
    copy.recover();
    assert_eq!(marks(&copy), "1");
    assert!(contents(server.data_dir()) == before);

    // The original needs no flag, and loses a tablespace that is younger than the target.
    server.start();
    fs::create_dir(repo.path("outside/late")).unwrap();
    let create = format!("create tablespace late location '{}'", repo.path("outside/late"));
    server.sql(&create);
    server.stop();
    repo.pgreel.run(["restore", &original, "--delta", "--immediate"]).success();
    server.recover();
    server.sql(&create);
    assert!(marks(&server) == "1" && server.data_dir().join("pg_wal").is_symlink());
}

#[test]
fn delta_keeps_the_settings_links_and_logs_of_the_directory() {
    let repo = Repo::new();
    let mut server = repo.archiving(&newest()).create();
    let data = server.data_dir().to_owned();
    fs::create_dir(data.join("conf.d")).unwrap();
    fs::write(data.join("conf.d/old.conf"), "temp_buffers = 3MB\n").unwrap();
    server.set("include_dir", "conf.d");
    server.start();
    mark(&server, 1);
    repo.backup(&server, &[]);
    server.sql("select pg_create_physical_replication_slot('replica')");
    server.sql("alter system set work_mem = '7MB'; alter system set synchronous_standby_names = 'replica'");
    server.stop();

    fs::remove_file(data.join("conf.d/old.conf")).unwrap();
    fs::rename(data.join("pg_hba.conf"), repo.path("hba.conf")).unwrap();
    fs::write(repo.path("site.conf"), "maintenance_work_mem = 11MB\nrecovery_target_xid = 5\n").unwrap();
    server.set("hba_file", repo.path("hba.conf"));
    server.set("include", repo.path("site.conf"));
    fs::create_dir(repo.path("logs")).unwrap();
    symlink(repo.path("logs"), data.join("log")).unwrap();
    let kept = ["log/incident.log", "notes.txt", "base/5/1259.saved", "pg_wal/README"];
    kept.iter().for_each(|name| fs::write(data.join(name), name).unwrap());
    for name in ["postgresql.auto.conf", "global/1262"] {
        fs::set_permissions(data.join(name), Permissions::from_mode(0o400)).unwrap();
    }

    let (before, args) =
        (contents(&data), ["restore", &directory(&server), "--delta", "--archive", "--immediate"]);
    let planned = repo.pgreel.json([&args[..], &["--dry-run"]].concat());
    assert!(contents(&data) == before);
    let changes = repo.pgreel.json(args)["changes"].take();
    assert!(
        planned["changes"] == changes && changes.to_string().contains("slot replica"),
        "{planned} {changes}"
    );
    server.recover();
    let names = ["work_mem", "temp_buffers", "maintenance_work_mem", "synchronous_standby_names", "hba_file"];
    assert_eq!(
        names.map(|name| server.sql(format!("show {name}"))),
        ["7MB", "8MB", "11MB", "replica", &repo.path("hba.conf")]
    );
    kept.iter().for_each(|name| assert_eq!(fs::read_to_string(data.join(name)).unwrap(), *name));
    assert!(
        data.join("log").is_symlink()
            && fs::read(data.join("postgresql.conf")).unwrap() == before[&data.join("postgresql.conf")]
    );
}

#[test]
fn delta_checks_everything_before_it_changes_anything() {
    let repo = Repo::new();
    let mut server = repo.archiving(&newest()).start();
    repo.backup(&server, &[]);
    let older = files_under(&repo.root());
    server.sql("create table t as select md5(g::text) from generate_series(1, 150000) g");
    repo.backup(&server, &[]);
    server.sql("drop table t");
    let segment = repo.object(&server.archive_now());
    server.stop();
    let before = contents(server.data_dir());
    let assert_refused = |reason: &str| {
        repo.pgreel.run(["restore", &directory(&server), "--delta"]).code(1).stderr_has(reason);
        assert!(contents(server.data_dir()) == before);
    };

    let folder = server.data_dir().join("base/5");
    fs::set_permissions(&folder, Permissions::from_mode(0o500)).unwrap();
    assert_refused("cannot write into");
    fs::set_permissions(&folder, Permissions::from_mode(0o700)).unwrap();
    flip(&segment, -30);
    assert_refused("was changed");
    flip(&segment, -30);
    // Most of the second backup is the table, which the directory no longer has.
    let mut packs = files_under(&repo.root());
    packs.retain(|path| path.to_str().unwrap().contains("/packs/") && !older.contains(path));
    let largest = packs.iter().max_by_key(|path| fs::metadata(path).unwrap().len()).unwrap();
    flip_a_page(largest);
    assert_refused("was changed");
}

#[test]
fn no_two_restores_share_a_directory_a_tablespace_or_wal() {
    let repo = Repo::new();
    let _server = linked_server(&repo);
    let [data, space, wal] = ["data", "space", "wal"].map(|name| repo.path(name));
    let map = format!("--tablespace-map={}={space}", repo.path("outside/space"));
    for place in [&data, &space, &wal] {
        fs::create_dir(place).unwrap();
        let other = File::open(place).unwrap();
        other.lock().unwrap();
        repo.pgreel
            .run(["restore", &data, "--delta", &map, "--waldir", &wal])
            .code(1)
            .stderr_has("another restore is at work");
    }

    let run =
        |name: &str| repo.pgreel.run(["restore", &repo.path(name), &map, "--waldir", &wal]).status.success();
    let succeeded = std::thread::scope(|scope| {
        ["one", "other"].map(|name| scope.spawn(move || run(name))).map(|restore| restore.join().unwrap())
    });
    assert!(succeeded[0] != succeeded[1]);
    let mut copy = Cluster::builder(&newest()).open(repo.path(if succeeded[0] { "one" } else { "other" }));
    copy.recover();
    assert_eq!(
        (marks(&copy), fs::read_link(copy.data_dir().join("pg_wal")).unwrap()),
        ("1,2".into(), wal.into())
    );
}

#[test]
fn volumes_inner_tablespaces_and_absent_certificates_come_back_to_a_server_that_starts() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut server = repo.archiving(&postgres).start();
    let data = directory(&server);
    fs::create_dir(format!("{data}/space")).unwrap();
    server.sql(format!("set client_min_messages = error; create tablespace near location '{data}/space'; create table mark (n int) tablespace near"));
    // As if the certificate and its key were links, which a backup leaves out.
    server.set("ssl", "y");
    mark(&server, 1);
    repo.backup(&server, &["--pgdata", &data]);
    mark(&server, 2);
    server.stop();

    ["mounted/pg_wal/lost+found", "mounted/space", "linked", "disk"]
        .iter()
        .for_each(|name| fs::create_dir_all(repo.path(name)).unwrap());
    symlink(repo.path("disk"), repo.path("linked/pg_wal")).unwrap();
    let assert_restores = |place: &str, args: &[&str]| {
        repo.pgreel.run([&["restore", place], args].concat()).success();
        let mut copy = Cluster::builder(&postgres).open(place);
        copy.recover();
        let location =
            copy.sql("select pg_tablespace_location(oid) from pg_tablespace where spcname = 'near'");
        assert_eq!([marks(&copy), location], ["1,2".into(), format!("{place}/space")]);
        copy.stop();
    };
    assert_restores(&repo.path("mounted"), &[]);
    assert_restores(&repo.path("linked"), &[]);
    assert_restores(&repo.path("linked"), &["--delta"]);
    assert!(Path::new(&repo.path("linked/pg_wal")).is_symlink());
    repo.pgreel
        .run(["restore", &repo.path("refused"), "--waldir", &repo.path("disk")])
        .code(1)
        .stderr_has("is not empty");
    fs::remove_dir_all(&data).unwrap();
    assert_restores(&data, &[]);
}

#[test]
fn a_plain_copy_in_the_originals_place_does_not_own_its_links() {
    let repo = Repo::new();
    let server = linked_server(&repo);
    let (original, moved) = (directory(&server), format!("{}.old", directory(&server)));
    let before = contents(repo.path("outside"));
    fs::rename(&original, &moved).unwrap();
    command("cp").args(["-r", &moved, &original]).succeed();
    repo.pgreel.run(["restore", &original, "--delta", "--immediate"]).code(1).stderr_has("nothing proves");
    assert!(contents(repo.path("outside")) == before);
}

#[test]
fn a_replacement_in_place_does_not_drop_the_commits_of_a_crash() {
    let repo = Repo::new();
    let mut server = repo.archiving(&newest()).start();
    repo.backup(&server, &[]);
    mark(&server, 1);
    server.kill();
    let restore = ["restore", &directory(&server), "--delta", "--archive"];
    let refusal = repo.pgreel.run([&restore[..], &["--json"]].concat()).code(1).json();
    let push = refusal["error"]["hint"].as_str().unwrap().split('`').nth(1).unwrap();
    repo.pgreel.run(push.split(' ').skip(1)).success();

    repo.pgreel.run(restore).success();
    server.recover();
    assert_eq!(marks(&server), "1");
    // A clean stop leaves no commit behind, and so nothing to warn of.
    server.stop();
    assert_eq!(repo.pgreel.json(restore)["warnings"], serde_json::json!([]));
}
