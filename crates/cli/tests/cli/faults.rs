//! A few of the schedules that `cargo xtask faults` runs by the thousand.

use pgreel_testkit::faults::Schedules;

use crate::support::binary;

#[test]
fn faults_and_kills_lose_nothing_that_was_acknowledged() {
    let mut schedules = Schedules::new(&binary());
    (0..12).for_each(|seed| schedules.run(seed, &mut |line| println!("seed {seed}: {line}")));
    let tally = schedules.tally;
    assert!(tally.killed != [0; 4] && tally.faulty_requests > 0 && tally.restores > 0, "{tally:?}");
    assert!(tally.killed[3] + tally.failed[3] > 0, "no sync was cut off: {tally:?}");
}
