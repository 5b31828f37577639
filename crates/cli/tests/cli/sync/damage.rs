//! Damage stays where it is, and either side mends the other.

use std::fs;

use super::{Two, backups, objects, status};
use crate::support::flip;

#[test]
fn damage_is_reported_and_left_out_and_all_else_is_copied() {
    let two = Two::new();
    let (pgreel, first) = (&two.repo.pgreel, two.add(0));
    let old_packs = objects(two.repo.root(), "packs");
    let second = two.add(1);
    let new_pack =
        objects(two.repo.root(), "packs").into_iter().find(|pack| !old_packs.contains(pack)).unwrap();
    let (last, end) = (two.miniature.needs[2].end - 1, two.miniature.needs[1].end);
    pgreel.run(two.miniature.push(end..last + 1)).success();
    let segment = two.repo.object(two.miniature.name(last));
    [&new_pack, &segment].into_iter().for_each(|object| flip(object, -20));
    // What a later release or a stranger has put there is no concern of the copy.
    let index = new_pack.parent().unwrap().with_file_name("index-of-tomorrow");
    fs::create_dir(&index).and_then(|()| fs::write(index.join("object"), "?")).unwrap();

    let failed = pgreel.run(["sync", &two.place]).code(1);
    failed.stdout_has(&format!("backup {second} is not copied")).stdout_has(two.miniature.name(last));
    assert_eq!(backups(&two.copy), [first]);
    two.copy.run(["verify"]).success();
    assert_eq!(status(pgreel)["copies"][0]["faults"], 2);
    assert_eq!(status(pgreel)["healthy"], false);
    assert!(objects(&two.place, "index-of-tomorrow").is_empty());

    fs::remove_dir_all(index).unwrap();
    [&new_pack, &segment].into_iter().for_each(|object| flip(object, -20));
    pgreel.run(["verify"]).success();
    assert_eq!(two.sync()["segments"], 1);
    two.miniature.assert_restores(&two.copy, &second, 1);
    two.copy.run(["verify"]).success();
}

#[test]
fn verify_mends_either_side_from_the_other() {
    let two = Two::new();
    let ids = [0, 1, 2, 3].map(|base| two.add(base));
    let label = two.repo.path(format!("{}.00000028.backup", two.miniature.name(0)).as_str());
    fs::copy(format!("{}/backup_label", two.miniature.base(0)), &label).unwrap();
    two.repo.pgreel.run(["wal", "push", &label]).success();
    two.sync();
    let sides = [(&two.repo.pgreel, two.repo.path("repo")), (&two.copy, two.place.clone())];
    for ((pgreel, root), (_, other)) in sides.iter().zip(sides.iter().rev()) {
        let (packs, wal) = (objects(root, "packs"), objects(root, "wal"));
        flip(&packs[0], -20);
        flip(&packs[1], 40);
        flip(&wal[1], -20);
        flip(&objects(root, "backups")[0], -1);
        flip(&objects(root, "labels")[0], -1);
        flip(&objects(root, "cluster")[0], -1);
        [&packs[2], &wal[3], wal.last().unwrap()].into_iter().for_each(|it| fs::remove_file(it).unwrap());
        pgreel.run(["verify"]).code(1).stdout_has("--mend-from");

        let report = pgreel.json(["verify", "--mend-from", other]);
        assert!(report["mended"].as_array().unwrap().len() >= 9, "{report}");
        assert_eq!(status(pgreel)["healthy"], true);
        (0..4).for_each(|base| two.miniature.assert_restores(pgreel, &ids[base], base));
    }

    // What both have lost stays lost.
    sides.iter().for_each(|(_, root)| flip(&objects(root, "wal")[1], -20));
    let report = two.repo.pgreel.run(["verify", "--json", "--mend-from", &two.place]).code(1).json();
    assert_eq!(report["mended"], serde_json::json!([]));
}

#[test]
fn a_repair_is_passed_on_and_another_servers_wal_is_not_joined() {
    let two = Two::new();
    let (pgreel, miniature) = (&two.repo.pgreel, &two.miniature);
    let altered = two.repo.path(miniature.name(1));
    fs::copy(&miniature.segments[1], &altered).unwrap();
    flip(&altered, 100);
    pgreel.run(miniature.push(0..1)).success();
    pgreel.run(["wal", "push", &altered]).stderr_has("is damaged");
    two.sync();
    assert_eq!(status(&two.copy)["damage"][0]["segment"], miniature.name(1));
    pgreel.command().args(miniature.push(1..2)).arg("--repair").status().unwrap();
    two.sync();
    miniature.assert_fetches(&two.copy, 1);
    two.copy.run(["verify"]).success();

    // The same records with other bytes behind the switch, as another server would leave them.
    let switched = miniature.needs[1].end - 1;
    let other = two.repo.path(miniature.name(switched));
    fs::copy(&miniature.segments[switched], &other).unwrap();
    flip(&other, -1);
    two.copy.run(miniature.push(1..switched)).success();
    two.copy.run(["wal", "push", &other]).success();
    pgreel.run(miniature.push(2..switched + 2)).success();
    pgreel.run(["sync", &two.place]).code(1).stdout_has("the copy has another file of this name");
    assert_eq!(status(&two.copy)["timelines"][0]["last_segment"], miniature.name(switched));
}

#[test]
fn a_copy_with_known_damage_is_not_up_to_date() {
    let two = Two::new();
    two.add(0);
    two.sync();
    flip(&objects(&two.place, "packs")[0], -20);
    two.copy.run(["verify"]).code(1);
    two.repo.pgreel.run(["sync", &two.place]).code(1).stdout_has("--mend-from");
    two.copy.run(["verify", "--mend-from", &two.repo.path("repo")]).success();
    two.sync();
}
