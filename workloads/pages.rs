//! Every kind of record that changes a page, in a few seconds.
//!
//! A comparison sees only the last state of each page, and a later repacking can erase a mistake. So most cases
//! have a table of their own, which ends on the record in question, and nothing is dropped. Sizes are the
//! smallest that reach each record, and do not scale.

use crate::{Recording, Workload};

const HEAP: &str = include_str!("pages/heap.sql");

/// The heap, each type of index, sequences and generic records.
pub const PAGES: Workload = Workload {
    name: "pages",
    sources: &[
        HEAP,
        include_str!("pages/btree.sql"),
        include_str!("pages/hash.sql"),
        include_str!("pages/gin.sql"),
        include_str!("pages/gist.sql"),
        include_str!("pages/spgist.sql"),
        include_str!("pages/brin.sql"),
        include_str!("pages/other.sql"),
    ],
    prepare,
    load,
};

/// The heap under `wal_level = logical`, which adds to its records and has three kinds of its own.
pub const LOGICAL: Workload = Workload {
    name: "logical",
    sources: &[HEAP, include_str!("pages/logical.sql")],
    prepare: |run| {
        run.sql("alter system set wal_level = logical");
        run.cluster.restart();
        prepare(run);
    },
    load,
};

/// Each script is divided like that of a [`Workload::script`].
fn halves(script: &str) -> (&str, &str) {
    script.split_once("\n-- backup\n").unwrap_or(("", script))
}

fn prepare(run: &mut Recording) {
    // Its snapshots would keep dead tuples and deleted pages from being reused.
    run.sql("alter system set autovacuum = off");
    run.reload();
    run.workload.sources.iter().for_each(|script| run.script(halves(script).0));
}

fn load(run: &mut Recording) {
    for script in run.workload.sources {
        // Hint bits are set, and vacuum finds pages all-visible, only once a commit is flushed.
        run.script(&format!("set synchronous_commit = on; select setseed(0);\n{}", halves(script).1));
    }
}
