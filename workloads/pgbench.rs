use crate::Workload;

/// The standard TPC-B-like load. Its rows are mostly blanks, so it flatters every compressor.
pub const PGBENCH: Workload = Workload {
    name: "pgbench",
    sources: &[include_str!("pgbench.rs")],
    prepare: |run| drop(run.pgbench(&["--quiet", "--initialize", "--scale=30"])),
    load: |run| run.transactions(60_000, &[]),
};

/// The same on 5 GB of data, with 1 GB of WAL.
pub const LARGE: Workload = Workload {
    name: "large",
    sources: &[include_str!("pgbench.rs")],
    prepare: |run| drop(run.pgbench(&["--quiet", "--initialize", "--scale=320"])),
    load: |run| run.transactions(18_000, &[]),
};
