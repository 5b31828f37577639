//! `cargo xtask`: sets up whatever a task needs, then runs it.

mod bench;
mod cargo;
mod deb;
mod demo;
mod fuzz;
mod test;

use std::process::ExitCode;

const USAGE: &str = "\
Usage: cargo xtask TASK [ARGS]

  demo                  Archive, back up, undo an UPDATE and restore a scratch server, showing each command
  test [ARGS]           Run the tests; ARGS, such as a filter or `-p CRATE`, go to the test runner
  setup                 Only install what the tests need
  bench NAME [ARGS]     Run a benchmark beside its peers; `bench --help` lists them
  oracle [ARGS]         Replay workloads natively and with PostgreSQL, and compare
  seals [N] [--seed S]  Seal restores at N positions on each major, and compare [default: 200]
  pasts [N] [--seed S]  Compare `open` with sealed restores at N targets on each major [default: 50]
  crashes [N]           Kill a primary and its receiver N times, and count the commits [default: 50]
  patroni               Take Patroni through a switchover, a failover, a rewind, a reinit and its bootstraps
  soak [ARGS]           Crash, fail over, back up, merge, sync, expire, open and restore under load
  deb [DIR]             Build the Debian package [default: in target/deb]
  faults [N] [--seed S] Push, back up, expire and sync under store faults and kill -9 [default: 1000 schedules]
  simulate [N] [--seed S] Check status, planning, expire and verify on seeded histories [default: a million]
  corpus NAME...        Record workloads for the benchmarks ahead of time
  fuzz [SECONDS] [NAME] Fuzz every target, or the named ones, for that long each [default: 60]

Environment:
  PGREEL_TEST_MAJORS    PostgreSQL majors to test, such as 15,18 [default: all]
  PGREEL_TEST_TOOLS     Where servers, peers and corpora are kept [default: /var/tmp/pgreel-tools*]
  PGREEL_TEST_BINARY    A pgreel for demo, bench and deb to use [default: build this checkout]
  CI=true               Fail if a major cannot be installed";

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let result = match args[..] {
        ["demo"] => demo::run(),
        ["test", ref rest @ ..] => test::run(rest),
        ["patroni"] => test::run(&["patroni::", "--", "--include-ignored"]),
        ["deb"] | ["deb", _] => {
            deb::build(args.get(1).map(AsRef::as_ref)).map(|package| println!("{}", package.display()))
        }
        ["setup"] => test::set_up().map(|coverage| println!("{coverage}")),
        ["bench", ref rest @ ..] => bench::run(rest),
        ["oracle" | "seals" | "pasts" | "crashes" | "faults" | "corpus" | "soak", ..] => bench::run(&args),
        ["simulate", ref rest @ ..] => bench::simulate(rest),
        ["fuzz", ref rest @ ..] => fuzz::run(rest),
        ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
