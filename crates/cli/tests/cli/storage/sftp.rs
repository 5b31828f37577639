//! Repositories behind an OpenSSH server on loopback.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use pgreel_testkit::process::Signal;
use pgreel_testkit::{Cluster, Miniature, Pgreel, Receiver, Sshd, newest};

use super::conformance::conforms;
use crate::support::{binary, files_under, mark, marks};
use crate::tail::small_server;

fn client(pgreel: &Pgreel, sshd: &Sshd) -> Pgreel {
    pgreel.env("PGREEL_CONFIG", sshd.settings_file()).repo(sshd.url("/~/repo"))
}

#[test]
fn sftp_conforms_and_stores_what_a_directory_would() {
    let (pgreel, sshd) = (binary(), Sshd::start());
    let root = sshd.home().join("new/a b/~ü+%");
    conforms(&client(&pgreel, &sshd).repo(sshd.url(&root)));
    let miniature = Miniature::get();
    miniature.assert_fetches(&pgreel.repo(&root), miniature.segments.len() - 1);
    for path in files_under(&root) {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(!path.to_str().unwrap().contains(".staged"));
    }
}

#[test]
fn sftp_talks_to_no_host_whose_key_is_unknown_or_changed() {
    let (pgreel, sshd) = (binary(), Sshd::start());
    let pgreel = client(&pgreel, &sshd);
    for (identity, host_key, message) in [
        ("user", None, "Host key verification failed"),
        ("user", Some("stranger"), "HAS CHANGED"),
        ("stranger", Some("host"), "Permission denied"),
    ] {
        sshd.set_up_client(identity, host_key);
        pgreel.run(["init"]).code(1).stderr_has(message).stderr_has("known_hosts");
    }
    pgreel.run(["wal", "fetch", "00000002.history", "out"]).code(126);
    pgreel.env("PATH", sshd.home()).run(["init"]).code(1).stderr_has("cannot run ssh");
    assert!(!sshd.home().join("repo").exists());
    sshd.set_up_client("user", Some("host"));
    pgreel.run(["init"]).success();
    assert!(sshd.home().join("repo/pgreel-repository").exists());
}

#[test]
fn sftp_takes_no_unreadable_folder_for_an_empty_one() {
    let (pgreel, sshd, miniature) = (binary(), Sshd::start(), Miniature::get());
    let pgreel = client(&pgreel, &sshd);
    pgreel.run(["init"]).success();
    pgreel.run(miniature.push(0..1)).success();
    let segment =
        files_under(&sshd.home()).into_iter().find(|path| path.ends_with(miniature.name(0))).unwrap();
    let set_mode =
        |mode| fs::set_permissions(segment.parent().unwrap(), fs::Permissions::from_mode(mode)).unwrap();
    set_mode(0o400);
    let outcome = pgreel.run(["verify"]);
    set_mode(0o700);
    outcome.code(1).stderr_has("cannot list sftp://").stderr_has("Permission denied");
}

#[test]
fn sftp_outlasts_broken_connections_but_never_writes_under_an_unmounted_disk() {
    let (pgreel, sshd) = (binary(), Sshd::start());
    let (pgreel, root, away) = (client(&pgreel, &sshd), sshd.home().join("repo"), sshd.home().join("away"));
    pgreel.run(["init"]).success();
    let server = small_server().start();
    let mut receiver = Receiver::attach(&pgreel, &server);
    pgreel.server(&server).run(["backup"]).success();
    for value in 1..=2 {
        assert_ne!(sshd.hang_up(), 0);
        mark(&server, value);
        receiver.catch_up_with(&server);
    }
    assert!(!receiver.log().contains("warning"), "{}", receiver.log());

    fs::rename(&root, &away).and_then(|()| fs::create_dir(&root)).unwrap();
    mark(&server, 3);
    receiver.wait_for_log("the repository is no longer there");
    // This fails unless the directory is still empty.
    fs::rename(&away, &root).unwrap();
    receiver.catch_up_with(&server);
    receiver.stop(Signal::SIGTERM);

    let directory = sshd.home().join("restored");
    pgreel.run(["restore", "--replay", "postgres", directory.to_str().unwrap()]).success();
    let mut copy = Cluster::builder(&newest()).open(directory);
    copy.recover();
    assert_eq!(marks(&copy), "1,2,3");
}
