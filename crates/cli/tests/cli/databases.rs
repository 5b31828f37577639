//! `restore --database`.

use std::path::Path;

use pgreel_testkit::{Cluster, Postgres, newest, test_each_major};

use crate::support::{Repo, files_under};

const NAMES: &str = "select string_agg(datname, ',' order by datname) from pg_database";

fn create(server: &Cluster, name: &str) {
    server.sql(format!("create database \"{name}\""));
    server.sql_in(name, format!("create table owner as select '{name}' as name"));
}

fn restore(repo: &Repo, server: &Cluster, args: &[&str]) -> Cluster {
    let bindir = server.postgres().bindir().to_str().unwrap().to_owned();
    repo.recover(server.postgres(), &[args, &["--bindir", &bindir]].concat())
}

fn point(server: &Cluster, name: &str) {
    server.sql(format!("select pg_create_restore_point('{name}')"));
    server.archive_now();
}

test_each_major!(only_the_named_databases_are_there);

fn only_the_named_databases_are_there(postgres: &Postgres) {
    let repo = Repo::new();
    let server = repo.archiving(postgres).set("max_prepared_transactions", 4).start();
    ["shop", "größe x", "other"].into_iter().for_each(|name| create(&server, name));
    server.sql("create role tenant; create table unwanted (); alter database other is_template true");
    server.sql_in("other", "alter table owner owner to tenant");
    server.sql_in("other", "set client_min_messages = error; create subscription feed connection '' publication p with (connect = false)");
    repo.backup(&server, &[]);
    create(&server, "later");
    for name in ["shop", "other"] {
        server.sql_in(name, format!("insert into owner values ('after'); begin; insert into owner values ('x'); prepare transaction '{name}'"));
    }
    let other = server.sql("select oid from pg_database where datname = 'other'");
    server.archive_now();

    let mut copy = restore(&repo, &server, &["--database", "shop", "--database", "größe x"]);
    assert_eq!(copy.sql(NAMES), "größe x,postgres,shop,template0,template1");
    assert_eq!(copy.sql_in("shop", "select name from owner"), "shop\nafter");
    assert_eq!(
        copy.sql("select gid from pg_prepared_xacts; select to_regclass('unwanted') is null"),
        "shop\nt"
    );
    assert!(!copy.data_dir().join("base").join(other).exists());
    copy.sql("drop role tenant; create database fresh");
    copy.sql_in("shop", "commit prepared 'shop'");
    copy.assert_intact();
    copy.assert_clean_log(&[]);

    assert_eq!(copy.sql("show archive_mode"), "off");
    let directory = &copy.data_dir().to_str().unwrap().to_owned();
    repo.pgreel.run(["restore", directory, "--activate"]).code(1).stderr_has("can never archive");
    copy.sql("alter system reset all");
    copy.restart();
    repo.pgreel
        .server(&copy)
        .run(["setup", "--no-module", "--replace"])
        .code(1)
        .stderr_has("can never archive");
    repo.pgreel
        .run(["wal", "push", &format!("{directory}/pg_wal/00000002.history")])
        .code(1)
        .stderr_has("can never archive");

    copy.stop();
    repo.pgreel.run(["restore", directory, "--delta"]).success();
    let in_wal = files_under(&copy.data_dir().join("pg_wal"));
    assert!(!in_wal.iter().any(|path| path.to_string_lossy().contains("set-aside")), "{in_wal:?}");
}

#[test]
fn the_others_are_dropped_whatever_the_settings_and_without_template1() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).set("track_commit_timestamp", "on").start();
    ["shop", "other", "gone"].into_iter().for_each(|name| create(&server, name));
    // Nothing looks at these rows again, so only their transactions' status says that they are gone.
    server.sql("alter database template1 is_template false; drop database template1; drop database gone");
    repo.backup(&server, &[]);
    server.archive_now();
    let bindir = server.postgres().bindir().to_str().unwrap();
    let args = ["--database", "shop", "--set", "shared_bufers=1GB", "--bindir", bindir];
    let gone = ["restore", &repo.fresh_directory(), "--database", "gone", "--bindir", bindir];
    repo.pgreel.run(gone).code(1).stderr_has("there is no database \"gone\"");
    let (mut copy, _) = repo.restore(server.postgres(), &args);
    let auto = copy.data_dir().join("postgresql.auto.conf");
    std::fs::write(&auto, std::fs::read_to_string(&auto).unwrap().replace("shared_bufers", "#")).unwrap();
    copy.start();
    assert_eq!(copy.sql(NAMES), "postgres,shop,template0");
    assert_eq!(copy.sql_in("shop", "select pg_xact_commit_timestamp(xmin) is not null from owner"), "t");
}

#[test]
fn a_name_means_the_database_that_has_it_at_the_target() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    ["blue", "green"].into_iter().for_each(|name| create(&server, name));
    repo.backup(&server, &[]);
    point(&server, "before");
    server.sql("alter database blue rename to old; alter database green rename to blue");
    point(&server, "swapped");
    server.sql_in("old", "update owner set name = 'changed'");
    server.sql("create database copied template old strategy file_copy; drop database old");
    point(&server, "copied");

    for (target, name, owner) in
        [("before", "blue", "blue"), ("swapped", "blue", "green"), ("copied", "copied", "changed")]
    {
        let copy = restore(&repo, &server, &["--name", target, "--database", name]);
        assert_eq!(copy.sql(NAMES), format!("{name},postgres,template0,template1"));
        assert_eq!(copy.sql_in(name, "select name from owner"), owner, "{name} at {target}");
    }

    let (directory, bindir) = (repo.fresh_directory(), server.postgres().bindir());
    let refuse = |args: &[&str]| {
        repo.pgreel
            .run(
                [&["restore", &directory, "--bindir", bindir.to_str().unwrap(), "--database"], args].concat(),
            )
            .code(1)
    };
    refuse(&["old"]).stderr_has("there is no database \"old\"").stderr_has("blue, copied, postgres");
    for flag in ["--archive", "--delta", "--standby"] {
        refuse(&["blue", flag]).stderr_has(&format!("cannot be given with {flag}"));
    }
    assert!(!Path::new(&directory).exists());
    refuse(&["green"]).stderr_has("there is no database \"green\"");
    assert!(!Path::new(&directory).join("global/pg_control").exists());
    repo.pgreel
        .run(["restore", &directory, "--bindir", bindir.to_str().unwrap(), "--database", "blue"])
        .success();
    refuse(&["blue"]).stderr_has("is not empty");
}
