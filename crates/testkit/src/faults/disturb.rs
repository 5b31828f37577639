//! Running one command while things go wrong.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::{Fault, FaultyProxy, Outcome, Pgreel, Run, file_names};

/// Faults that no retry gets past, or that only a careful client sees through.
const HARSH: [Fault; 4] = [Fault::Status(403), Fault::Status(409), Fault::WebPage(200), Fault::WebPage(404)];

/// A repository, and the means to disturb it.
pub(super) struct Place {
    /// Reaches it without faults.
    pub clean: Pgreel,
    /// The directory that holds it and its copy, unless they are behind the proxy.
    pub root: PathBuf,
    /// The address of its copy.
    pub copy: String,
    pub proxy: Option<(FaultyProxy, Pgreel)>,
}

/// A process that another thread may kill. Its output is far shorter than a pipe.
#[derive(Clone, Default)]
struct Victim(Arc<Mutex<Option<Child>>>);

impl Victim {
    fn kill(&self) {
        let _ = self.0.lock().expect("a sound lock").as_mut().map(Child::kill);
    }

    fn run(&self, command: &mut Command, kill_after: Duration) -> Outcome {
        let child = || self.0.lock().expect("a sound lock");
        child().get_or_insert_with(|| {
            command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("start")
        });
        let began = Instant::now();
        while child().as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None))) {
            let left = kill_after.saturating_sub(began.elapsed());
            if left.is_zero() || began.elapsed() > Duration::from_secs(120) {
                self.kill();
                assert!(left.is_zero(), "{command:?} hangs");
            }
            std::thread::sleep(left.clamp(Duration::from_micros(100), Duration::from_millis(2)));
        }
        let output = child().take().and_then(|child| child.wait_with_output().ok());
        Outcome::of(command, output.expect("read its output"))
    }
}

impl Place {
    /// Also learns how long such a command takes in a directory.
    pub(super) fn run_undisturbed(&self, args: &[String], usual: &mut Duration) -> Outcome {
        let (began, outcome) = (Instant::now(), self.clean.run(args));
        if self.proxy.is_none() {
            *usual = if usual.is_zero() { began.elapsed() } else { (*usual * 3 + began.elapsed()) / 4 };
        }
        outcome
    }

    pub(super) fn run_disturbed(
        &self,
        args: &[String],
        time: Duration,
        changes: usize,
        random: &mut Rng,
        log: &mut dyn FnMut(String),
    ) -> Outcome {
        match &self.proxy {
            Some((proxy, pgreel)) => in_bucket(proxy, pgreel, args, changes, random, log),
            None => self.in_directory(args, time, random, log),
        }
    }

    fn in_directory(
        &self,
        args: &[String],
        time: Duration,
        random: &mut Rng,
        log: &mut dyn FnMut(String),
    ) -> Outcome {
        match random.u8(..6) {
            0 => {
                let (blocks, survives) = (1 << random.u32(..8), random.bool());
                log(format!(
                    "files end at {blocks} blocks, with {}",
                    if survives { "an error" } else { "death" }
                ));
                self.clean.with_file_limit(blocks, survives).args(args).outcome()
            }
            1 => {
                let folder = random.choice(folders(&self.root)).expect("the root is one");
                let mode = if random.bool() { 0o500 } else { 0o000 };
                log(format!("{} has mode {mode:o}", folder.display()));
                fs::set_permissions(&folder, Permissions::from_mode(mode)).expect("lock a folder");
                let outcome = self.clean.run(args);
                // An empty one may have been removed.
                let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
                outcome
            }
            _ => {
                // Little happens at first, while the program starts.
                let part = random.f64().sqrt();
                log(format!("killed after {part:.2} of its usual time"));
                Victim::default().run(self.clean.command().args(args), time.mul_f64(part))
            }
        }
    }
}

fn in_bucket(
    proxy: &FaultyProxy,
    pgreel: &Pgreel,
    args: &[String],
    changes: usize,
    random: &mut Rng,
    log: &mut dyn FnMut(String),
) -> Outcome {
    let (rate, at) = (random.f64() * 0.4, random.usize(..changes));
    let mut faults = Fault::TRANSIENT.to_vec();
    faults.extend(HARSH.iter().filter(|_| random.u8(..8) == 0));
    let (kills, outage) = match random.u8(..4) {
        0 => (false, None),
        1 => {
            (false, random.choice([Fault::Status(503), Fault::DropRequest, Fault::LoseReply, Fault::CutBody]))
        }
        _ => (true, None),
    };
    log(format!("{rate:.2} of requests fail; at change {at}: kill {kills}, outage {outage:?}"));

    let (victim, mut random, mut seen) = (Victim::default(), random.fork(), HashSet::new());
    let target = victim.clone();
    proxy.inject(move |request| {
        // Only a change leaves another state behind, so only changes are counted.
        if request.method != "GET" {
            seen.insert((request.method.clone(), request.target.clone()));
        }
        if seen.len() > at && kills {
            target.kill();
            // What it has sent may still arrive.
            Some(if random.bool() { Fault::LoseReply } else { Fault::DropRequest })
        } else if seen.len() > at && outage.is_some() {
            outage
        } else if random.f64() < rate {
            random.choice(&faults).copied()
        } else {
            (request.is_list() && random.u8(..4) == 0).then_some(Fault::ShortList(2))
        }
    });
    let outcome = victim.run(pgreel.env("PGREEL_RETRY_SECONDS", "0.05").command().args(args), Duration::MAX);
    proxy.settle();
    proxy.heal();
    outcome
}

fn folders(root: &Path) -> Vec<PathBuf> {
    let below = file_names(root).into_iter().map(|name| root.join(name)).filter(|path| path.is_dir());
    below.flat_map(|path| folders(&path)).chain([root.to_owned()]).collect()
}
