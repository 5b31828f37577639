//! `cargo xtask simulate`.

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use pgreel_simulation::{Failure, Tally, run, run_all};

const BATCH: u64 = 50_000;

#[derive(Parser)]
#[command(bin_name = "cargo xtask simulate")]
struct Args {
    /// How many histories to run. With 1, its steps are printed
    #[arg(default_value_t = 1_000_000)]
    count: u64,
    /// The seed of the first; the others count up from it
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn simulate(Args { count, seed }: Args) -> Result<(), Failure> {
    if count == 1 {
        println!("{}", run(seed)?.0.join("\n"));
        return Ok(());
    }
    let (began, end, mut tally) = (Instant::now(), seed.saturating_add(count), Tally::default());
    for first in (seed..end).step_by(BATCH as usize) {
        let last = end.min(first.saturating_add(BATCH));
        tally = tally.plus(run_all(first..last)?);
        println!("{} histories passed in {:.0?}", last - seed, began.elapsed());
    }
    println!("{tally:#?}");
    Ok(())
}

fn main() -> ExitCode {
    simulate(Args::parse()).map_or_else(
        |failure| {
            eprintln!("{failure}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
