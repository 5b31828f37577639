use crate::Workload;

/// The standard TPC-B-like load. Its rows are mostly blanks, so it flatters every compressor.
pub const PGBENCH: Workload = Workload {
    name: "pgbench",
    sources: &[include_str!("pgbench.rs")],
    prepare: |run| drop(run.pgbench(&["--quiet", "--initialize", "--scale=30"])),
    load: |run| run.transactions(60_000, &[]),
};
