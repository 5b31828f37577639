//! Settings as people write them, and paths that must stay text.

use std::fs;

use pgreel_testkit::{Cluster, Opened, newest};

use crate::support::{Repo, binary, mark, marks};

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let repo = Repo::new();
    fs::write(repo.path("pgreel.toml"), "\u{feff}# Saved on Windows\r\nrepo = 'from file'\r\njobs = 2\r\n")
        .unwrap();
    let pgreel = binary().env("PGREEL_CONFIG", repo.path("pgreel.toml"));
    assert_eq!(pgreel.json(["init"])["repository"], repo.path("from file"));
    let pgreel = pgreel.repo(repo.path("from variable"));
    assert_eq!(pgreel.json(["init"])["repository"], repo.path("from variable"));
    assert_eq!(
        pgreel.json(["init", "--repo", &repo.path("from flag")])["repository"],
        repo.path("from flag")
    );
    pgreel.run(["init"]).code(1).stderr_has("is a repository already");
    pgreel.run(["init", "--repo", &repo.path("")]).code(1).stderr_has("is not empty");
}

#[test]
fn a_mistake_in_the_settings_is_named() {
    let repo = Repo::new();
    for (content, reason) in [
        (
            &b"jobs = 1\nrepoo = 'x'\n"[..],
            "line 2: there is no setting \"repoo\"\n  hint: did you mean \"repo\"?",
        ),
        (b"dbname = password=hunter2\n", "line 1"),
        (b"codec = 'gzip'\n", "expected `pgreel` or `zstd`"),
        (b"r\0e\0p\0o\0", "not UTF-8"),
        (b"key_file = \"caf\xe9\"", "not UTF-8"),
    ] {
        fs::write(repo.path("bad.toml"), content).unwrap();
        let refused =
            repo.pgreel.run(["backup", "--config", &repo.path("bad.toml")]).code(1).stderr_has(reason);
        assert!(!refused.stderr.contains("hunter2"));
    }
    repo.pgreel.run(["backup", "-d", "password=hunter2"]).code(1).stderr_has("visible to every user");
    binary()
        .env("XDG_CONFIG_HOME", repo.path(""))
        .run(["init", "--repo", "ftp://x/y"])
        .code(1)
        .stderr_has("cannot be at ftp://");
}

#[test]
fn a_closed_pipe_is_not_a_crash() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = binary().command().args(["completions", "bash"]).stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}

#[test]
fn an_awkward_path_stays_text_in_the_commands_that_servers_run() {
    let (repo, postgres) = (Repo::new(), newest());
    let pgreel = repo.pgreel.repo(repo.path("it's \"100%f\" $(exit 9) \\ ü"));
    pgreel.run(["init"]).success();
    let server = Cluster::builder(&postgres).segment_size_mb(1).set("archive_mode", "on").start();
    let pgreel = pgreel.server(&server);
    pgreel.run(["setup", "--no-module"]).success();
    pgreel.run(["backup"]).success();
    mark(&server, 1);
    server.archive_now();
    pgreel.run(["restore", &repo.path("copy")]).success();
    let mut copy = Cluster::builder(&postgres).open(repo.path("copy"));
    copy.recover();
    assert_eq!(marks(&copy), "1");
}

#[test]
fn a_lasting_flag_can_be_a_setting_which_the_flag_outranks() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    let pgreel = repo.pgreel.server(&server).env("PGREEL_CONFIG", repo.path("pgreel.toml"));
    let with = |settings: &str, args: &[&str]| {
        let bindir = format!("bindir = '{}'\n", postgres.bindir().display());
        fs::write(repo.path("pgreel.toml"), bindir + settings).unwrap();
        pgreel.run(args)
    };

    with("pgdata = 'elsewhere'", &["backup"]).code(1).stderr_has(&repo.path("elsewhere"));
    with("pgdata = 'elsewhere'", &["backup", "--stream"]).success();
    let standby = server.standby();
    let socket = standby.dir().to_str().unwrap();
    assert_eq!(
        with("if_primary = 'on'", &["backup", "--json", "-h", socket]).success().json()["skipped"],
        true
    );
    with("if_primary = true\npgdata = 'x'", &["backup", "--if-primary=false", "-h", socket]).code(1);
    with("slot = 'Not a slot'", &["receive"]).code(1).stderr_has("Not a slot");
    with("synchronous = 'maybe'", &["receive"]).code(1).stderr_has("expected true or false");

    let xid = mark(&server, 1);
    server.archive_now();
    let restore = ["restore", &repo.path("copy"), "--xid", &xid, "--dry-run", "--json"];
    assert!(with("replay = 'Postgres'", &restore).success().json()["sealed_timeline"].is_null());
    let natively = [&restore[..], &["--replay", "native"]].concat();
    assert_eq!(with("replay = 'postgres'", &natively).success().json()["sealed_timeline"], 2);

    fs::create_dir(repo.path("room")).unwrap();
    let sql = format!("select current_setting('data_directory') like '{}/%'", repo.path("room"));
    fs::write(repo.path("check.sql"), sql).unwrap();
    let drill =
        "scratch = 'room'\nsql_file = 'check.sql'\ncompare = true\ncheckpoints = 1\nmemory = '256 MB'";
    with(drill, &["drill"]).success();
    assert_eq!(pgreel.json(["status"])["clusters"][0]["last_drill"]["compared"], true);
    with(drill, &["drill", "--compare=false", "--scratch", &repo.path("")]).code(1);

    with("open_set = ['work_mem=7MB', 'lock_timeout = 1s', 'seq_page_cost=2']", &["status"]).success();
    let opened = Opened::start(&pgreel, &postgres, &["--set", "seq_page_cost=3"]);
    assert_eq!(opened.sql("show work_mem; show seq_page_cost"), "7MB\n3");
    with("idle = '1s'", &["open", "--serve"]).success().stderr_has("has been connected for 1s");

    server.set("archive_library", "");
    server.set("archive_command", "sleep 3600");
    server.reload();
    with("check_timeout = '1s'", &["check"]).code(1).stderr_has("within 1 s");
    with("wal_timeout = '1s'", &["backup"]).code(1).stderr_has("1 s");
}
