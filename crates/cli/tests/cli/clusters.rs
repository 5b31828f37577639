//! Which cluster a command means, in a repository that holds several.

use std::fs;
use std::net::TcpListener;

use pgreel_testkit::{Builder, Cluster, Postgres, Run, major_upgrade, majors, newest, newest_with};
use serde_json::{Value, json};

use crate::support::{Repo, flip, mark};

fn unrelated(postgres: &Postgres) -> Builder {
    Cluster::builder(postgres).own_system_id().segment_size_mb(1).set("archive_mode", "on")
}

/// Starts a server and points it at the repository. Returns what `setup` says.
fn protect(repo: &Repo, server: &mut Cluster, args: &[&str]) -> Value {
    server.start();
    let report = repo.pgreel.server(server).json([&["setup", "--no-module"], args].concat());
    server.reload();
    report
}

fn id(server: &Cluster) -> String {
    server.system_id().to_string()
}

/// The cluster that a restore would bring back, with no server in reach but one that `args` name.
fn chosen(repo: &Repo, args: &[&str]) -> Value {
    repo.pgreel.json([&["restore", &repo.path("new"), "--dry-run"], args].concat())["system_id"].clone()
}

fn assert_ambiguous(repo: &Repo) {
    repo.pgreel.run(["restore", &repo.path("new"), "--dry-run"]).code(1).stderr_has("2 live clusters");
}

fn current(repo: &Repo) -> Vec<bool> {
    let status = repo.pgreel.json(["status"]);
    status["clusters"].as_array().unwrap().iter().map(|it| it["current"] == true).collect()
}

