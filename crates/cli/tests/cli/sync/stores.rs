//! Copies in remote stores, which may fail, or lack something.

use pgreel_testkit::{Fault, FaultyProxy, Minio, Sshd};

use super::{Two, backups, status};

#[test]
fn segments_that_overtook_another_leave_no_gap_when_sync_dies() {
    let (two, minio) = (Two::new(), Minio::start());
    let (proxy, place, miniature) = (FaultyProxy::start(&minio), minio.url("copy"), &two.miniature);
    let pgreel = two.repo.pgreel.envs(proxy.env()).env("PGREEL_RETRY_SECONDS", "0.5");
    let copy = pgreel.repo(&place);
    two.add(0);
    pgreel.run(["sync", &place]).success();
    (1..4).for_each(|base| _ = two.add(base));

    let late = miniature.needs[0].end + 1;
    let name = miniature.name(late).to_owned();
    proxy.inject(move |it| (it.method == "PUT" && it.target.ends_with(&name)).then_some(Fault::Status(503)));
    pgreel.run(["sync", &place]).code(1);
    proxy.heal();
    miniature.assert_fetches(&copy, late + 1);
    assert_eq!(status(&copy)["timelines"][0]["last_segment"], miniature.name(late - 1));
    copy.run(["verify"]).success();
    copy.run(["restore", "--dry-run", &two.repo.path("data")]).success();
    // So recovery ends there, and does not stop at a hole.
    copy.run(["wal", "fetch", miniature.name(late), &two.repo.path("out")]).code(1);

    pgreel.run(["sync", &place]).success();
    assert_eq!(backups(&copy), backups(&pgreel));
    copy.run(["verify"]).success();
}

#[test]
fn a_store_without_put_if_absent_is_filled_expired_and_restored_from() {
    let ((two, ids), minio) = (Two::with_sparse_pack(), Minio::start());
    let (proxy, place) = (FaultyProxy::start(&minio), minio.url("copy"));
    proxy.inject(|request| request.header("If-None-Match").map(|_| Fault::Status(501)));
    let pgreel = two.repo.pgreel.envs(proxy.env());
    let copy = pgreel.repo(&place);
    pgreel.run(["sync", &place]).success();
    assert!(copy.json(["expire", "--keep", "1"])["rewritten_packs"].as_u64() > Some(0));
    assert_eq!(pgreel.json(["sync", &place])["clusters"][0]["stored_bytes"], 0);
    two.miniature.assert_restores(&copy, &ids[3], 3);
    copy.run(["verify"]).success();
}

#[test]
fn keys_that_only_read_the_original_and_cannot_delete_in_the_copy_are_enough() {
    let (mut two, minio) = (Two::new(), Minio::start_locked());
    two.repo.pgreel = two.repo.pgreel.repo(minio.url("first")).envs(minio.env());
    two.repo.pgreel.run(["init"]).success();
    let policy = r#"{"Version": "2012-10-17", "Statement": [
        {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": ["arn:aws:s3:::pgreel"]},
        {"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": ["arn:aws:s3:::pgreel/*"]},
        {"Effect": "Allow", "Action": ["s3:PutObject"], "Resource": ["arn:aws:s3:::pgreel/copy/*"]}]}"#;
    let (limited, place) = (two.repo.pgreel.envs(minio.env_limited_to(policy)), minio.url("copy"));
    for bases in [[0, 1], [2, 3]] {
        let ids = bases.map(|base| two.add(base));
        let report = limited.json(["sync", &place]);
        assert_eq!(report["warnings"], serde_json::json!([]));
        two.miniature.assert_restores(&limited.repo(&place), &ids[1], bases[1]);
    }
    assert_eq!(status(&limited.repo(&place))["last_sync"]["repository"], minio.url("first"));
}

#[test]
fn a_copy_behind_sftp_fills_a_new_first_repository() {
    let (two, sshd) = (Two::new(), Sshd::start());
    let (pgreel, place) = (two.repo.pgreel.env("PGREEL_CONFIG", sshd.settings_file()), sshd.url("/~/copy"));
    let id = two.add(0);
    pgreel.run(["sync", &place]).success();
    std::fs::remove_dir_all(two.repo.root()).unwrap();
    pgreel.repo(&place).run(["sync", &two.repo.path("repo")]).success();
    two.miniature.assert_restores(&pgreel, &id, 0);

    let next = two.add(1);
    pgreel.run(["sync", &place]).code(1).stderr_has("--as-copy");
    pgreel.run(["sync", &place, "--as-copy"]).success();
    two.miniature.assert_restores(&pgreel.repo(&place), &next, 1);
}
