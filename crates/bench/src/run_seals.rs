//! `cargo xtask seals`.

use std::sync::Mutex;

use anyhow::{Result, ensure};
use pgreel_bench::oracle::seals::{self, Kind};
use pgreel_testkit::{Postgres, requested_majors};

use crate::end_to_end::{Subject, cores};

#[derive(clap::Args)]
pub struct Args {
    /// Positions on each major
    #[arg(default_value_t = 200)]
    count: usize,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    subject: Subject,
}

pub fn run(args: &Args) -> Result<()> {
    let majors = requested_majors().into_iter().map(Postgres::find).collect::<Result<Vec<_>, _>>()?;
    let (pgreel, queue) = (args.subject.stage(), Mutex::new(majors.iter()));
    let work = || {
        while let Some(postgres) = { queue.lock().expect("no thread panics with the lock").next() } {
            let tally = seals::check(&pgreel, postgres, args.count, args.seed + u64::from(postgres.major()))?;
            println!("ok     {postgres}: {} seals, {tally:?}", tally.values().sum::<usize>());
            let missed: Vec<Kind> =
                Kind::REQUIRED.into_iter().filter(|kind| !tally.contains_key(kind)).collect();
            ensure!(missed.is_empty(), "no position on {postgres} was {missed:?}");
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..cores().min(majors.len())).map(|_| scope.spawn(work)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("see the panic above"))
    })?;
    println!("Every seal agrees with PostgreSQL.");
    Ok(())
}