#[test]
fn a_command_acts_on_the_cluster_that_it_reaches_and_never_guesses() {
    let repo = Repo::new();
    // The second is newer in every way, and still no successor.
    let (mut a, mut b) = (unrelated(&majors()[0]).create(), unrelated(&newest()).create());
    protect(&repo, &mut a, &["--name", "shop"]);
    let of_a = [1, 2].map(|n| (mark(&a, n), repo.backup(&a, &[])).1);
    let id_a = id(&a);

    b.start();
    let (socket_b, id_b) = (b.dir().to_str().unwrap().to_owned(), id(&b));
    repo.pgreel
        .run(["expire", "--keep", "1", "-h", &socket_b, "-U", "postgres"])
        .code(1)
        .stderr_has("holds no cluster");
    assert_eq!(repo.pgreel.server(&b).json(["restore", &repo.path("new"), "--dry-run"])["system_id"], id_a);
    repo.pgreel.server(&b).run(["setup", "--name", "Shop"]).code(1).stderr_has("is named Shop already");
    b.stop();
    assert_eq!(protect(&repo, &mut b, &["--name", "blog"])["other_live_clusters"], json!([id_a]));
    let of_b = [1, 2].map(|n| (mark(&b, n), repo.backup(&b, &[])).1);

    assert_eq!(current(&repo), [true, true]);
    repo.pgreel.run(["status"]).success().stdout_has(&format!("Cluster {id_a}, shop (PostgreSQL"));
    let sample = |metric: &str, id: &str, name: &str, value: u8| {
        format!("pgreel_{metric}{{system_id=\"{id}\",name=\"{name}\"}} {value}\n")
    };
    let metrics = || repo.pgreel.run(["status", "--prometheus"]).success();
    metrics()
        .stdout_has(&sample("cluster_current", &id_a, "shop", 1))
        .stdout_has(&sample("healthy", &id_b, "blog", 1));
    let refused = repo.pgreel.run(["--json", "expire", "--keep", "1"]).code(1).json();
    assert_eq!(refused["error"]["kind"], "ambiguous");
    let listed = refused["error"]["detail"].as_str().unwrap();
    assert!(
        listed.contains(&format!("{id_a} (shop)")) && listed.contains(&format!("{id_b} (blog)")),
        "{listed}"
    );
    assert_eq!(repo.pgreel.server(&a).json(["expire", "--keep", "1"])["expired"], json!([of_a[0]]));
    assert_eq!(chosen(&repo, &["-h", &socket_b, "-U", "postgres"]), id_b);
    assert_eq!(chosen(&repo, &["--cluster", "shop"]), id_a);
    let named = repo.pgreel.server(&a).env("PGREEL_CLUSTER", "blog");
    assert_eq!(named.json(["expire", "--keep", "1", "--dry-run"])["expired"], json!([of_b[0]]));
    let conninfo_b = b.conninfo();
    for command in [&["expire", "--keep", "1"][..], &["check"], &["setup"], &["backup"]] {
        let contradictory = [command, &["--cluster", "shop", "-d", &conninfo_b]].concat();
        repo.pgreel.run(contradictory).code(1).stderr_has(&format!("cluster {id_b}, not {id_a}"));
    }

    // A server that accepts a connection and then says nothing.
    let hung = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent =
        repo.pgreel.env("PGHOST", "127.0.0.1").env("PGPORT", hung.local_addr().unwrap().port().to_string());
    silent.run(["restore", &repo.path("new"), "--cluster", "shop", "--dry-run"]).success();
    hung.set_nonblocking(true).unwrap();
    assert!(hung.accept().is_err(), "no connection was needed");
    silent.run(["restore", &repo.path("new"), "--dry-run"]).code(1).stderr_has("did not answer");

    a.stop();
    let over_a = ["restore", a.data_dir().to_str().unwrap(), "--delta", "--dry-run"];
    assert_eq!(repo.pgreel.server(&b).json(over_a)["system_id"], id_a);
    let aside = a.dir().join("aside");
    fs::rename(a.data_dir(), &aside).unwrap();
    repo.pgreel
        .server(&b)
        .run(over_a)
        .code(1)
        .stderr_has(&format!("was the data directory of cluster {id_a}"));
    fs::rename(aside, a.data_dir()).unwrap();
    let standby = ["restore", &repo.path("new"), "--standby", "--cluster", "shop"];
    repo.pgreel.server(&b).run(standby).code(1).stderr_has(&format!("cluster {id_b}, not {id_a}"));

    repo.pgreel.run(["cluster", "retire", "shop"]).success();
    assert_eq!((chosen(&repo, &[]), current(&repo)), (json!(id_b), vec![false, true]));
    a.start();
    mark(&a, 3);
    a.archive_now();
    assert_ambiguous(&repo);

    // One settings file for both servers does not stop the archiving of either.
    fs::write(repo.path("shared.toml"), "cluster = 'blog'").unwrap();
    let segment = format!("pg_wal/{}", a.archive_now());
    let mut push = repo.pgreel.env("PGREEL_CONFIG", repo.path("shared.toml")).command();
    push.current_dir(a.data_dir()).args(["wal", "push", &segment]).succeed();

    flip(repo.root().join(format!("clusters/{id_b}/cluster")), -1);
    repo.backup(&a, &[]);
    repo.pgreel.run(["status"]).success().stdout_has(&format!("Cluster {id_b}, blog CANNOT BE READ"));
    metrics()
        .stdout_has(&sample("healthy", &id_a, "shop", 1))
        .stdout_has(&sample("healthy", &id_b, "blog", 0));
    assert_eq!(repo.pgreel.json(["status"])["unreadable_clusters"][0]["error"]["kind"], "damaged");
    repo.pgreel.server(&a).run(["expire", "--keep", "1"]).success();
    assert_eq!(chosen(&repo, &["--cluster", "shop"]), id_a);
    repo.pgreel.run(["restore", &repo.path("new")]).code(1).stderr_has("cluster is damaged");
    repo.pgreel.server(&b).run(["setup", "--no-module"]).success();
    assert_eq!(chosen(&repo, &["--cluster", "blog"]), id_b);
}

