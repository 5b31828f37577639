//! `cargo xtask pasts`.

use anyhow::{Result, ensure};
use pgreel_bench::oracle::pasts;
use pgreel_testkit::{Postgres, requested_majors};

use crate::end_to_end::Subject;

#[derive(clap::Args)]
pub struct Args {
    /// Targets on each major
    #[arg(default_value_t = 50)]
    count: usize,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Only the corpora with this in their name
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    #[command(flatten)]
    subject: Subject,
}

pub fn run(args: &Args) -> Result<()> {
    let majors = requested_majors().into_iter().map(Postgres::find).collect::<Result<Vec<_>, _>>()?;
    let pgreel = args.subject.stage();
    for postgres in &majors {
        let mut corpora = pasts::corpora(postgres.major());
        corpora.retain(|(workload, options)| options.corpus_name(workload).contains(&args.only));
        let tally =
            pasts::check(&pgreel, postgres, &corpora, args.count, args.seed + u64::from(postgres.major()))?;
        ensure!(tally.targets == args.count, "only {} targets were found on {postgres}", tally.targets);
        println!(
            "ok     {postgres}: {} targets, {} pages, {} indexes",
            tally.targets, tally.pages, tally.indexes
        );
    }
    println!("Every page that `open` serves equals a sealed restore's.");
    Ok(())
}
