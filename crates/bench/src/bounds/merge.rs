//! A merge whose changed pages are several times its memory, and are each changed again and again.

use anyhow::Result;
use pgreel_bench::{Table, Target, megabytes, ratio};
use pgreel_testkit::{Pgreel, Postgres};

use super::{Bucket, checkpoint_and_archive};

pub(super) fn run(pgreel: &Pgreel, postgres: &Postgres) -> Result<()> {
    let mut table = Table::new(
        "merge --memory 32MB after ten updates of every page of 130 MB, on MinIO",
        &[
            "full_page_writes",
            "stored",
            "to a full backup",
            "read",
            "to the parent's packs",
            "requests",
            "memory",
        ],
    );
    for images in ["on", "off"] {
        let bucket = Bucket::new(pgreel);
        let server = bucket.archiving(postgres).set("full_page_writes", images).start();
        server.sql("create table t with (fillfactor = 50) as select g, md5(g::text) from generate_series(1, 1000000) g");
        let parent = bucket.measure(&server, &["backup"])?;
        for round in 0..10 {
            server.sql(format!("update t set md5 = md5(md5) where g % 20 = {round}"));
        }
        checkpoint_and_archive(&server);
        let merge = bucket.measure(&server, &["merge", "--memory", "32MB"])?;
        let full = bucket.measure(&server, &["backup", "--full"])?;
        table.row([
            images.to_owned(),
            megabytes(merge.pack_bytes_written),
            ratio(merge.pack_bytes_written as f64 / full.pack_bytes_written as f64, Target::AtMost(1.0)),
            megabytes(merge.pack_bytes_read),
            ratio(merge.pack_bytes_read as f64 / parent.pack_bytes_written as f64, Target::AtMost(2.0)),
            merge.requests.to_string(),
            megabytes(merge.memory),
        ]);
    }
    table.print();
    Ok(())
}
