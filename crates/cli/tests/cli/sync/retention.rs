//! Each side expires for itself.

use pgreel_repo::Repository;
use pgreel_repo::backup::{BackupId, Manifest};
use pgreel_testkit::tree_size;

use super::{Two, backups, objects, status};
use crate::support::options;

#[test]
fn the_copy_keeps_what_the_original_expires_and_status_shows_the_lag() {
    let two = Two::new();
    let (pgreel, mut ids) = (&two.repo.pgreel, vec![two.add(0), two.add(1)]);
    assert_eq!(two.sync()["backups"], serde_json::json!(ids));
    assert_eq!(two.sync()["stored_bytes"], 0);
    assert_eq!(status(pgreel)["copies"][0]["lag_seconds"], 0);
    pgreel.run(["status"]).stdout_has(&format!("copy         {}: up to date", two.place));

    ids.extend([two.add(2), two.add(3)]);
    let (lag, needs) = (status(pgreel)["copies"][0].take(), &two.miniature.needs);
    assert_eq!(
        (&lag["lacking_backups"], &lag["lacking_segments"]),
        (&2.into(), &(needs[3].end - needs[1].end).into())
    );
    assert!(lag["lag_seconds"].as_u64() > Some(0));
    pgreel.run(["status", "--prometheus"]).stdout_has("pgreel_copy_lag_seconds{").stdout_has(",copy=\"/");
    two.sync();

    pgreel.run(["expire", "--keep", "1"]).success();
    assert_eq!(two.sync()["stored_bytes"], 0);
    std::fs::remove_dir_all(two.repo.root()).unwrap();
    pgreel.run(["sync", &two.place]).code(1).stderr_has("there is no repository");
    (0..4).for_each(|base| two.miniature.assert_restores(&two.copy, &ids[base], base));
    two.copy.run(["verify"]).success();
    two.copy.run(["status"]).stdout_has(&format!("copy of      {}", two.repo.path("repo")));
}

#[test]
fn what_the_copy_expired_or_unpinned_does_not_come_back() {
    let two = Two::new();
    let (pgreel, ids) = (&two.repo.pgreel, [0, 1, 2].map(|base| two.add(base)));
    pgreel.run(["pin", &ids[0], "--note", "audit"]).success();
    pgreel.run(["pin", &ids[1]]).success();
    two.sync();
    assert_eq!(status(&two.copy)["backups"][0]["pin_note"], "audit");

    // Neither an end to a pin nor its removal is passed on.
    pgreel.run(["pin", &ids[0], "--until", "2999-01-01 00:00 UTC"]).success();
    two.copy.run(["unpin", &ids[1]]).success();
    two.sync();
    pgreel.run(["unpin", &ids[0]]).success();
    two.sync();
    two.copy.run(["expire", "--keep", "1"]).success();
    assert_eq!(backups(&two.copy), [&*ids[0], &ids[2]]);
    assert!(status(&two.copy)["backups"][0]["pinned_until"].is_null());

    let size = tree_size(two.place.as_ref());
    assert_eq!(two.sync()["stored_bytes"], 0);
    assert!(tree_size(two.place.as_ref()).abs_diff(size) < 100);
    let last = two.add(3);
    assert_eq!(two.sync()["backups"], serde_json::json!([last]));
    two.miniature.assert_restores(&two.copy, &last, 3);
    two.copy.run(["verify"]).success();
}

#[test]
fn a_first_copy_of_an_expired_archive_has_no_gaps() {
    let two = Two::new();
    let ids = [0, 1, 2, 3].map(|base| two.add(base));
    two.repo.pgreel.run(["pin", &ids[0]]).success();
    two.repo.pgreel.run(["expire", "--keep", "1"]).success();
    two.sync();
    two.copy.run(["verify"]).success();
    [0, 3].into_iter().for_each(|base| two.miniature.assert_restores(&two.copy, &ids[base], base));
}

#[test]
fn a_newer_generation_of_a_pack_does_not_displace_the_copys() {
    let (two, ids) = Two::with_sparse_pack();
    two.sync();
    two.repo.pgreel.run(["expire", "--keep", "1"]).success();
    // This one shares the rewritten packs, which lack pages of the backups that only the copy keeps.
    let next = two.repo.pgreel.json(["backup", "--adopt", &two.miniature.base(3)])["id"].take();
    assert_eq!(two.sync()["backups"][0], next);
    two.miniature.assert_restores(&two.copy, next.as_str().unwrap(), 3);
    (0..4).for_each(|base| two.miniature.assert_restores(&two.copy, &ids[base], base));
}

