//! Arrangements that work today and fail later.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use pgreel_testkit::process::Signal;
use pgreel_testkit::{Cluster, Receiver, file_names, newest};

use crate::support::{Repo, binary};

#[test]
fn a_repository_inside_the_cluster_is_refused_by_setup_and_left_out_of_backups() {
    let repo = Repo::new();
    let server = Cluster::builder(&newest()).segment_size_mb(1).set("archive_mode", "on").start();
    let (data, space) = (server.data_dir().to_str().unwrap(), repo.path("space"));
    fs::create_dir(&space).unwrap();
    server.sql(format!("create tablespace far location '{space}'"));
    let version = file_names(space.as_ref()).remove(0);
    fs::write(format!("{data}/own[1].txt"), "").unwrap();

    for root in [format!("{data}/own[1]"), format!("{space}/{version}/own[1]")] {
        let pgreel = binary().repo(&root).server(&server);
        pgreel.run(["init"]).success();
        pgreel.run(["setup", "--replace"]).code(1).stderr_has("which holds the server's data");
        server.set("archive_command", format!("{} --repo \"{root}\" wal push %p", pgreel.path().display()));
        server.reload();
        server.archive_now();
        for source in [&[][..], &["--pgdata", data]] {
            let report = pgreel.json([&["backup"], source].concat());
            assert!(report["warnings"].to_string().contains("is left out of the backup"), "{report}");
            let stored = pgreel_repo::Repository::open(&crate::support::options(root.as_ref())).unwrap();
            let id = report["id"].as_str().unwrap().parse().unwrap();
            let entries = stored.clusters().unwrap()[0].manifest(&id).unwrap().entries;
            let paths = entries.iter().map(|entry| String::from_utf8_lossy(&entry.path));
            assert_eq!(paths.filter(|path| path.contains("own[1]")).collect::<Vec<_>>(), ["own[1].txt"]);
        }
        server.set("archive_command", "true");
        server.reload();
        server.archive_now();
        fs::remove_dir_all(&root).unwrap();
    }
}

#[test]
fn a_slot_without_a_limit_and_a_standby_without_its_password_are_warned_of() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    let pgreel = repo.pgreel.server(&server);
    let receiver = Receiver::attach(&repo.pgreel, &server);
    assert!(!pgreel.run(["check"]).success().stderr.contains("slot"));
    assert!(receiver.stop(Signal::SIGTERM).contains("keeps WAL without limit"));
    server.wait_until("not exists (select from pg_replication_slots where active)");
    pgreel.run(["check"]).success().stderr_has("is inactive").stderr_has("sets no limit");

    repo.backup(&server, &[]);
    let passfile = repo.path("pgpass");
    let is_warned_of = |password: &str| {
        let pgreel = pgreel.env("PGPASSWORD", password).env("PGPASSFILE", &passfile);
        let report = pgreel.json(["restore", &repo.path("standby"), "--standby", "--dry-run"]);
        report["warnings"].to_string().contains("does not get the password")
    };
    assert!(is_warned_of("secret") && !is_warned_of(""));
    fs::write(&passfile, "*:*:replication:*:secret\n").unwrap();
    fs::set_permissions(&passfile, Permissions::from_mode(0o600)).unwrap();
    assert!(!is_warned_of("secret"));
}
