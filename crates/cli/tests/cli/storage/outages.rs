//! A store that fails must neither lose WAL nor look like the end of the archive.

use std::fs;
use std::time::Duration;

use pgreel_testkit::{Cluster, Fault, Miniature, Request, Run, newest};

use super::Bucket;
use crate::support::{Repo, binary, files_under, mark, marks};

fn is_wal_upload(request: &Request) -> bool {
    request.method == "PUT" && request.target.contains("/wal/")
}

// Other tools have stored an empty object on a retry, and have taken a 200 with an error in it for success.
#[test]
fn an_upload_is_repeated_in_full_until_the_store_has_really_taken_it() {
    let (bucket, miniature) = (Bucket::new(), Miniature::get());
    let scripts: [&[Fault]; 5] = [
        &[Fault::DropRequest],
        &[Fault::LoseReply],
        &[Fault::FalseSuccess, Fault::FalseSuccess],
        &[Fault::Status(409), Fault::WebPage(200)],
        &[Fault::Status(503), Fault::Status(429), Fault::Status(503), Fault::Status(500)],
    ];
    for (segment, faults) in scripts.into_iter().enumerate() {
        bucket.proxy.script(is_wal_upload, faults);
        assert_eq!(bucket.pgreel.json(miniature.push(segment..segment + 1))["files"][0]["outcome"], "stored");
        let mut uploads = bucket.proxy.history();
        uploads.retain(|(request, _)| {
            is_wal_upload(request) && request.target.ends_with(miniature.name(segment))
        });
        assert_eq!(uploads.len(), faults.len() + 1);
        assert!(uploads.iter().all(|(request, _)| request.body_len == uploads[0].0.body_len));
        miniature.assert_fetches(&bucket.pgreel, segment);
    }

    for (fault, message) in [
        (Fault::FalseSuccess, "answered 200 InternalError"),
        (Fault::Status(429), "answered 429 SlowDown"),
        (Fault::Status(409), "answered 409"),
        (Fault::DropRequest, "the connection to 127.0.0.1"),
    ] {
        bucket.proxy.inject(move |request| is_wal_upload(request).then_some(fault));
        let failed = bucket.impatient().run(miniature.push(5..6)).code(1).stderr_has(message);
        assert!(failed.stderr.lines().count() == 2 && failed.stderr.contains("\n  hint: "), "{failed}");
    }
}

#[test]
fn a_write_that_fails_in_mid_file_leaves_no_object() {
    let (repo, miniature) = (Repo::new(), Miniature::get());
    repo.pgreel.run(miniature.push(1..2)).success();
    // An index is small enough to get through, and counts only beside the segment whose hash it bears.
    let objects = || {
        let mut files = files_under(&repo.root());
        files.retain(|path| path.extension().is_none_or(|extension| extension != "index"));
        files
    };
    let before = objects();
    repo.pgreel
        .with_file_limit(2, true)
        .args(miniature.push(0..1))
        .outcome()
        .code(1)
        .stderr_has("File too large");
    assert_eq!(objects(), before);
    assert_eq!(
        repo.pgreel.with_file_limit(2, false).args(miniature.push(0..1)).outcome().status.code(),
        None
    );
    assert_eq!(repo.pgreel.json(miniature.push(0..1))["files"][0]["outcome"], "stored");
    miniature.assert_fetches(&repo.pgreel, 0);
}

#[test]
fn only_the_stores_own_word_proves_a_file_absent() {
    let (bucket, miniature) = (Bucket::new(), Miniature::get());
    bucket.pgreel.run(miniature.push(0..1)).success();
    bucket.pgreel.run(miniature.push(2..3)).success();
    let fetch =
        |segment| bucket.impatient().run(["wal", "fetch", miniature.name(segment), &bucket.path("out")]);
    for fault in [Fault::WebPage(404), Fault::FalseSuccess, Fault::CutBody, Fault::Status(403)] {
        let name = miniature.name(2).to_owned();
        bucket.proxy.inject(move |request| request.target.ends_with(&name).then_some(fault));
        fetch(2).code(126).stderr_has("cannot read s3://pgreel/repo/");
    }
    // Taken for an empty listing, each of these would make a hole look like the end.
    for fault in [Fault::WebPage(200), Fault::FalseSuccess, Fault::CutBody, Fault::Status(404)] {
        bucket
            .proxy
            .inject(move |request| (request.is_list() && request.target.contains("wal")).then_some(fault));
        fetch(1).code(126).stderr_has("cannot list s3://pgreel/repo/");
    }
    assert!(!fs::exists(bucket.path("out")).unwrap());
}

#[test]
fn an_empty_or_short_object_is_damage_and_no_outage() {
    let (bucket, miniature) = (Bucket::new(), Miniature::get());
    bucket.pgreel.run(miniature.push(0..miniature.needs[0].end)).success();
    let id = bucket.pgreel.json(["backup", "--adopt", &miniature.base(0)])["id"].as_str().unwrap().to_owned();
    let uploaded = |part: &str| {
        let history = bucket.proxy.history().into_iter().map(|(request, _)| request);
        let request = history
            .filter(|request| request.target.contains(part))
            .max_by_key(|request| request.body_len)
            .unwrap();
        request.target.strip_prefix("/pgreel").unwrap().to_owned()
    };
    let restore =
        |name: &str| bucket.pgreel.run(["restore", "--immediate", "--backup", &id, &bucket.path(name)]);
    let pack = uploaded("/packs/");
    let whole = bucket.minio.curl("GET", &pack).output().unwrap().stdout;
    for len in [whole.len() / 2, 600, 0] {
        bucket.minio.curl("PUT", &pack).args(["--data-binary", "@-"]).input(&whole[..len]).succeed();
        let refused = restore(&len.to_string()).code(1).stderr_has("is damaged in the repository");
        refused.stderr_has("the server will need AWS_SECRET_ACCESS_KEY");
    }

    let segment = uploaded(miniature.name(0));
    bucket.minio.curl("PUT", &segment).args(["--data-binary", ""]).succeed();
    // The next push reads this one's head, and must not be held up by it.
    bucket.pgreel.run(miniature.push(1..2)).success();
    bucket.pgreel.run(miniature.push(0..1)).code(1).stderr_has("cannot be read back");
    bucket.pgreel.command().args(miniature.push(0..1)).arg("--repair").succeed();
    miniature.assert_fetches(&bucket.pgreel, 0);
}