#[test]
fn a_successor_is_recognised_by_what_pg_upgrade_left_in_it() {
    let Some((from, to)) = major_upgrade() else { return };
    let repo = Repo::new();
    let mut old = unrelated(&from).create();
    protect(&repo, &mut old, &["--name", "shop"]);
    repo.backup(&old, &[]);
    // The last transaction to end is not the last to begin.
    let mut open = old.session();
    open.sql("begin; create table never ()");
    mark(&old, 1);
    (0..3).for_each(|_| drop(old.sql("select pg_create_restore_point('x'); select pg_switch_wal()")));
    drop(open);
    let old_id = id(&old);
    old.stop();

    let mut new = Cluster::builder(&to).own_system_id().segment_size_mb(1).create();
    let mut upgrade = to.command("pg_upgrade");
    upgrade.current_dir(new.dir()).arg("--no-sync").arg("-b").arg(from.bindir());
    upgrade.arg("-d").arg(old.data_dir()).arg("-D").arg(new.data_dir()).succeed();
    new.set("archive_mode", "on");
    let report = protect(&repo, &mut new, &[]);
    assert_eq!((&report["upgraded_from"], &report["name"]), (&json!(old_id), &json!("shop")));
    mark(&new, 2);
    repo.backup(&new, &[]);
    assert_eq!([chosen(&repo, &[]), chosen(&repo, &["--cluster", "shop"])], [id(&new), id(&new)]);
    assert_eq!(chosen(&repo, &["--cluster", &old_id]), old_id);

    // The first release stored no profiles.
    for cluster in [&old_id, &id(&new)] {
        fs::remove_file(repo.root().join(format!("clusters/{cluster}/profile"))).unwrap();
    }
    assert_eq!((chosen(&repo, &[]), current(&repo)), (json!(id(&new)), vec![false, true]));

    // The upgrade was a trial, and the old cluster goes on.
    old.start();
    assert_eq!(
        repo.pgreel.server(&old).json(["restore", &repo.path("new"), "--dry-run"])["system_id"],
        old_id
    );
    mark(&old, 3);
    old.archive_now();
    assert_ambiguous(&repo);
}

#[test]
fn setup_refuses_a_copy_until_its_original_has_ended() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut original = Cluster::builder(&postgres).segment_size_mb(1).set("archive_mode", "on").create();
    protect(&repo, &mut original, &[]);
    mark(&original, 1);
    repo.backup(&original, &[]);
    let setup = |server: &Cluster| repo.pgreel.server(server).run(["setup", "--no-module", "--replace"]);

    // A standby is no copy.
    setup(&original.standby()).success();
    let copy = repo.recover(&postgres, &[]);
    setup(&copy).code(1).stderr_has("original is still archiving").stderr_has("The original runs in");

    // As on another host, where only the archive can tell.
    let profile = repo.root().join(format!("clusters/{}/profile", id(&original)));
    fs::remove_file(profile).unwrap();
    original.sql("select pg_sleep(1.1)");
    mark(&original, 2);
    original.archive_now();
    setup(&copy).code(1).stderr_has("original is still archiving").stderr_has("timeline abandon 1");
    assert_eq!(
        copy.sql(
            "select count(*) from pg_file_settings where name = 'archive_mode' and setting = 'on' and applied"
        ),
        "0"
    );
    setup(&original).success();

    // A recovery to an earlier point leaves transactions behind on the old timeline, and is no copy either.
    original.stop();
    fs::remove_file(repo.root().join(format!("clusters/{}/profile", id(&copy)))).unwrap();
    let heir = repo.recover(&postgres, &["--immediate", "--archive"]);
    setup(&heir).success();
    mark(&heir, 3);
    heir.archive_now();
    setup(&copy).code(1).stderr_has("another server has archived timeline 2");
}

#[test]
fn check_notices_checksums_that_the_last_real_backup_lacks() {
    let Some(postgres) = newest_with("pg_checksums") else { return };
    let repo = Repo::new();
    let mut server = repo.archiving(&postgres).checksums(false).start();
    repo.backup(&server, &[]);
    let pgreel = repo.pgreel.server(&server);
    pgreel.run(["check"]).success();
    server.stop();
    server.command("pg_checksums").args(["--enable", "--no-sync"]).succeed();
    server.start();
    pgreel.run(["check"]).code(1).stderr_has("checksums were turned on");
    pgreel.run(["merge"]).success();
    pgreel.run(["check"]).code(1).stderr_has("checksums were turned on");
    repo.backup(&server, &[]);
    pgreel.run(["check"]).success();
}
