//! One suite, for every kind of store.

use std::fs;

use pgreel_testkit::{Azurite, Fault, FaultyProxy, Gcs, Miniature, Minio, Pgreel, Run, scratch};

use super::Bucket;
use crate::support::binary;

pub(super) fn conforms(pgreel: &Pgreel) {
    let (miniature, dir) = (Miniature::get(), scratch());
    let (out, count) = (dir.path().join("out"), miniature.segments.len());
    let fetch = |name: &str| pgreel.command().args(["wal", "fetch", name]).arg(&out).outcome();
    fetch(miniature.name(0)).code(126).stderr_has("there is no repository");
    pgreel.run(["init"]).success();
    pgreel.run(["init"]).code(1).stderr_has("is a repository already");

    // A hole is no end of the archive, and an end is no error.
    pgreel.run(miniature.push(0..2)).success();
    pgreel.run(miniature.push(3..count)).success();
    fetch(miniature.name(2)).code(126).stderr_has(&format!("goes on with {}", miniature.name(count - 1)));
    fetch("0000000100000000000000F0").code(1);
    let pushed = pgreel.json(miniature.push(1..3));
    assert_eq!(
        [&pushed["files"][0]["outcome"], &pushed["files"][1]["outcome"]],
        ["already_stored", "stored"]
    );

    let mut other = fs::read(&miniature.segments[1]).unwrap();
    other[900_000] ^= 1;
    let rival = dir.path().join(miniature.name(1));
    fs::write(&rival, other).unwrap();
    pgreel.command().args(["wal", "push"]).arg(rival).outcome().code(1).stderr_has("with different content");
    (0..3).for_each(|segment| miniature.assert_fetches(pgreel, segment));

    let backups: Vec<_> =
        (0..3).map(|base| pgreel.json(["backup", "--adopt", &miniature.base(base)])).collect();
    assert_eq!(
        backups.iter().map(|backup| &backup["kind"]).collect::<Vec<_>>(),
        ["full", "incremental", "incremental"]
    );
    let id = |base: usize| backups[base]["id"].as_str().unwrap();
    (0..3).for_each(|base| miniature.assert_restores(pgreel, id(base), base));

    // The restored directories were never started, so they still hold their WAL.
    let expired = pgreel.json(["expire", "--keep", "1", "--reclaim"]);
    assert_eq!(expired["expired"], serde_json::json!([id(0), id(1)]));
    assert_eq!(expired["removed_segments"], miniature.needs[2].start);
    assert_ne!([&expired["removed_packs"], &expired["rewritten_packs"]], [0, 0]);
    assert_eq!(pgreel.json(["expire", "--keep", "1"])["freed_bytes"], 0);
    miniature.assert_restores(pgreel, id(2), 2);
    let verified = &pgreel.json(["verify"])["clusters"][0];
    assert_eq!([&verified["backups"], &verified["segments"]], [1, count - miniature.needs[2].start]);

    one_of_racing_writers_wins(pgreel);
}

fn one_of_racing_writers_wins(pgreel: &Pgreel) {
    let (dir, name) = (scratch(), "00000002.history");
    let content = |writer: usize| format!("1\t0/F000000\twriter {writer}\n");
    let push = |writer: usize| {
        let folder = dir.path().join(writer.to_string());
        fs::create_dir(&folder).and_then(|()| fs::write(folder.join(name), content(writer))).unwrap();
        pgreel.command().args(["wal", "push"]).arg(folder.join(name)).outcome()
    };
    let outcomes = std::thread::scope(|scope| {
        [0, 1, 2, 3, 4, 5]
            .map(|writer| scope.spawn(move || push(writer)))
            .map(|thread| thread.join().unwrap())
    });
    pgreel.command().args(["wal", "fetch", name]).arg(dir.path().join("out")).succeed();
    let stored = fs::read_to_string(dir.path().join("out")).unwrap();
    assert!((0..6).any(|writer| stored == content(writer)));
    for (writer, outcome) in outcomes.into_iter().enumerate() {
        match stored == content(writer) {
            true => outcome.success(),
            false => outcome.code(1).stderr_has("with different content"),
        };
    }
}

/// Listings come in pages of two, and every seventh request meets a fault that a retry gets past.
fn conforms_behind(proxy: &FaultyProxy, pgreel: &Pgreel) {
    let (mut faults, mut seen) = (Fault::TRANSIENT.into_iter().cycle(), 0);
    proxy.inject(move |request| {
        seen += 1;
        if seen % 7 == 0 { faults.next() } else { request.is_list().then_some(Fault::ShortList(2)) }
    });
    conforms(&pgreel.envs(proxy.env()).env("PGREEL_RETRY_SECONDS", "8"));
    let is_later_page = |target: &str| target.contains("continuation-token=") || target.contains("marker=");
    assert!(proxy.history().iter().any(|(request, _)| is_later_page(&request.target)));
}