#[test]
fn a_silent_store_is_given_up_on() {
    let bucket = Bucket::new();
    bucket.proxy.inject(|_| Some(Fault::Delay(Duration::from_secs(600))));
    bucket.impatient().run(["init"]).code(1).stderr_has("was silent for 15 seconds");
}

#[test]
fn a_push_takes_two_round_trips() {
    let (bucket, miniature) = (Bucket::new(), Miniature::get());
    bucket.pgreel.run(miniature.push(0..1)).success();
    // The first request of each pair is turned away until the second has come, which it does only if it need not wait.
    let (before, mut seen) = (bucket.proxy.history().len(), std::collections::HashSet::new());
    bucket.proxy.inject(move |request| {
        seen.insert(request.target.clone());
        (seen.len() % 2 == 1).then_some(Fault::Status(503))
    });
    bucket.pgreel.run(miniature.push(1..2)).success();
    assert_eq!(bucket.proxy.history().len() - before - bucket.proxy.faults_injected(), 4);
    // A request whose failure is tolerated would not be among those.
    let history = bucket.proxy.history().split_off(before);
    let targets: std::collections::HashSet<_> = history.iter().map(|(request, _)| &request.target).collect();
    assert_eq!(targets.len(), 4, "{targets:#?}");
}

/// Turns away requests for one segment until a later one is asked for, which takes transfers that run side by side.
fn hold_until_overtaken(bucket: &Bucket, held: &str, later: &str) {
    let (held, later, mut overtaken) = (held.to_owned(), later.to_owned(), false);
    bucket.proxy.inject(move |request| {
        overtaken |= request.target.ends_with(&later);
        (request.target.ends_with(&held) && !overtaken).then_some(Fault::Status(503))
    });
}

// Other tools have let pg_wal fill unseen during an outage, and have let one end recovery early.
#[test]
fn an_outage_shows_at_once_loses_no_wal_and_never_ends_recovery() {
    let (bucket, postgres) = (Bucket::new(), newest());
    let config = bucket.settings_file("retry_seconds = 0.3");
    let pgreel = binary().env("PGREEL_CONFIG", &config);
    let mut server = bucket.archiving(&postgres, &config);
    pgreel.server(&server).run(["backup"]).success();

    bucket.proxy.inject(|_| Some(Fault::Status(500)));
    let segments: Vec<String> = (1..=10).map(|value| (mark(&server, value), server.switch_wal()).1).collect();
    server.wait_until("(select failed_count > 0 from pg_stat_archiver)");
    server.wait_for_log("answered 500 InternalError");
    server.stop();
    assert!(segments.iter().all(|name| server.ready_files().contains(name)));
    hold_until_overtaken(&bucket, &segments[0], &segments[9]);
    server.set_env("PGREEL_RETRY_SECONDS", "20");
    server.start();
    server.wait_until_archived(&segments[9]);
    server.stop();

    let directory = bucket.path("restored");
    pgreel.run(["restore", "--replay", "postgres", &directory]).success();
    let mut copy = Cluster::builder(&postgres).set("hot_standby", "off").open(directory);
    for (status, message) in [(503, "answered 503 SlowDown"), (403, "hint: check the credentials")] {
        let fifth = segments[4].clone();
        bucket.proxy.inject(move |request| request.target.ends_with(&fifth).then_some(Fault::Status(status)));
        assert!(copy.try_recover().is_none(), "the server promoted");
        assert!(copy.log().contains(message));
    }
    hold_until_overtaken(&bucket, &segments[4], &segments[9]);
    copy.set_env("PGREEL_RETRY_SECONDS", "20");
    copy.recover();
    assert_eq!(marks(&copy), "1,2,3,4,5,6,7,8,9,10");
}

// The server asks for each segment on both timelines, while the prefetcher is still busy with one of them.
#[test]
fn recovery_crosses_a_promotion_whichever_download_ends_first() {
    let (bucket, postgres) = (Bucket::new(), newest());
    let config = bucket.settings_file("");
    let pgreel = binary().env("PGREEL_CONFIG", &config);
    let mut server = bucket.archiving(&postgres, &config);
    pgreel.server(&server).run(["backup"]).success();
    for value in 1..=6 {
        if value == 4 {
            server.switch_timeline();
        }
        mark(&server, value);
        server.archive_now();
    }
    server.sql("select pg_create_restore_point('after')");
    mark(&server, 7);
    server.archive_now();

    let directory = bucket.path("restored");
    pgreel.run(["restore", "--replay", "postgres", "--name", "after", &directory]).success();
    let delays = [5, 20, 80].map(|millis| Fault::Delay(Duration::from_millis(millis)));
    for seed in 0..8 {
        bucket.proxy.inject_at_random(seed, 0.7, &delays);
        let mut copy = Cluster::builder(&postgres).copy_of(directory.as_ref());
        copy.recover();
        assert_eq!(marks(&copy), "1,2,3,4,5,6");
    }
}
