//! Seeded schedules of `wal push`, `backup`, `expire` and `sync` that meet store faults and `kill -9`.
//!
//! A schedule works through a [`Miniature`] in a new repository and stops at a random step, which is disturbed and
//! not repeated. Then nothing that was acknowledged may be lost, and every listed backup must restore, from the copy too. A seed fixes the
//! steps and their faults, but not the order in which a process's threads meet them.

mod disturb;

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;

use crate::{FaultyProxy, Miniature, Minio, Outcome, Pgreel, TempDir, copy_tree, scratch};
use disturb::Place;

/// About the most that each kind of step writes and deletes in a bucket.
const MOST_CHANGES: [usize; 4] = [3, 7, 12, 20];

#[derive(Clone, Debug)]
enum Step {
    Push(std::ops::Range<usize>),
    Backup { base: usize, full: bool },
    Expire { keep: usize },
    Sync,
}

impl Step {
    fn kind(&self) -> usize {
        match self {
            Step::Push(_) => 0,
            Step::Backup { .. } => 1,
            Step::Expire { .. } => 2,
            Step::Sync => 3,
        }
    }
}

/// What the schedules so far have met, as proof that they meet something.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// For push, backup, expire and sync: how many were killed before they ended.
    pub killed: [u64; 4],
    /// How many of each gave up with an error.
    pub failed: [u64; 4],
    /// How many of each succeeded.
    pub succeeded: [u64; 4],
    pub faulty_requests: usize,
    pub restores: u64,
    pub fetches: u64,
}

pub struct Schedules {
    pgreel: Pgreel,
    miniature: Miniature,
    minio: Minio,
    /// An empty encrypted repository and its key, to copy. Making one takes longer than a schedule.
    encrypted: TempDir,
    /// How long each kind of step takes in a directory.
    usual: [Duration; 4],
    pub tally: Tally,
}

/// What a repository has promised.
#[derive(Default)]
struct Promises {
    segments: BTreeSet<usize>,
    /// The bases of the backups that must be listed, in order. One may occur twice.
    backups: Vec<usize>,
    may_have_gaps: bool,
    /// Present once a `sync` has been begun.
    copy: Option<Box<Promises>>,
}

impl Schedules {
    pub fn new(pgreel: &Pgreel) -> Schedules {
        let (encrypted, pgreel) = (scratch(), pgreel.env("PGREEL_JOBS", "2"));
        let init =
            pgreel.repo(encrypted.path().join("repo")).env("PGREEL_KEY_FILE", encrypted.path().join("key"));
        init.env("PGREEL_PASSPHRASE", "for faults").run(["init", "--encrypt"]).success();
        let usual = [Duration::ZERO; 4];
        let mut schedules = Schedules {
            pgreel,
            miniature: Miniature::get(),
            minio: Minio::start(),
            encrypted,
            usual,
            tally: Tally::default(),
        };
        // A rehearsal shows how long the steps take, so that the first kills are spread as well as later ones.
        let (dir, mut promises) = (scratch(), Promises::default());
        let place = schedules.new_repository(0, dir.path());
        let backup = |base| Step::Backup { base, full: false };
        let push = |base: usize| Step::Push(schedules.miniature.needs[base].clone());
        for step in [push(0), backup(0), push(1), backup(1), Step::Sync, Step::Expire { keep: 1 }] {
            schedules.attempt(&place, &step, None, &mut promises, &mut drop);
        }
        Schedules { tally: Tally::default(), ..schedules }
    }

