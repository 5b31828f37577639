use crate::Workload;

/// Multi-row inserts into one text column: tiny records, so the cost per record (CRC, headers) is all.
pub const NARROW: Workload = Workload {
    name: "narrow",
    sources: &[include_str!("narrow.rs")],
    prepare: |run| run.script("create table narrow (t text)"),
    load: |run| run.transactions(25_000, &[(INSERT, 1)]),
};

const INSERT: &str = r"\set n random(1, 1000000000)
insert into narrow select 'row ' || (:n + g) from generate_series(1, 100) g;";
