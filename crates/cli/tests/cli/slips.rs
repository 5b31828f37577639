//! What people type by habit or by mistake works or fails. It never succeeds at something else.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use pgreel_testkit::{Miniature, Run, file_names, newest};

use crate::support::{Repo, binary};

#[test]
fn a_server_is_named_as_for_psql() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    let socket = server.dir().to_str().unwrap();
    let backup = repo.pgreel.run(["backup", "-q", "-h", socket, "-p", "5432", "-U", "postgres"]).success();
    assert_eq!((backup.stdout.as_str(), backup.stderr.as_str()), ("", ""));
    repo.pgreel.run(["status", "--quiet"]).success().stdout_has("full");

    fs::write(repo.path("services"), "[far]\nhost=/nowhere\nport=1\nuser=nobody\n").unwrap();
    let flags = ["check", "--host", socket, "-p5432", "-Upostgres"];
    for elsewhere in ["postgresql://nobody@%2Fnowhere:1/postgres", "host=/nowhere port=1", "service=far"] {
        repo.pgreel
            .env("PGSERVICEFILE", repo.path("services"))
            .env("PGREEL_DBNAME", elsewhere)
            .run(flags)
            .success();
    }
    repo.pgreel.run(["check", "-d", "postgresql:///postgres", "-h", socket, "-U", "postgres"]).success();
    repo.pgreel.run(["check", "-d", "host=/nowhere", "-h", socket]).code(1).stderr_has("but -d gives");

    for help in
        [&["-h"][..], &["backup", "-h"], &["-h", "backup"], &["help", "backup"], &["wal", "dump", "-h"]]
    {
        repo.pgreel.run(help).success().stdout_has("Usage: pgreel");
    }
    for lost in
        [&["backup", "-h", "-p", "5432"][..], &["backup", "-U", "postgres", "-h"], &["backup", "-h", ""]]
    {
        repo.pgreel.run(lost).code(2);
    }
    repo.pgreel.run(["wal", "dump", "-p", "pg_wal"]).code(2).stderr_has("the server's port");
    for habit in ["info", "list"] {
        repo.pgreel.run([habit]).code(2).stderr_has("`pgreel status`");
    }
    assert_eq!(repo.pgreel.run(["backup", "--json", "--ful"]).code(2).json()["error"]["kind"], "refused");
}

#[test]
fn an_m_that_could_be_months_is_refused_wherever_it_comes_from() {
    let repo = Repo::new();
    for window in ["6m", "1M"] {
        fs::write(repo.path("pgreel.toml"), format!("window = '{window}'")).unwrap();
        repo.pgreel.run(["expire", "--window", window]).code(2).stderr_has("months or minutes");
        repo.pgreel.env("PGREEL_WINDOW", window).run(["expire"]).code(2).stderr_has("months or minutes");
        let in_file = repo.pgreel.env("PGREEL_CONFIG", repo.path("pgreel.toml"));
        in_file.run(["expire"]).code(1).stderr_has("months or minutes");
        in_file.run(["status"]).success();
    }
    for args in [
        &["restore", "x", "--time", "1 M ago"][..],
        &["wal", "events", "--from", "1M ago"],
        &["check", "--timeout", "1M"],
    ] {
        repo.pgreel.run(args).code(2).stderr_has("months or minutes");
    }
}

#[test]
fn a_mistyped_address_makes_no_directory() {
    let scratch = pgreel_testkit::scratch();
    for address in ["backup1:/srv/pgreel", "me@backup1:", "s3:/bucket/x", "s3:bucket", "s3//bucket"] {
        fs::write(scratch.path().join("pgreel.toml"), format!("repo = '{address}'")).unwrap();
        for args in [["--repo", address], ["--config", "pgreel.toml"]] {
            let refused = binary().command().current_dir(scratch.path()).arg("init").args(args).outcome();
            refused.code(1).stderr_has("the repository's address looks like");
        }
    }
    assert_eq!(file_names(scratch.path()), ["pgreel.toml"]);
}

