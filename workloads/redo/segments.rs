use std::fs::File;

use crate::{Recording, Workload};

/// A table that grows into its second file, is cut back into the first and grows again. It is large: the first
/// file's gigabyte is made of pages that were never used, but every copy of the backup holds them.
pub const SEGMENTS: Workload =
    Workload { name: "segments", sources: &[include_str!("segments.rs")], prepare, load };

fn prepare(run: &mut Recording) {
    run.sql("create table long (n int, pad text) with (autovacuum_enabled = off)");
    let path = run.data_dir().join(run.sql("select pg_relation_filepath('long')"));
    run.cluster.stop();
    let file = File::options().write(true).open(path).expect("open the table's file");
    file.set_len((1 << 30) - 100 * 8192).expect("lengthen the table");
    run.cluster.start();
    fill(run, 1, 1000);
}

fn load(run: &mut Recording) {
    fill(run, 1001, 6000);
    // The vacuum puts the unused pages in the free space map, which the new rows must not find.
    run.sql("delete from long where n > 2000; vacuum long");
    let map = run.data_dir().join(run.sql("select pg_relation_filepath('long')") + "_fsm");
    run.cluster.stop();
    std::fs::remove_file(map).expect("remove the free space map");
    run.cluster.start();
    fill(run, 6001, 9000);
}

fn fill(run: &Recording, first: u32, last: u32) {
    run.sql(format!("insert into long select g, repeat('x', 200) from generate_series({first}, {last}) g"));
}
