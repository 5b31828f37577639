//! What the benchmarks share: finding corpora, timing, and printing ratios beside their targets.

pub mod oracle;
mod support {
    pub mod corpora;
    pub mod table;
    pub mod timer;
}

pub use support::corpora::Corpora;
pub use support::table::{Table, Target, megabytes, megabytes_per_second, ratio, seconds};
pub use support::timer::{best_cpu_time, cpu_time, wall_time};
