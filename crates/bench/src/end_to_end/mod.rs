//! What the benchmarks that drive real servers and the `pgreel` binary share.

mod archiver;
mod backlog;
mod pgbackrest;

use std::path::PathBuf;

pub use archiver::{Archiver, Archiving};
pub use backlog::{Backlog, Drain};
pub use pgbackrest::PgBackRest;
use pgreel_testkit::Pgreel;

/// The program under test, to flatten into a benchmark's options.
#[derive(clap::Args)]
pub struct Subject {
    /// The pgreel binary; xtask builds one unless the variable is set
    #[arg(long, env = "PGREEL_TEST_BINARY", value_name = "FILE")]
    binary: PathBuf,
}

impl Subject {
    /// This drops root, so find other tools first.
    pub fn stage(&self) -> Pgreel {
        Pgreel::new(&self.binary)
    }
}

/// The number of cores, which is the default number of jobs for us and for peers.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Writes out what earlier steps left in the page cache, so that the next measurement does not pay for it.
pub fn settle() {
    nix::unistd::sync();
}
