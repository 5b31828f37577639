//! Repositories of each format. They are never made anew: every release must read them as they are.
//!
//! Each holds one cluster of PostgreSQL 18 with 1 MB segments: a full backup after the row 1 of `mark`, an incremental one
//! after 2, a restore point and a dropped table after 3, a promotion, a synthetic backup after 4, and the row 5 in a
//! streamed tail only. Format 1 has pglz images. Format 2 has lz4 images, block indexes, and a bundle that `expire` made.

use std::fs;

use pgreel_testkit::{Run, command, scratch, with_major};

use crate::support::{Repo, binary, marks};

const PLAIN: &[u8] = include_bytes!("../fixtures/format-1-plain.tar");
const ENCRYPTED: &[u8] = include_bytes!("../fixtures/format-1-encrypted.tar");
const BUNDLED: &[u8] = include_bytes!("../fixtures/format-2-encrypted.tar");
/// It opens both encrypted ones.
const KEY: &[u8] = include_bytes!("../fixtures/format-1-encrypted.key");

fn unpack(archive: &[u8]) -> Repo {
    let (pgreel, scratch) = (binary(), scratch());
    let repo = Repo { pgreel: pgreel.repo(scratch.path().join("repo")), scratch };
    fs::create_dir(repo.root()).unwrap();
    fs::write(repo.path("repo.tar"), archive).unwrap();
    command("tar").args(["-xf", &repo.path("repo.tar"), "-C", &repo.path("repo")]).succeed();
    repo
}

fn assert_reads_back(repo: &Repo) {
    repo.pgreel.run(["verify"]).success();
    repo.pgreel.run(["wal", "events"]).success().stdout_has("dropped table public.gone");
    let status = repo.pgreel.json(["status"]);
    let backups = status["clusters"][0]["backups"].as_array().unwrap();
    assert_eq!(
        backups.iter().map(|backup| backup["kind"].clone()).collect::<Vec<_>>(),
        ["full", "incremental", "synthetic"]
    );
    assert_eq!(backups[0]["pinned"], true);

    with_major(18, |postgres| {
        for (backup, target, rows) in
            [(0, &["--immediate"][..], "1"), (1, &["--name", "three"], "1,2,3"), (2, &[], "1,2,3,4,5")]
        {
            let server = repo.recover(
                postgres,
                &[&["--backup", backups[backup]["id"].as_str().unwrap()], target].concat(),
            );
            assert_eq!(marks(&server), rows);
            assert_eq!(server.sql("select sum(g) from big"), if backup == 0 { "405450" } else { "396450" });
        }
    });
}

#[test]
fn a_plain_repository_of_format_1_reads_back() {
    assert_reads_back(&unpack(PLAIN));
}

fn assert_opens_and_reads_back(archive: &[u8]) {
    let mut repo = unpack(archive);
    repo.pgreel
        .env("PGREEL_PASSPHRASE", "frozen fixture")
        .run(["key", "export", &repo.path("key")])
        .success();
    assert_eq!(fs::read(repo.path("key")).unwrap(), KEY);
    repo.pgreel = repo.pgreel.env("PGREEL_KEY_FILE", repo.path("key"));
    assert_reads_back(&repo);
}

#[test]
fn an_encrypted_repository_of_format_1_opens_with_its_key_and_its_passphrase() {
    assert_opens_and_reads_back(ENCRYPTED);
}

#[test]
fn a_repository_of_format_2_reads_back() {
    assert_opens_and_reads_back(BUNDLED);
}

#[test]
fn old_wal_is_not_fresh_in_a_copy_that_was_just_made() {
    let repo = unpack(PLAIN);
    repo.pgreel.run(["sync", &repo.path("copy")]).success();
    let check = ["status", "--check", "--max-backup-age", "off", "--max-wal-age", "1m"];
    repo.pgreel.repo(repo.path("copy")).run(check).code(1).stdout_has("the last WAL is");
}
