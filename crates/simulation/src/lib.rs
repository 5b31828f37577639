//! A deterministic simulation of a cluster's life, on a store in memory and with no server.
//!
//! A seed decides a history: commits, archiving out of order, backups, merges, failovers, recoveries in place, stray
//! copies, wrong clocks, damage, crashes and `expire`, and for some seeds `sync` into a second repository. The simulated servers write real WAL, and the real jobs look at
//! it. The world remembers what truly happened, and the checks hold the jobs against that and against each other.

mod backups;
mod checks;
mod copy;
mod retention;
mod server;
mod world;

use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pgreel_base::parallel;

pub use world::Tally;
use world::World;

const MOST_FAILURES: usize = 20;

/// A history in which a check failed.
#[derive(Debug)]
pub struct Failure {
    pub seed: u64,
    pub steps: Vec<String>,
    pub problem: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.steps.iter().try_for_each(|step| writeln!(f, "  {step}"))?;
        write!(
            f,
            "seed {0} failed: {1}\n  `cargo xtask simulate 1 --seed {0}` replays it alone.",
            self.seed, self.problem
        )
    }
}

/// Lives through one seed's history, and gives its steps.
pub fn run(seed: u64) -> Result<(Vec<String>, Tally), Failure> {
    let mut world =
        World::new(seed).map_err(|error| Failure { seed, steps: Vec::new(), problem: error.to_string() })?;
    let problem = match catch_unwind(AssertUnwindSafe(|| world.live())) {
        Ok(Ok(())) => return Ok((world.steps, world.tally)),
        Ok(Err(error)) => format!("{error:#}"),
        Err(_) => "a panic".into(),
    };
    Err(Failure { seed, steps: world.steps, problem })
}

/// Runs seeds on all cores. Fails with the shortest history that does, and names the others.
pub fn run_all(seeds: Range<u64>) -> Result<Tally, Failure> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let (mut tally, mut failures) = (Tally::default(), Vec::new());
    parallel::ordered(seeds, cores, run, |outcomes| {
        for outcome in outcomes {
            match outcome {
                Ok((_, more)) => tally = tally.plus(more),
                Err(failure) if failures.len() < MOST_FAILURES => failures.push(failure),
                Err(_) => break,
            }
        }
    });
    failures.sort_by_key(|failure| failure.steps.len());
    let mut failures = failures.into_iter();
    let Some(mut shortest) = failures.next() else { return Ok(tally) };
    for other in failures {
        shortest.problem +=
            &format!("\n  seed {} too: {}", other.seed, other.problem.lines().next().unwrap_or_default());
    }
    Err(shortest)
}
