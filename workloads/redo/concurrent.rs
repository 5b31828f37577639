use crate::{Recording, Workload};

/// Checkpoints while clients write and share row locks, so that a redo pointer falls in the middle of
/// transactions and well before its checkpoint's record.
pub const CONCURRENT: Workload = Workload {
    name: "concurrent",
    sources: &[include_str!("concurrent.rs")],
    prepare: |run| drop(run.pgbench(&["--initialize", "--quiet", "--foreign-keys"])),
    load,
};

const TRANSFER: &str = r"
\set account random(1, 100000)
\set teller random(1, 10)
begin;
insert into pgbench_history values (:teller, 1, :account, 1, now());
update pgbench_accounts set abalance = abalance + 1 where aid = :account;
update pgbench_tellers set tbalance = tbalance + 1 where tid = :teller;
commit;";

fn load(run: &mut Recording) {
    run.transactions(600, &[(TRANSFER, 100), ("checkpoint", 1)]);
}