#[test]
fn a_pack_that_the_copy_cut_down_regains_the_pages_that_a_new_backup_needs() {
    let (two, ids) = Two::with_sparse_pack();
    two.sync();
    two.copy.run(["expire", "--keep", "1"]).success();

    // As merges from the older backups would, these use pages and WAL that the copy has dropped.
    let cluster = two.repo.stored_cluster();
    let late = [0, 1, 2].map(|base| {
        let Manifest { mut info, entries } = cluster.manifest(&ids[base].parse().unwrap()).unwrap();
        let id = BackupId::new(info.time);
        info.id = id.clone();
        cluster.publish(&Manifest { info, entries }).unwrap();
        id
    });

    assert_eq!(two.sync()["backups"], serde_json::json!(late));
    let copy = Repository::open(&options(two.place.as_ref())).unwrap().clusters().unwrap().remove(0);
    assert!(copy.list_packs().unwrap().iter().any(|pack| pack.generation == 2));
    late.iter().for_each(|id| _ = two.copy.run(["pin", id.as_str()]).success());
    let packs = copy.list_packs().unwrap().len();
    two.copy.run(["expire", "--keep", "1"]).success();
    assert!(copy.list_packs().unwrap().len() < packs);
    (0..3).for_each(|base| two.miniature.assert_restores(&two.copy, late[base].as_str(), base));
    two.miniature.assert_restores(&two.copy, &ids[3], 3);
    two.copy.run(["verify"]).success();
}

#[test]
fn latest_names_the_newest_backup_wherever_one_is_named() {
    let two = Two::new();
    let pgreel = &two.repo.pgreel;
    pgreel.run(two.miniature.push(0..1)).success();
    pgreel.run(["pin", "latest"]).code(1).stderr_has("there is no backup yet");
    pgreel.run(two.miniature.push(0..two.miniature.needs[0].start + 1)).success();
    let ids = [two.add(0), two.add(1)];
    assert_eq!(pgreel.json(["pin", "latest"])["id"], ids[1]);
    pgreel.run(["expire", "--backup", "latest"]).code(1).stderr_has(&format!("{} is pinned", ids[1]));
    assert_eq!(pgreel.json(["unpin", "LATEST"])["id"], ids[1]);
    two.miniature.assert_restores(pgreel, "latest", 1);
    assert_eq!(pgreel.json(["expire", "--backup", "latest"])["expired"], serde_json::json!([ids[1]]));
    two.miniature.assert_restores(pgreel, "latest", 0);
}

#[test]
fn wal_waits_for_a_copy_that_lags_unless_it_is_reclaimed() {
    let two = Two::new();
    let pgreel = &two.repo.pgreel;
    two.add(0);
    two.sync();
    two.add(1);
    pgreel.run(["expire", "--keep", "1"]).success().stdout_has(&format!("The copy at {} lacks", two.place));
    two.sync();
    assert_eq!(status(&two.copy)["timelines"][0]["windows"].as_array().unwrap().len(), 1);
    two.copy.run(["verify"]).success();
    assert!(pgreel.json(["expire", "--keep", "1"])["removed_segments"].as_u64() > Some(0));

    let [_, last] = [2, 3].map(|base| two.add(base));
    assert_eq!(pgreel.json(["expire", "--keep", "1", "--reclaim"])["held_for_copies"], serde_json::json!([]));
    pgreel.run(["sync", &two.place]).success().stderr_has("the copy has a gap there");
    assert_eq!(status(&two.copy)["gaps"].as_array().unwrap().len(), 1);
    two.miniature.assert_restores(&two.copy, &last, 3);
}

#[test]
fn wal_waits_no_longer_than_a_week_for_a_copy() {
    let two = Two::new();
    two.add(0);
    two.sync();
    two.add(1);
    // Ages are measured from the last time in the WAL.
    let wal_time: jiff::Timestamp =
        status(&two.repo.pgreel)["last_recoverable_time"].as_str().unwrap().parse().unwrap();
    let note = std::fs::File::open(&objects(two.repo.root(), "copies")[0]).unwrap();
    for (days, copies) in [(6, 1), (8, 0)] {
        let seconds = wal_time.as_second() as u64 - days * 86_400;
        note.set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds)).unwrap();
        let report = two.repo.pgreel.json(["expire", "--keep", "1"]);
        assert_eq!(report["held_for_copies"].as_array().unwrap().len(), copies);
    }
    let first_lacking = two.miniature.name(two.miniature.needs[0].end);
    assert!(!objects(two.repo.root(), "wal").iter().any(|path| path.ends_with(first_lacking)));
}