#[test]
fn a_directory_conforms() {
    let (pgreel, dir) = (binary(), scratch());
    conforms(&pgreel.repo(dir.path().join("repo")));
}

#[test]
fn minio_conforms_and_names_a_missing_bucket() {
    let (pgreel, minio) = (binary(), Minio::start());
    conforms_behind(&FaultyProxy::start(&minio), &pgreel.repo(minio.url("a b/~ü+%")));
    let elsewhere = pgreel.envs(minio.env()).repo("s3://absent/repo");
    elsewhere.run(["init"]).code(1).stderr_has("s3://absent: the bucket does not exist");
    elsewhere
        .run(["wal", "fetch", "00000002.history", "out"])
        .code(126)
        .stderr_has("the bucket does not exist");
}

#[test]
fn azurite_conforms_with_each_kind_of_settings() {
    let (pgreel, azurite, dir) = (binary(), Azurite::start(), scratch());
    conforms_behind(&FaultyProxy::start_for_azure(&azurite), &pgreel.repo(azurite.url("repo")));
    pgreel
        .envs(azurite.env())
        .repo("az://absent")
        .run(["init"])
        .code(1)
        .stderr_has("the bucket does not exist");

    let (account, key, endpoint) = (Azurite::ACCOUNT, Azurite::KEY, azurite.endpoint());
    let open = |pgreel: &Pgreel| pgreel.repo(azurite.url("repo")).run(["init"]).code(1);
    let text = format!(
        "DefaultEndpointsProtocol=http;AccountName={account};AccountKey={key};BlobEndpoint={endpoint};"
    );
    open(&pgreel.env("AZURE_STORAGE_CONNECTION_STRING", text)).stderr_has("a repository already");
    let text = format!("[storage]\naccount = '{account}'\nendpoint = '{endpoint}'\naccount_key_file = 'key'");
    fs::write(dir.path().join("pgreel.toml"), text)
        .and_then(|()| fs::write(dir.path().join("key"), key))
        .unwrap();
    let from_file = pgreel.env("PGREEL_CONFIG", dir.path().join("pgreel.toml"));
    open(&from_file).stderr_has("a repository already");
    open(&from_file.env("AZURE_STORAGE_KEY", "d3Jvbmc="))
        .stderr_has("403")
        .stderr_has("check the credentials");
}

// The address comes from the account's file, since a set endpoint once hid that no request was taken for the store's.
#[test]
fn google_conforms_with_a_hyphen_in_the_buckets_name() {
    let (pgreel, gcs) = (binary(), Gcs::start());
    let proxy = FaultyProxy::start_for_google(&gcs);
    let pgreel = pgreel.envs(gcs.env(proxy.port()));
    conforms_behind(&proxy, &pgreel.repo(gcs.url("a b/~ü+%")));
    proxy.heal();
    pgreel.repo("gs://no_such.bucket/repo").run(["init"]).code(1).stderr_has("the bucket does not exist");
}

#[test]
fn a_throttled_deletion_is_repeated_though_azure_answers_202() {
    let (pgreel, azurite) = (binary(), Azurite::start());
    let proxy = FaultyProxy::start_for_azure(&azurite);
    let init = |prefix, seconds| {
        pgreel.envs(proxy.env()).env("PGREEL_RETRY_SECONDS", seconds).repo(azurite.url(prefix)).run(["init"])
    };
    proxy.script(|request| request.method == "POST", &[Fault::InsideBatch(503); 5]);
    init("first", "8").success();
    assert_eq!(proxy.faults_injected(), 5);
    proxy.inject(|_| Some(Fault::InsideBatch(503)));
    init("second", "0.1").code(1).stderr_has("answered 503 ServerBusy").stderr_has("Try again later");
    // Without the right to delete, only the probe stays behind.
    proxy.inject(|_| Some(Fault::InsideBatch(403)));
    init("second", "8").success();
}

#[test]
fn init_refuses_a_store_that_ignores_put_if_absent() {
    let bucket = Bucket::new();
    let pgreel = bucket.pgreel.repo(bucket.minio.url("careless"));
    bucket.proxy.inject(|_| Some(Fault::IgnoreCondition));
    pgreel.run(["init"]).code(1).stderr_has("supports conditional writes");
    // It has left nothing behind.
    bucket.proxy.heal();
    pgreel.run(["init"]).success();
}
