//! What a merge costs a bucket when the changed pages do not fit into its memory.

use pgreel_testkit::newest;

use super::Bucket;

#[test]
fn a_merge_with_little_memory_stores_each_page_once_and_reads_each_pack_at_most_twice() {
    let bucket = Bucket::new();
    let server = bucket.archiving(&newest(), &bucket.settings_file(""));
    // Without images, replay needs the old content of every page.
    server.set("full_page_writes", "off");
    server.reload();
    server.sql("create table t with (fillfactor = 50, autovacuum_enabled = off) as select g, md5(g::text) from generate_series(1, 100000) g");
    let stored = |backup: &serde_json::Value| backup["stored_bytes"].as_u64().unwrap();
    let full = stored(&bucket.pgreel.server(&server).json(["backup"]));
    for round in 0..10 {
        server.sql(format!("update t set md5 = md5(md5) where g % 20 = {round}"));
    }
    server.sql("checkpoint");
    server.archive_now();
    let copy = bucket.path("copy");
    bucket.pgreel.run(["sync", &copy]).success();
    let with_room = stored(&bucket.pgreel.repo(&copy).json(["merge"])["backup"]);

    let before = bucket.proxy.bytes_read("/packs/");
    let merged = stored(&bucket.pgreel.json(["merge", "--memory", "2MB"])["backup"]);
    let read = bucket.proxy.bytes_read("/packs/") - before;
    assert!(merged <= with_room * 21 / 20, "it stored {merged} bytes, and {with_room} with enough memory");
    assert!((full / 2..=2 * full).contains(&read), "it read {read} bytes of {full}");
    bucket.pgreel.run(["verify"]).success();
}
