//! Naming a copy, and the places that are none.

use std::fs;

use pgreel_testkit::{FaultyProxy, Minio};

use super::{Two, backups, status};
use crate::support::{Repo, binary};

#[test]
fn a_named_repository_has_its_own_store_keys_and_retention() {
    let (two, minio) = (Two::new(), Minio::start());
    let (repo, decoy) = (&two.repo, FaultyProxy::start(&minio));
    let ids = [0, 1, 2].map(|base| two.add(base));
    fs::write(repo.path("id"), Minio::ACCESS_KEY)
        .and_then(|()| fs::write(repo.path("secret"), Minio::SECRET_KEY))
        .unwrap();
    let settings = format!(
        "repo = 'repo'\nkeep = 1\n[repos.offsite]\nrepo = '{}'\nkeep = 2\n[repos.offsite.storage]\n\
         endpoint = 'http://127.0.0.1:{}'\naccess_key_id_file = 'id'\nsecret_access_key_file = 'secret'\n\
         [repos.near]\nrepo = 'near'\n",
        minio.url("copy"),
        minio.port()
    );
    let config = repo.path("pgreel.toml");
    fs::write(&config, &settings).unwrap();
    // These are meant for some other store.
    let pgreel =
        binary().env("PGREEL_CONFIG", &config).envs(decoy.env()).env("AWS_SECRET_ACCESS_KEY", "wrong");

    pgreel.run(["sync", "ofsite"]).code(1).stderr_has("no repository named ofsite");
    pgreel.run(["sync", "offsite"]).success();
    pgreel.run(["sync", "near"]).success();
    pgreel
        .env("PGREEL_KEEP", "1")
        .run(["--repo", "offsite", "expire"])
        .code(1)
        .stderr_has("its own retention");
    pgreel.run(["--repo", "near", "expire"]).code(1).stderr_has("nothing says what to keep");
    let unnamed = repo.path("unnamed");
    pgreel.run(["sync", &unnamed]).success();
    pgreel.run(["--repo", &unnamed, "expire"]).code(1).stderr_has("may be meant for its original");
    pgreel.run(["sync", &unnamed, "--forget"]).success();
    pgreel.run(["--repo", "offsite", "expire"]).success();
    pgreel.run(["expire"]).success();
    assert_eq!(backups(&pgreel), ids[2..]);
    // A restored server is given the address.
    assert_eq!(backups(&pgreel.repo(minio.url("copy"))), ids[1..]);
    two.miniature.assert_restores(&pgreel.repo("offsite"), &ids[1], 1);
    assert_eq!(status(&pgreel)["copies"].as_array().unwrap().len(), 2);
    assert!(decoy.history().is_empty());

    let (good, bad) = ("keep = 2\n", ["key_file = 'x'\n", "repo = oops\n", "regoin = 'x'\n"]);
    for mistake in bad {
        fs::write(&config, settings.replace(good, mistake)).unwrap();
        pgreel.run(["sync", "offsite"]).code(1).stderr_has("line 5");
        pgreel.run(two.miniature.push(0..1)).success().stderr_has("line 5");
    }
}

#[test]
fn only_an_empty_place_or_a_copy_is_taken_and_a_vanished_one_is_not_made_anew() {
    let two = Two::new();
    let pgreel = &two.repo.pgreel;
    two.add(0);
    let refused = |place: &str, text| _ = pgreel.run(["sync", place]).code(1).stderr_has(text);
    refused(&two.repo.path("repo"), "are one repository");
    std::os::unix::fs::symlink(two.repo.root(), two.repo.path("link")).unwrap();
    refused(&two.repo.path("link"), "are one repository");
    refused(&two.repo.path("link/copy"), "lies in the repository itself");
    refused(&two.repo.path(""), "is not empty");

    pgreel.run(["sync", &two.repo.path("repo/../copy")]).success();
    two.sync();
    assert_eq!(status(pgreel)["copies"].as_array().unwrap().len(), 1);
    fs::rename(&two.place, two.repo.path("unmounted")).unwrap();
    refused(&two.place, "is its disk mounted?");
    pgreel.run(["sync", &two.place, "--forget"]).success();
    assert_eq!(status(pgreel)["copies"], serde_json::json!([]));
    pgreel.run(["sync", &two.place, "--forget"]).code(1);
    assert_eq!(two.sync()["backups"].as_array().unwrap().len(), 1);
}

#[test]
fn an_encrypted_copy_opens_with_the_same_key_and_passphrase() {
    let plain = Repo::new();
    let mut two = Two::new();
    two.repo.pgreel = two.repo.pgreel.repo(two.repo.path("secret"));
    let pgreel = &two.repo.pgreel;
    pgreel.env("PGREEL_PASSPHRASE", "open sesame").run(["init", "--encrypt"]).success();
    let id = two.add(0);
    pgreel.run(["sync", &plain.path("repo")]).code(1).stderr_has("does not have the key");

    // As a run leaves it that dies while it makes the copy.
    fs::create_dir(&two.place).unwrap();
    fs::copy(two.repo.path("secret/keyring"), two.repo.path("copy/keyring")).unwrap();
    two.sync();
    two.miniature.assert_restores(&two.copy, &id, 0);
    let elsewhere = binary().repo(&two.place);
    elsewhere.run(["status"]).code(1).stderr_has("is encrypted");
    elsewhere.env("PGREEL_PASSPHRASE", "open sesame").run(["verify"]).success();

    // Whoever changes the passphrase forgets the old one. Yet the change may be a stranger's.
    let opens = |passphrase| elsewhere.env("PGREEL_PASSPHRASE", passphrase).run(["verify"]);
    pgreel.env("PGREEL_NEW_PASSPHRASE", "second").run(["passphrase", "change"]).success();
    opens("second").code(1).stderr_has("wrong passphrase");
    pgreel.run(["sync", &two.place]).success().stderr_has("new passphrase");
    opens("second").success();
    opens("open sesame").success();
    two.copy.env("PGREEL_NEW_PASSPHRASE", "third").run(["passphrase", "change"]).success();
    opens("second").code(1);
}

#[test]
fn an_original_becomes_a_copy_only_when_that_is_said() {
    let two = Two::new();
    let (pgreel, first) = (&two.repo.pgreel, two.repo.path("repo"));
    let ids = [0, 1].map(|base| two.add(base));
    // An empty repository serves as well as an empty place.
    two.copy.run(["init"]).success();
    two.sync();
    pgreel.run(["expire", "--keep", "1"]).success();
    two.copy.run(["sync", &first]).code(1).stderr_has("are the two swapped?");
    assert_eq!(backups(pgreel), ids[1..]);

    let other = Repo::new();
    other.pgreel.run(["verify", "--mend-from", &first]).code(1).stderr_has("has no cluster of");
    other.pgreel.run(two.miniature.push(0..1)).success();
    pgreel.run(["sync", &other.path("repo")]).code(1).stderr_has("is a repository in use");

    two.copy.run(["sync", &first, "--as-copy"]).success();
    two.copy.run(["sync", &first]).success();
    pgreel.run(["sync", &two.place]).code(1).stderr_has("are the two swapped?");
    two.miniature.assert_restores(pgreel, &ids[0], 0);
    pgreel.run(["verify"]).success();
    assert_eq!(status(pgreel)["copies"], serde_json::json!([]));
    assert!(status(&two.copy)["last_sync"].is_null());
}
