//! Databases of more than 1 GB at rest, for full backups whose start-up does not count.

use super::SHOP;
use crate::{Recording, Workload};

/// Four databases, each as shop leaves it. Copies lie too far apart for any compressor to see that they are alike.
pub const SHOPS: Workload = Workload { name: "shops", sources: SHOP.sources, prepare: shops, load: |_| () };

/// Rows of a timestamp, a UUID, an integer and an MD5 in hex, in which a search for repeats finds next to nothing.
pub const TOKENS: Workload = Workload::script("tokens", &[TOKENS_SQL]);

const TOKENS_SQL: &str = "
create table token as
  select clock_timestamp() as at, gen_random_uuid() as id, (random() * 1e9)::int as n, md5(g::text) as hash
  from generate_series(1, 130000 * :size) g;
vacuum freeze;
-- backup
";

fn shops(run: &mut Recording) {
    (SHOP.prepare)(run);
    (SHOP.load)(run);
    run.sql("vacuum freeze");
    for copy in 2..=4 {
        run.sql_in("template1", format!("create database shop{copy} template postgres strategy file_copy"));
    }
}
