//! Encrypted repositories, their passphrase and their key files.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use pgreel_testkit::{Cluster, Miniature, Minio, Pgreel, Run, copy_tree, newest, scratch};

use super::Bucket;
use crate::support::{Repo, binary, files_under, mark, marks};

const PASSPHRASE: &str = "correct horse, battery & stäple";

fn contents(root: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    files_under(root).into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

fn holds(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

/// Stores two backups with their WAL and a history file, and returns the first one's id.
fn fill(pgreel: &Pgreel, miniature: &Miniature) -> String {
    let dir = scratch();
    let history = dir.path().join("00000002.history");
    fs::write(&history, "1\t0/F000000\tQuixotic-Jazz\n").unwrap();
    pgreel.command().args(miniature.push(0..miniature.needs[0].end)).arg(history).succeed();
    let id = pgreel.json(["backup", "--adopt", &miniature.base(0)])["id"].as_str().unwrap().to_owned();
    // zstd stores a long run of noise as it is.
    let base = dir.path().join("base");
    copy_tree(miniature.base(0).as_ref(), &base);
    fs::write(base.join("noise"), Miniature::noise(400_000)).unwrap();
    pgreel.command().args(["backup", "--codec", "zstd", "--adopt"]).arg(base).succeed();
    id
}

#[test]
fn no_object_shows_its_content_and_only_the_right_secret_opens_them() {
    let (plain, miniature) = (Repo::new(), Miniature::get());
    let (root, key_file) = (PathBuf::from(plain.path("secret")), plain.path("key"));
    let bare = binary().repo(&root);
    let (by_key, by_passphrase) =
        (bare.env("PGREEL_KEY_FILE", &key_file), bare.env("PGREEL_PASSPHRASE", PASSPHRASE));
    by_key.env("PGREEL_PASSPHRASE", PASSPHRASE).run(["init", "--encrypt"]).success();
    fill(&plain.pgreel, &miniature);
    let id = fill(&by_key, &miniature);

    // Each of these shows in a plain repository: a file's bytes, archived text, a manifest and a registration.
    let (open, sealed) = (contents(&plain.root()), contents(&root));
    for telltale in [&Miniature::noise(200_016)[200_000..], b"Quixotic-Jazz", b"start_lsn", b"segment_size"] {
        assert!(open.values().any(|bytes| holds(bytes, telltale)), "{}", telltale.escape_ascii());
        assert!(!sealed.values().any(|bytes| holds(bytes, telltale)), "{}", telltale.escape_ascii());
    }
    // Nor does anything else, such as a summary: behind their prefixes, no two objects of one name have a word in common.
    for (path, bytes) in sealed.iter().filter(|(path, _)| !path.ends_with("pgreel-repository")) {
        let twin = open.get(&plain.root().join(path.strip_prefix(&root).unwrap()));
        let words: std::collections::HashSet<_> =
            twin.iter().flat_map(|twin| twin[32..].windows(8)).collect();
        assert!(!bytes[32..].windows(8).any(|word| words.contains(word)), "{}", path.display());
    }
    let key = fs::read_to_string(&key_file).unwrap();
    let digits = key.trim().rsplit(':').next().unwrap();
    assert!(
        !sealed.values().any(|bytes| holds(bytes, digits.as_bytes()) || holds(bytes, PASSPHRASE.as_bytes()))
    );

    let fetch = |pgreel: &Pgreel| pgreel.run(["wal", "fetch", miniature.name(0), &plain.path("out")]);
    fetch(&bare).code(126).stderr_has("is encrypted");
    fetch(&bare.env("PGREEL_PASSPHRASE", "guess")).code(126).stderr_has("wrong passphrase");
    fs::write(plain.path("other"), key.replace(digits, &"5".repeat(64))).unwrap();
    let by_wrong_key = bare.env("PGREEL_KEY_FILE", plain.path("other"));
    fetch(&by_wrong_key).code(126).stderr_has("wrong key");
    by_wrong_key.run(miniature.push(5..6)).code(1).stderr_has("wrong key");
    by_key.repo(plain.root()).run(miniature.push(5..6)).code(1).stderr_has("is not encrypted");

    by_passphrase.env("PGREEL_NEW_PASSPHRASE", "new").run(["passphrase", "change"]).success();
    let mut changed = contents(&root);
    assert!(changed.keys().eq(sealed.keys()));
    changed.retain(|path, bytes| sealed[path] != *bytes);
    assert_eq!(changed.into_keys().collect::<Vec<_>>(), [root.join("keyring")]);
    fetch(&by_passphrase).code(126).stderr_has("wrong passphrase");
    miniature.assert_restores(&by_key, &id, 0);

    bare.env("PGREEL_PASSPHRASE", "new").run(["key", "export", &plain.path("exported")]).success();
    assert_eq!(fs::read_to_string(plain.path("exported")).unwrap(), key);
    for path in [&key_file, &plain.path("exported")] {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o600);
    }
    by_key.run(["key", "export", &plain.path("other")]).code(1).stderr_has("exists");
}

#[test]
fn servers_need_only_files_and_no_secret_reaches_their_settings_or_logs() {
    let (bucket, postgres) = (Bucket::new(), newest());
    let storage =
        fs::read_to_string(bucket.settings_file("")).unwrap().replace("pgreel/repo", "pgreel/secret");
    let config = bucket.write("etc/pgreel.toml", &format!("key_file = 'keys/repository'\n{storage}"));
    let operator =
        binary().env("PGREEL_CONFIG", config).env("PGREEL_PASSPHRASE", PASSPHRASE).envs(bucket.proxy.env());
    operator.run(["init", "--encrypt"]).success();
    let mut server = Cluster::builder(&postgres).segment_size_mb(1).start();
    let operator = operator.server(&server);
    operator.run(["module", "install", &bucket.path("lib")]).success();
    assert_eq!(operator.json(["setup", "--module", &bucket.path("lib")])["module"], true);
    let keyring_reads =
        || bucket.proxy.history().iter().filter(|(request, _)| request.target.ends_with("/keyring")).count();

    let reads = keyring_reads();
    server.restart();
    operator.env("PGREEL_PASSPHRASE", "").run(["backup"]).success();
    mark(&server, 1);
    server.archive_now();
    assert_eq!(keyring_reads(), reads);

    operator.run(["restore", "--replay", "postgres", &bucket.path("restored")]).success();
    let mut copy = Cluster::builder(&postgres).set("hot_standby", "off").open(bucket.path("restored"));
    let (key_file, reads) = (bucket.path("etc/keys/repository"), keyring_reads());
    let key = fs::read_to_string(&key_file).unwrap();
    let digits = key.trim().rsplit(':').next().unwrap();
    let mut texts = Vec::from(
        ["postgresql.conf", "postgresql.auto.conf"]
            .map(|name| fs::read_to_string(copy.data_dir().join(name)).unwrap()),
    );
    // Other tools have taken a wrong key for the end of the archive.
    fs::write(&key_file, key.replace(digits, &"5".repeat(64))).unwrap();
    assert!(copy.try_recover().is_none() && copy.log().contains("wrong key"));
    fs::write(&key_file, &key).unwrap();
    copy.recover();
    assert_eq!((marks(&copy).as_str(), keyring_reads()), ("1", reads));

    texts.extend([server.log(), copy.log()]);
    for secret in [PASSPHRASE, digits, Minio::SECRET_KEY] {
        assert!(!texts.concat().contains(secret), "{secret}");
    }
}
