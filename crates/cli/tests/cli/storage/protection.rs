//! The set-up of docs/protection.md: a locked bucket, keys that cannot delete, and the way back after a loss.

use std::collections::BTreeSet;

use pgreel_testkit::process::Signal;
use pgreel_testkit::{
    Cluster, Fault, FaultyProxy, Miniature, Minio, Pgreel, Receiver, Run, newest, scratch, wait_until,
};

use super::Bucket;
use crate::support::{binary, mark, marks};
use crate::tail::small_server;

const PAGE: &str = include_str!("../../../../../docs/protection.md");

/// A repository in a locked bucket, and a program with the rights that the page gives the database host.
fn protected() -> (Bucket, Vec<(&'static str, String)>) {
    let (pgreel, minio) = (binary(), Minio::start_locked());
    let proxy = FaultyProxy::start(&minio);
    // AWS takes no object without a checksum into such a bucket. MinIO does.
    proxy.inject(|request| {
        (request.method == "PUT" && request.header("x-amz-checksum-sha256").is_none())
            .then_some(Fault::Status(400))
    });
    let pgreel = pgreel.repo(minio.url("repo")).envs(proxy.env());
    pgreel.run(["init"]).success();
    let policy = PAGE.split("```json").nth(1).unwrap().split("```").next().unwrap();
    let mut host = minio.env_limited_to(&policy.replace("BUCKET", Minio::BUCKET));
    host.retain(|(name, _)| *name != "AWS_ENDPOINT_URL");
    (Bucket { pgreel, proxy, minio, scratch: scratch() }, host)
}

fn keys_in(bucket: &Bucket) -> BTreeSet<String> {
    let listing = bucket.minio.curl("GET", "?list-type=2").succeed();
    listing.split("<Key>").skip(1).map(|rest| rest.split('<').next().unwrap().to_owned()).collect()
}

/// A moment after every change so far and before any later one, also for a store that counts in seconds.
fn moment() -> jiff::Timestamp {
    let next = jiff::Timestamp::now().as_second() + 1;
    wait_until("the second is over", || jiff::Timestamp::now().as_second() > next);
    jiff::Timestamp::from_second(next).unwrap()
}

#[track_caller]
fn quietly(pgreel: &Pgreel, args: &[&str]) {
    let outcome = pgreel.run(args).success();
    assert!(!outcome.stderr.contains("warning") && !outcome.stderr.contains("interrupted"), "{outcome}");
}

#[test]
fn keys_that_cannot_delete_work_quietly_and_hold_up_no_expire() {
    let (bucket, keys) = protected();
    let server = small_server().start();
    let host = bucket.pgreel.envs(keys).server(&server);
    let mut receiver = Receiver::attach(&host, &server);
    for value in 1..=2 {
        mark(&server, value);
        quietly(&host, &["backup"]);
        server.switch_wal();
    }
    receiver.catch_up_with(&server);
    let log = receiver.stop(Signal::SIGTERM);
    assert!(!log.contains("warning"), "{log}");
    quietly(&host, &["verify"]);
    host.run(["expire", "--keep", "1"]).code(1).stderr_has("403 AccessDenied");

    // Those processes are known to be dead here, which another host could not know. So look at the leases themselves.
    let leases = || keys_in(&bucket).into_iter().filter(|key| key.contains("/leases/")).collect::<Vec<_>>();
    assert_ne!(leases().len(), 0);
    for lease in leases() {
        let content = bucket.minio.curl("GET", &format!("/{lease}")).succeed();
        assert!(!content.contains("pid"), "{content}");
    }
    assert_eq!(bucket.pgreel.json(["expire", "--keep", "1"])["expired"].as_array().unwrap().len(), 1);
    assert_eq!(leases(), [""; 0]);
    quietly(&bucket.pgreel, &["verify"]);
}

#[test]
fn a_bucket_is_restored_as_of_a_moment_before_its_objects_were_lost() {
    let ((bucket, _), postgres) = (protected(), newest());
    let mut server = bucket.archiving(&postgres, &bucket.settings_file(""));
    bucket.pgreel.server(&server).run(["backup"]).success();
    mark(&server, 1);
    server.archive_now();
    let before = moment();
    mark(&server, 2);
    server.archive_now();
    server.stop();
    for (index, key) in keys_in(&bucket).iter().enumerate() {
        let mut request = bucket.minio.curl(["DELETE", "PUT"][index % 2], &format!("/{key}"));
        request.args(["--data-binary", "gone"]).succeed();
    }
    bucket.pgreel.run(["status"]).code(1);

    let as_of = binary().env("PGREEL_CONFIG", bucket.settings_file(&format!("as_of = {before}")));
    as_of.run(["verify"]).success();
    as_of.run(["expire", "--keep", "1"]).code(1).stderr_has("nothing can be changed");
    as_of.run(["sync", &bucket.path("rescued")]).success();
    let rescued = binary().repo(bucket.path("rescued")).json(["verify"]);
    assert_eq!(rescued["clusters"][0]["backups"], 1);
    as_of.run(["restore", "--replay", "postgres", &bucket.path("restored")]).success();
    let mut copy = Cluster::builder(&postgres).open(bucket.path("restored"));
    copy.recover();
    assert_eq!(marks(&copy), "1");
}

#[test]
fn the_past_has_neither_later_objects_nor_those_deleted_by_then() {
    let ((bucket, _), miniature) = (protected(), Miniature::get());
    bucket.pgreel.run(miniature.push(0..2)).success();
    let key =
        |segment| keys_in(&bucket).into_iter().find(|key| key.ends_with(miniature.name(segment))).unwrap();
    bucket.minio.curl("DELETE", &format!("/{}", key(0))).succeed();
    let before = moment();
    bucket.pgreel.run(miniature.push(2..3)).success();
    // More versions than a page of a listing holds, and the folder of a cluster that came later.
    let many = format!("http://127.0.0.1:{}/{}/{}", bucket.minio.port(), Minio::BUCKET, key(1));
    bucket
        .minio
        .curl("PUT", &format!("/{}", key(1)))
        .args(["--data-binary", "x"])
        .args(vec![many; 1001])
        .succeed();
    bucket.minio.curl("PUT", "/repo/clusters/7/wal/x").args(["--data-binary", "x"]).succeed();

    let with = |time: &str| binary().env("PGREEL_CONFIG", bucket.settings_file(&format!("as_of = '{time}'")));
    let as_of = with(&before.strftime("%F %T UTC").to_string());
    let fetch = |segment| as_of.run(["wal", "fetch", miniature.name(segment), &bucket.path("out")]);
    miniature.assert_fetches(&as_of, 1);
    assert!(!fetch(0).status.success());
    fetch(2).code(1);
    with("2001-01-01T00:00Z").run(["status"]).code(1).stderr_has("there is no repository");
    with("2001-01-01 00:00").run(["status"]).code(1).stderr_has("with its zone");
    with("2201-01-01T00:00Z").run(["status"]).code(1).stderr_has("is in the future");
    with("2001-01-01T00:00Z").repo(bucket.path("local")).run(["status"]).code(1).stderr_has("only for S3");
}

#[test]
fn a_bucket_without_versions_has_no_past_and_checksums_can_be_left_out() {
    let (bucket, miniature) = (Bucket::new(), Miniature::get());
    let with = |more| binary().env("PGREEL_CONFIG", bucket.settings_file(more));
    with("as_of = 2001-01-01T00:00:00Z").run(["status"]).code(1).stderr_has("keeps no versions");
    bucket.proxy.inject(|request| request.header("x-amz-checksum-sha256").map(|_| Fault::Status(501)));
    with("").run(miniature.push(0..1)).code(1).stderr_has("set checksum = false");
    with("checksum = false").run(miniature.push(0..1)).success();
}
