//! The long form of the test that no confirmed commit is lost to `kill -9`.

use std::time::{Instant, SystemTime};

use anyhow::Result;
use pgreel_bench::seconds;
use pgreel_testkit::{Crash, Crashes, Postgres, scratch};

use crate::end_to_end::Subject;

#[derive(clap::Args)]
pub struct Args {
    #[arg(default_value_t = 50)]
    rounds: usize,
    /// Chooses the moments [default: from the clock]
    #[arg(long)]
    seed: Option<u64>,
    /// A major version, or an installation's name
    #[arg(long, default_value = "18.6", value_name = "VERSION")]
    postgres: String,
    #[command(flatten)]
    subject: Subject,
}

pub fn run(args: &Args) -> Result<()> {
    let postgres = Postgres::find(&args.postgres)?;
    let (pgreel, repository) = (args.subject.stage(), scratch());
    let pgreel = pgreel.repo(repository.path());
    pgreel.run(["init"]).success();
    let seed = args.seed.unwrap_or(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    println!("PostgreSQL {postgres}, seed {seed}");

    let (began, mut crashes, mut total) = (Instant::now(), Crashes::new(&pgreel, &postgres, seed), 0);
    for (round, crash) in (1..=args.rounds).zip(Crash::ALL.into_iter().cycle()) {
        let confirmed = crashes.round(crash);
        println!("round {round}: {crash:?} killed after {confirmed} confirmed commits, all restored");
        total += confirmed;
    }
    println!(
        "None of {total} confirmed commits was lost in {} rounds ({}).",
        args.rounds,
        seconds(began.elapsed())
    );
    Ok(())
}