    /// Runs one schedule: in a bucket if the seed is odd, else in a directory, and with a copy if 3 divides it.
    /// Each step is told to `log`.
    ///
    /// # Panics
    ///
    /// If a promise is broken.
    pub fn run(&mut self, seed: u64, log: &mut dyn FnMut(String)) {
        let (mut random, dir) = (Rng::with_seed(seed), scratch());
        let place = self.new_repository(seed, dir.path());
        let (steps, mut promises) = (self.plan(seed.is_multiple_of(3), &mut random), Promises::default());
        for (index, step) in steps.iter().enumerate() {
            let is_last = index + 1 == steps.len();
            let mut disturbed = is_last || random.bool();
            // As a server does, WAL is pushed until it is stored. Other work that fails may just be left.
            while !self.attempt(&place, step, disturbed.then_some(&mut random), &mut promises, log)
                && !is_last
                && (matches!(step, Step::Push(_)) || random.bool())
            {
                disturbed = random.bool();
            }
        }
        self.check(&place.clean, &promises);
        self.check_copy(&place, &promises);
        // Whatever was left half done must neither block nor mislead later work.
        if random.u8(..3) == 0 {
            let again = steps.last().cloned().into_iter().chain([Step::Expire { keep: 1 }]);
            again.for_each(|step| _ = self.attempt(&place, &step, None, &mut promises, log));
            self.check(&place.clean, &promises);
        }
        if promises.copy.is_some() {
            self.attempt(&place, &Step::Sync, None, &mut promises, log);
            if place.proxy.is_none() {
                std::fs::remove_dir_all(dir.path().join("repo")).expect("delete the first repository");
            }
            self.check_copy(&place, &promises);
        }
        self.tally.faulty_requests += place.proxy.as_ref().map_or(0, |(proxy, _)| proxy.faults_injected());
    }

    fn new_repository(&self, seed: u64, dir: &std::path::Path) -> Place {
        let (root, copy) = (dir.join("repo"), dir.join("copy").display().to_string());
        if seed % 4 == 2 {
            copy_tree(&self.encrypted.path().join("repo"), &root);
            let clean = self.pgreel.repo(&root).env("PGREEL_KEY_FILE", self.encrypted.path().join("key"));
            return Place { clean, root: dir.into(), copy, proxy: None };
        }
        let place = if seed.is_multiple_of(2) {
            Place { clean: self.pgreel.repo(&root), root: dir.into(), copy, proxy: None }
        } else {
            let clean = self.pgreel.repo(self.minio.url(&seed.to_string())).envs(self.minio.env());
            let proxy = FaultyProxy::start(&self.minio);
            let faulty = clean.envs(proxy.env());
            Place { clean, root, copy: self.minio.url(&format!("{seed}-copy")), proxy: Some((proxy, faulty)) }
        };
        place.clean.run(["init"]).success();
        place
    }

    fn plan(&self, has_copy: bool, random: &mut Rng) -> Vec<Step> {
        let (mut steps, mut pushed) = (Vec::new(), self.miniature.needs[0].start);
        for (base, needs) in self.miniature.needs.iter().enumerate() {
            steps.push(Step::Push(pushed..needs.end));
            steps.push(Step::Backup { base, full: random.u8(..4) == 0 });
            steps.extend(has_copy.then_some(Step::Sync));
            if base > 0 && random.u8(..4) != 0 {
                steps.push(Step::Expire { keep: random.usize(1..=2) });
            }
            pushed = needs.end;
        }
        steps.truncate(random.usize(1..=steps.len()).max(random.usize(1..=steps.len())));
        steps
    }

    /// Returns whether the step succeeded, as it must unless it is disturbed.
    fn attempt(
        &mut self,
        place: &Place,
        step: &Step,
        disturbance: Option<&mut Rng>,
        promises: &mut Promises,
        log: &mut dyn FnMut(String),
    ) -> bool {
        let mut args = match *step {
            Step::Push(ref segments) => self.miniature.push(segments.clone()),
            Step::Backup { base, full } => {
                let args = ["backup".into(), "--adopt".into(), self.miniature.base(base)];
                args.into_iter().chain(full.then(|| "--full".into())).collect()
            }
            Step::Expire { keep } => {
                // From here on, all but the newest backups and the WAL from the oldest of those may go.
                let listed = self.listed(&place.clean, promises);
                promises.backups =
                    listed[listed.len().saturating_sub(keep)..].iter().map(|(base, _)| *base).collect();
                let first = promises.backups.first().map_or(0, |&base| self.miniature.needs[base].start);
                promises.segments.retain(|&segment| segment >= first);
                // Only a `sync` that came far enough has told `expire` of the copy.
                promises.copy.iter_mut().for_each(|copy| copy.may_have_gaps |= copy.segments.is_empty());
                vec!["expire".into(), "--keep".into(), keep.to_string()]
            }
            Step::Sync => vec!["sync".into(), place.copy.clone()],
        };
        args.push("--json".into());
        let usual = &mut self.usual[step.kind()];
        let outcome = match disturbance {
            Some(random) => {
                place.run_disturbed(&args, *usual, MOST_CHANGES[step.kind()], random, &mut |what| {
                    log(format!("{step:?}, {what}"))
                })
            }
            None => {
                log(format!("{step:?}"));
                place.run_undisturbed(&args, usual).success()
            }
        };
        log(format!("  {}: {}", outcome.status, outcome.stderr.trim_end()));
        self.note(step, &outcome, promises);
        outcome.status.success()
    }