#[test]
fn archiving_stops_only_for_a_setting_that_it_needs() {
    let (repo, miniature) = (Repo::new(), Miniature::get());
    let pgreel = repo.pgreel.env("PGREEL_CONFIG", repo.path("pgreel.toml"));
    let (push, segment) = (miniature.push(0..1), miniature.push(0..1).pop().unwrap());
    let serve = |pgreel: &pgreel_testkit::Pgreel| {
        let mut worker = pgreel.command();
        let mut worker =
            worker.args(["wal", "worker"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        writeln!(worker.stdin.take().unwrap(), "{}", std::path::Path::new(&segment).display()).unwrap();
        String::from_utf8(worker.wait_with_output().unwrap().stdout).unwrap()
    };

    for harmless in [
        &b"windw = '14 days'"[..],
        b"exclude = ['dumps',\n  '*.bak'\n\nrepo = 'outranked'",
        b"window = 14 days\njobs = 0",
        b"window = \"14 days\nkeep = 'many'",
        b"retention = 7\ncodec = 'gzip'\ncluster = '?'\ndbname = []",
        b"keep = 1\nkeep = 2\n# caf\xe9\n[storage]\nwindow = '1d'\nendpont = 'unused for a directory'",
    ] {
        fs::write(repo.path("pgreel.toml"), harmless).unwrap();
        let pgreel = pgreel.envs([("PGREEL_JOBS", "all"), ("PGREEL_CODEC", ""), ("PGREEL_KEPP", "1")]);
        pgreel.run(&push).success().stderr_has("goes on without it");
        miniature.assert_fetches(&pgreel, 0);
        assert!(serve(&pgreel).starts_with("ok "));
        pgreel.run(["expire"]).code(1);
    }
    fs::write(repo.path("pgreel.toml"), "windw = 1\ncodec = 'gzip'").unwrap();
    pgreel.run(["receive", "-d", "sslmode=bad"]).code(1).stderr_has("invalid sslmode");

    // Each of these would have made it refuse a repository that is not encrypted.
    for (vital, reason) in [
        ("keyfile = 'key'", "did you mean \"key_file\""),
        ("key_file = /etc/key", "line 1"),
        ("key_file\u{a0}= 'key'", "no-break space"),
        ("# Saved with CR alone\rkey_file = 'key'\r", "is not encrypted"),
        ("[storage]\nkey_file = 'key'", "move it above"),
        ("encryption_key = 'key'", "no setting"),
    ] {
        fs::write(repo.path("pgreel.toml"), vital).unwrap();
        pgreel.run(&push).code(1).stderr_has(reason);
        assert!(serve(&pgreel).starts_with("error "));
    }
    repo.pgreel.env("PGREEL_KEYFILE", "key").run(&push).code(1).stderr_has("did you mean PGREEL_KEY_FILE");

    let from_file = binary().env("PGREEL_CONFIG", repo.path("pgreel.toml"));
    fs::write(repo.path("pgreel.toml"), "repo = 'repo'").unwrap();
    from_file.env("PGREEL_REPOO", "other").run(&push).code(1).stderr_has("did you mean PGREEL_REPO");
    fs::write(repo.path("pgreel.toml"), "repo = 'repo'\nrepo = 'other'").unwrap();
    from_file.run(&push).code(1).stderr_has("line 2");
    fs::write(repo.path("pgreel.toml"), "exclude = ['dumps'\nrepo = 'repo'").unwrap();
    from_file.run(&push).success().stderr_has("line 1");
    let keys = [
        ("AWS_ACCESS_KEY_ID", "id"),
        ("AWS_SECRET_ACCESS_KEY", "secret"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:1"),
    ];
    for misplaced in ["[storage]\nkms_kye = 'mine'", "kms_key = 'mine'", "[storge]\nkms_key = 'mine'"] {
        fs::write(repo.path("pgreel.toml"), format!("repo = 's3://bucket'\n{misplaced}")).unwrap();
        from_file.envs(keys).run(&push).code(1).stderr_has("there is no setting");
    }
}

#[test]
fn a_stray_space_after_a_passphrase_is_named() {
    let repo = Repo::new();
    let pgreel = repo.pgreel.repo(repo.path("encrypted"));
    pgreel.env("PGREEL_PASSPHRASE", "open sesame").run(["init", "--encrypt"]).success();
    fs::write(repo.path("passphrase"), "open sesame \n").unwrap();
    pgreel
        .env("PGREEL_PASSPHRASE_FILE", repo.path("passphrase"))
        .run(["status"])
        .code(1)
        .stderr_has("white space");
}

#[test]
fn a_long_flag_with_one_dash_is_no_short_flag_with_a_value() {
    let repo = Repo::new();
    crate::policies::store_miniature(&repo.pgreel);
    for slip in ["-dry-run", "-dryrun", "-dry_run", "-dry", "-dry-rum", "-delta"] {
        repo.pgreel.run(["expire", "--keep", "1", slip]).code(2).stderr_has("could mean --");
    }
    assert_eq!(repo.pgreel.json(["expire", "--keep", "1", "-dshop"])["expired"].as_array().unwrap().len(), 3);
}
