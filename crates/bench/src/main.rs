//! Benchmarks, one module each. `cargo xtask bench NAME` builds and runs them.
//!
//! Every figure is a ratio to a peer that is measured in the same run.

mod corpus;
mod run_oracle;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
enum Benchmark {
    /// Record corpora into the cache, and print where they are
    Corpus(corpus::Args),
    /// Replay workloads natively and with PostgreSQL, and compare
    Oracle(run_oracle::Args),
}

fn main() -> anyhow::Result<()> {
    match Benchmark::parse() {
        Benchmark::Corpus(args) => corpus::run(&args),
        Benchmark::Oracle(args) => run_oracle::run(&args),
    }
}