    fn note(&mut self, step: &Step, outcome: &Outcome, promises: &mut Promises) {
        let counts = match outcome.status.code() {
            None => &mut self.tally.killed,
            Some(0) => &mut self.tally.succeeded,
            Some(_) => &mut self.tally.failed,
        };
        counts[step.kind()] += 1;
        assert!(
            outcome.status.code().is_none_or(|code| code <= 1) && !outcome.stderr.contains("panicked"),
            "{outcome}"
        );
        match step {
            // A push that fails still says which of its files are stored.
            Step::Push(segments) => {
                let report: Value = serde_json::from_str(&outcome.stdout).unwrap_or_default();
                let stored = report["files"].as_array().cloned().unwrap_or_default();
                let is_stored = |&index: &usize| {
                    outcome.status.success()
                        || stored.iter().any(|file| file["name"] == self.miniature.name(index))
                };
                promises.may_have_gaps = !outcome.status.success();
                promises.segments.extend(segments.clone().filter(is_stored));
            }
            Step::Backup { base, .. } if outcome.status.success() => promises.backups.push(*base),
            Step::Sync => {
                let copy = promises.copy.get_or_insert_default();
                copy.may_have_gaps |= promises.may_have_gaps;
                if outcome.status.success() {
                    copy.segments.extend(&promises.segments);
                    copy.backups =
                        Vec::from_iter(BTreeSet::from_iter([&copy.backups[..], &promises.backups].concat()));
                }
            }
            _ => {}
        }
    }

    /// The base and the id of each backup, oldest first. All that were promised are among them.
    fn listed(&self, pgreel: &Pgreel, promises: &Promises) -> Vec<(usize, String)> {
        let status = pgreel.run(["status", "--json"]).json();
        let backups = status["clusters"][0]["backups"].as_array().cloned().unwrap_or_default();
        let text = |backup: &Value, field| backup[field].as_str().expect("a backup's field").to_owned();
        let identify = |backup| (self.miniature.starting_at(&text(backup, "start_lsn")), text(backup, "id"));
        let mut listed: Vec<_> = backups.iter().map(identify).collect();
        listed.sort();
        let mut bases = listed.iter().map(|(base, _)| base);
        let all_there = promises.backups.iter().all(|promised| bases.any(|base| base == promised));
        assert!(
            all_there,
            "backups of {:?} were promised, but these are listed: {listed:?}",
            promises.backups
        );
        listed
    }

    /// A `sync` that was cut off early may not have made the copy yet.
    fn check_copy(&mut self, place: &Place, promises: &Promises) {
        let (Some(promised), pgreel) = (&promises.copy, place.clean.repo(&place.copy)) else { return };
        if !promised.segments.is_empty()
            || pgreel.run(["status", "--json"]).json()["error"]["kind"] != "no_repository"
        {
            self.check(&pgreel, promised);
        }
    }

    fn check(&mut self, pgreel: &Pgreel, promises: &Promises) {
        let (mut segments, listed) = (promises.segments.clone(), self.listed(pgreel, promises));
        for (base, id) in &listed {
            self.miniature.assert_restores(pgreel, id, *base);
            segments.extend(self.miniature.needs[*base].clone());
        }
        segments.iter().for_each(|&segment| self.miniature.assert_fetches(pgreel, segment));
        // A push that is cut off may leave a gap, and nothing may leave damage.
        let verified = pgreel.run(["verify", "--json"]);
        let report = verified.json();
        let is_clear = |list: &Value| list.as_array().is_none_or(Vec::is_empty);
        let only_gaps = is_clear(&report["faults"])
            && ["faults", "broken_backups", "damage"]
                .iter()
                .all(|list| is_clear(&report["clusters"][0][list]));
        assert!(verified.status.success() || (promises.may_have_gaps && only_gaps), "{verified}");
        self.tally.restores += listed.len() as u64;
        self.tally.fetches += segments.len() as u64;
    }
}
