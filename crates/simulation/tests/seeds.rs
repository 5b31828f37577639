//! The part of the simulation that runs with every change.

use pgreel_simulation::{Tally, run, run_all};

#[test]
fn status_planning_expire_and_verify_agree_on_2000_histories() {
    let tally = run_all(0..2000).unwrap_or_else(|failure| panic!("{failure}"));
    let Tally {
        points_reached,
        points_refused,
        branches_refused,
        points_kept,
        backups_expired,
        crashes,
        faults_found,
        points_in_copies,
        syncs_cut_off,
        objects_mended,
        packs_combined,
        bundles_harmed,
        reads_across_expire,
    } = tally;
    let counts = [
        points_reached,
        points_refused,
        branches_refused,
        points_kept,
        backups_expired,
        crashes,
        faults_found,
        points_in_copies,
        syncs_cut_off,
        packs_combined,
        reads_across_expire,
    ];
    assert!(
        counts.iter().all(|&count| count > 100) && objects_mended > 10 && bundles_harmed > 10,
        "a check had little to judge: {tally:?}"
    );
}

#[test]
fn a_synthetic_backup_is_not_anchored_on_the_branch_that_a_recovery_left() {
    let (steps, _) = run(551_811).unwrap_or_else(|failure| panic!("{failure}"));
    assert!(steps.iter().any(|step| step.starts_with("recovery in place")), "the seed tells another story");
}

#[test]
fn a_seed_replays_alone() {
    for seed in 0..20 {
        assert_eq!(run(seed).unwrap(), run(seed).unwrap());
    }
}
