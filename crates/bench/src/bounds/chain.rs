//! A restore at the end of a long row of incremental backups.

use anyhow::Result;
use pgreel_bench::{Table, Target, megabytes, ratio};
use pgreel_testkit::{Pgreel, Postgres, scratch};

use super::Bucket;

const INCREMENTALS: u32 = 100;

pub(super) fn run(pgreel: &Pgreel, postgres: &Postgres) -> Result<()> {
    let bucket = Bucket::new(pgreel);
    let server = bucket.archiving(postgres).segment_size_mb(1).start();
    server.sql("create table t (g int primary key, md5 text); insert into t select g, md5(g::text) from generate_series(1, 800000) g");
    bucket.measure(&server, &["backup"])?;
    for round in 0..INCREMENTALS {
        server.sql(format!("update t set md5 = md5(md5) where g in (select (hashint4({round} * 1000 + n) & 2147483647) % 800000 from generate_series(1, 100) n)"));
        bucket.measure(&server, &["backup"])?;
    }
    let restore =
        || bucket.measure(&server, &["restore", &scratch().path().join("data").display().to_string()]);
    let mut rows = vec![("before expire", restore()?, Target::None)];
    for (name, keep) in [("expire has kept all", INCREMENTALS + 1), ("expire has kept one", 1)] {
        bucket.measure(&server, &["expire", "--keep", &keep.to_string()])?;
        rows.push((name, restore()?, Target::None));
    }
    bucket.measure(&server, &["backup", "--full"])?;
    bucket.measure(&server, &["expire", "--keep", "1"])?;
    let full = restore()?;
    // Each kept backup costs a request of its own for planning, so only the last row is like for like.
    rows[2].2 = Target::AtMost(2.0);

    let mut table = Table::new(
        format!("restore after {INCREMENTALS} incremental backups, on MinIO"),
        &["when", "requests", "to a full backup's", "read from packs"],
    );
    for (name, cost, target) in rows {
        let share = ratio(cost.requests as f64 / full.requests as f64, target);
        table.row([name.to_owned(), cost.requests.to_string(), share, megabytes(cost.pack_bytes_read)]);
    }
    table.row([
        "a full backup".to_owned(),
        full.requests.to_string(),
        String::new(),
        megabytes(full.pack_bytes_read),
    ]);
    table.print();
    Ok(())
}
