//! Runs seeded schedules of store faults and `kill -9`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use anyhow::{Result, ensure};
use pgreel_bench::Table;
use pgreel_testkit::faults::Schedules;
use pgreel_testkit::{newest, tools};

use crate::end_to_end::Subject;

#[derive(clap::Args)]
pub struct Args {
    /// How many schedules to run
    #[arg(default_value_t = 1000)]
    count: u32,
    /// The seed of the first; the others count up from it
    #[arg(long, default_value_t = 0)]
    seed: u32,
    /// Print every step, and not only those of a schedule that fails
    #[arg(long)]
    verbose: bool,
    #[command(flatten)]
    subject: Subject,
}

pub fn run(args: &Args) -> Result<()> {
    // Tools can be installed only while this may still be root.
    tools::minio()?;
    newest();
    let mut schedules = Schedules::new(&args.subject.stage());
    let (began, mut broken) = (Instant::now(), Vec::new());
    for (done, seed) in (1..=args.count).zip(u64::from(args.seed)..) {
        let mut steps = Vec::new();
        let result = catch_unwind(AssertUnwindSafe(|| schedules.run(seed, &mut |step| steps.push(step))));
        if result.is_err() || args.verbose {
            eprintln!("The steps of seed {seed}:\n{}\n", steps.join("\n"));
        }
        broken.extend(result.is_err().then_some(seed));
        if done % 100 == 0 {
            eprintln!("{done} schedules, {} failed", broken.len());
        }
    }

    let tally = &schedules.tally;
    let title = format!("{} schedules from seed {}, in {:.0?}", args.count, args.seed, began.elapsed());
    let mut table = Table::new(title, &["command", "succeeded", "gave up", "killed"]);
    for (kind, name) in ["wal push", "backup", "expire", "sync"].into_iter().enumerate() {
        let [succeeded, failed, killed] =
            [tally.succeeded, tally.failed, tally.killed].map(|all| all[kind].to_string());
        table.row([name.to_owned(), succeeded, failed, killed]);
    }
    table.print();
    println!(
        "{} requests met a fault. {} restores and {} segments were compared.",
        tally.faulty_requests, tally.restores, tally.fetches
    );
    ensure!(
        broken.is_empty(),
        "these seeds failed: {broken:?}\n  hint: `cargo xtask faults 1 --seed S` repeats one."
    );
    Ok(())
}
