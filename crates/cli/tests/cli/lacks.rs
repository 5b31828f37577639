//! `restore` says what this host lacks, before it copies anything.

use std::path::Path;

use pgreel_testkit::newest;

use crate::support::Repo;

#[test]
fn what_the_host_lacks_is_said_first_and_stops_only_a_start() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).set("shared_preload_libraries", "plpgsql").start();
    let (directory, bindir) = (repo.path("copy"), postgres.bindir().to_str().unwrap());
    let restore = |args: &[&str]| {
        repo.pgreel.run([&["--json", "restore", &directory, "--archive", "--bindir", bindir], args].concat())
    };
    repo.backup(&server, &[]);
    assert_eq!(restore(&["--dry-run"]).success().json()["lacks"], serde_json::json!([]));

    // The original would find out at its next start.
    server.set("shared_preload_libraries", "plpgsql, \"$libdir/absent\"");
    repo.backup(&server, &[]);
    let sound = "--set=shared_preload_libraries=$libdir/plpgsql.so";
    for (args, lack, stops) in [
        (&[][..], "the library $libdir/absent, which shared_preload_libraries names", true),
        (
            &[sound, "--set=lc_monetary=xx_YY.UTF-8"],
            "asks for: invalid value for parameter \"lc_monetary\"",
            true,
        ),
        (&[sound, "--set=unix_socket_directories=/absent"], "/absent, which the server needs", true),
        (&[sound, "--set=huge_pages=on", "--set=shared_buffers=7TB"], "huge pages", true),
        (&[sound, "--set=shared_buffers=7TB"], "memory: shared_buffers is 7340032 MB", false),
        (&[sound, "--set=archive_library=/absent/pgreel"], "the library /absent/pgreel", false),
    ] {
        let report = restore(&[args, &["--dry-run"]].concat()).success().stderr_has(lack).json();
        let lacks = report["lacks"].as_array().unwrap();
        assert!(lacks.len() == 1 && lacks[0].as_str().unwrap().contains(lack), "{report}");
        if stops {
            restore(&[args, &["--start"]].concat()).code(1).stderr_has(lack);
            assert!(!Path::new(&directory).exists());
        } else {
            restore(&[args, &["--start", "--dry-run"]].concat()).success();
        }
    }
    let said = repo.pgreel.run(["restore", &directory, "--bindir", bindir]).success();
    said.stdout_has("this host lacks the library").stdout_has(&format!("Next: {bindir}/pg_ctl start -D"));
}
