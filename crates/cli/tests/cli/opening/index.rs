//! The block index: who writes it, checks it and removes it, and what it spares.

use std::fs;

use pgreel_repo::wal::index::StoredIndex;
use pgreel_testkit::Run;
use pgreel_wal::SegmentName;

use super::Shop;
use crate::support::flip;

#[test]
fn a_lookup_reads_only_the_segments_that_its_pages_need() {
    let shop = Shop::new();
    shop.server.sql("create table kept as select 7 as n");
    let first = shop.server.switch_wal();
    shop.server.sql("create table other (t text); checkpoint");
    let before = shop.server.switch_wal();
    shop.server.sql("insert into other select repeat(md5(n::text), 30) from generate_series(1, 6000) n");
    let after = shop.server.switch_wal();
    shop.server.sql("update kept set n = 8");
    shop.server.archive_now();
    let name = |path: &std::path::Path| path.file_name().unwrap().to_str().unwrap().to_owned();
    let mut unneeded = shop.objects("wal");
    unneeded.retain(|path| name(path) > before && name(path) < after);
    assert!(first < before && unneeded.len() >= 4);

    // Their heads stay sound, so only a command that decodes them notices.
    unneeded[1..unneeded.len() - 1].iter().for_each(|path| flip(path, -20));
    let lookup = || shop.pgreel.run(["open", "--", "psql", "-AtXc", "table kept"]);
    assert_eq!(lookup().success().stdout, "8\n");
    shop.objects("index").iter().for_each(|path| fs::remove_file(path).unwrap());
    lookup().code(1).stderr_has(&name(&unneeded[1]));
}

#[test]
fn verify_makes_an_index_that_is_absent_and_mends_one_that_is_wrong() {
    let shop = Shop::new();
    let (cluster, paths) = (shop.repo.stored_cluster(), shop.objects("index"));
    let segment_of = |at: usize| {
        cluster
            .segment(SegmentName::parse(paths[at].file_stem().unwrap().to_str().unwrap()).unwrap())
            .unwrap()
    };
    let read = |at| match cluster.index(segment_of(at)).unwrap() {
        StoredIndex::Present(index) => index,
        other => panic!("{other:?}"),
    };
    let all = || (0..paths.len()).map(read).collect::<Vec<_>>();
    let (as_archived, busy) = (all(), paths.len() - 3);

    paths.iter().for_each(|path| fs::remove_file(path).unwrap());
    assert_eq!(shop.total().success().stdout.trim(), Shop::LAST_TOTAL);
    shop.pgreel.run(["verify"]).success();
    assert_eq!(all(), as_archived);

    flip(&paths[busy], -20);
    assert_eq!(shop.total().success().stderr_has("segment is read instead").stdout.trim(), Shop::LAST_TOTAL);
    shop.pgreel.run(["verify"]).code(1).stdout_has("made anew");
    assert_eq!(all(), as_archived);

    // Sound as an object, but with an omission.
    let mut forgetful = read(busy);
    forgetful.changes.forks.pop().unwrap();
    cluster
        .store_index(segment_of(busy), &cluster.open_segment(segment_of(busy)).unwrap(), &forgetful)
        .unwrap();
    shop.pgreel.run(["verify"]).code(1).stdout_has("does not fit its segment");
    assert_eq!(all(), as_archived);
}

#[test]
fn expire_removes_an_index_with_its_segment_but_not_under_an_open_server() {
    let shop = Shop::new();
    let opened = shop.serve(&[]);
    shop.repo.backup(&shop.server, &[]);
    let expire = || shop.pgreel.command().args(["expire", "--keep=1"]).succeed();
    expire();
    assert_eq!(opened.sql(super::TOTAL), Shop::LAST_TOTAL);
    assert!(shop.objects("index").len() >= 4);
    opened.close();
    expire();
    assert_eq!(shop.objects("index"), Vec::<std::path::PathBuf>::new());
}

#[test]
fn sync_takes_each_index_along_and_is_not_held_up_by_a_damaged_one() {
    let shop = Shop::new();
    let (indexes, copy) = (shop.objects("index"), std::path::PathBuf::from(shop.repo.path("copy")));
    flip(&indexes[0], -20);
    shop.pgreel.command().arg("sync").arg(&copy).succeed();
    let is_copied = |path| copy.join(std::path::Path::strip_prefix(path, shop.repo.root()).unwrap()).exists();
    assert!(!is_copied(&indexes[0]) && indexes[1..].iter().all(|path| is_copied(path)));
    let mut open = shop.open(&["--", "psql", "-AtXc", super::TOTAL]);
    assert_eq!(open.env("PGREEL_REPO", &copy).succeed(), Shop::LAST_TOTAL);
}
