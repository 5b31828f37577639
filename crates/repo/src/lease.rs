//! Leases tell `expire`, on any host, what running work uses, and tell new work to wait for `expire`.
//!
//! Each side writes its lease and then lists the others. Of two that start together, at least one sees the other. A new
//! lease holds everything. It is narrowed later and never widened, so what `expire` saw at its start stays true.

use std::fmt;
use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use pgreel_base::{Error, ErrorKind, Result, lock, random};
use pgreel_store::Clock;
use pgreel_wal::Lsn;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::backup::BackupId;
use crate::notes::host_name;
use crate::{Cluster, Note};

/// Others ignore a lease that has not been renewed for this long.
const LIFETIME_SECONDS: u32 = 600;
/// All other work waits for the lease of `expire`, so that one lapses soon after its holder was killed.
const EXPIRE_LIFETIME_SECONDS: u32 = 20;
const POLL: Duration = Duration::from_millis(500);

/// The leases of this process.
static TAKEN: Mutex<Vec<Weak<State>>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Work {
    Backup,
    Merge,
    Restore,
    Verify,
    Pin,
    Expire,
    Sync,
    /// A kind from a later release.
    #[serde(other)]
    Other,
}

impl Work {
    /// Whether it stores packs and maps, which no manifest names until it ends.
    pub fn makes_a_backup(self) -> bool {
        matches!(self, Work::Backup | Work::Merge)
    }
}

/// All that some work uses of what is stored already.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    /// These stay, and their packs are not rewritten.
    pub backups: Vec<BackupId>,
    /// On every timeline.
    pub wal: Range<Lsn>,
    /// It may use any pack or map, as when it took up the draft of an interrupted backup.
    pub draft: bool,
}

impl Hold {
    pub fn new(backups: impl IntoIterator<Item = BackupId>, wal: Range<Lsn>) -> Hold {
        Hold { backups: backups.into_iter().collect(), wal, draft: false }
    }
}

/// Who holds a lease, and what for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holder {
    pub work: Work,
    pub host: String,
    pub pid: u32,
    pub since: Timestamp,
    /// Equal for processes that see the same process ids.
    pid_space: Option<String>,
    hold: Option<Hold>,
    lifetime_seconds: Option<u32>,
}

impl Note for Holder {
    const FOLDER: &str = "leases";
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let work = format!("{:?}", self.work).to_lowercase();
        write!(f, "{work} (process {} on {}, since {:.0})", self.pid, self.host.escape_debug(), self.since)
    }
}

impl Holder {
    /// `None` if it holds everything.
    pub fn hold(&self) -> Option<&Hold> {
        self.hold.as_ref().filter(|_| self.work != Work::Other)
    }

    fn lifetime(&self) -> Duration {
        Duration::from_secs(self.lifetime_seconds.unwrap_or(LIFETIME_SECONDS).into())
    }

    /// The holder stops trusting its lease well before others ignore it.
    fn trusted_for(&self) -> Duration {
        self.lifetime() * 6 / 10
    }

    fn is_known_dead(&self) -> bool {
        let pid = i32::try_from(self.pid).ok().and_then(Pid::from_raw);
        let gone = |pid| rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH);
        self.pid_space.is_some() && self.pid_space == pid_space() && pid.is_some_and(gone)
    }
}

fn pid_space() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
}

/// Renewed in the background, and given up when dropped.
pub struct Lease {
    state: Arc<State>,
    renewer: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

struct State {
    cluster: Cluster,
    name: String,
    work: Work,
    /// Locked while the note is written.
    holder: Mutex<Holder>,
    /// A lapse is final: whatever the lease protected may have been removed meanwhile.
    trusted_until: Mutex<Timestamp>,
    /// Read by each step that relies on the lease, so that a signal does not release it under one.
    steps: RwLock<()>,
}

impl Cluster {
    /// Takes a lease on everything. Unless it is for `expire`, waits until no `expire` runs.
    pub fn lease(&self, work: Work) -> Result<Lease> {
        self.take_lease(work, None)
    }

    /// Takes a lease that never holds more than this. What it names may have been expired already.
    pub fn lease_on(&self, work: Work, hold: Hold) -> Result<Lease> {
        self.take_lease(work, Some(hold))
    }

    fn take_lease(&self, work: Work, hold: Option<Hold>) -> Result<Lease> {
        let holder = Holder {
            work,
            host: host_name(),
            pid: std::process::id(),
            since: self.repository().now(),
            pid_space: pid_space(),
            hold,
            lifetime_seconds: (work == Work::Expire).then_some(EXPIRE_LIFETIME_SECONDS),
        };
        let state = Arc::new(State {
            cluster: self.clone(),
            name: hex::encode(random::<8>()),
            work,
            trusted_until: Mutex::new(holder.since + holder.trusted_for()),
            holder: Mutex::new(holder),
            steps: RwLock::default(),
        });
        {
            let mut taken = lock(&TAKEN);
            taken.retain(|state| state.strong_count() > 0);
            taken.push(Arc::downgrade(&state));
        }
        self.put_note(&state.name, &*lock(&state.holder))?;

        let mut lease = Lease { state, renewer: None };
        if matches!(self.repository().clock(), Clock::System) {
            lease.start_renewing();
        }
        if work != Work::Expire {
            lease.wait_for_expire()?;
        }
        Ok(lease)
    }

    /// The work that is running, for one who has no lease. `now` is the store's time. Without it, no lease has lapsed.
    pub fn running_work(&self, now: Option<Timestamp>) -> Result<Vec<Holder>> {
        let mut running = Vec::new();
        for lease in self.list_notes::<Holder>()? {
            running.extend(self.holder_of(&lease.name, now.map(|now| now.duration_since(lease.modified)))?);
        }
        Ok(running)
    }

    /// `None` unless the lease is in force.
    fn holder_of(&self, name: &str, age: Option<SignedDuration>) -> Result<Option<Holder>> {
        // A lease from the future was written before the store's clock was set back.
        let age = age.unwrap_or_default().unsigned_abs();
        if age.as_secs() > LIFETIME_SECONDS.into() {
            return Ok(None);
        }
        Ok(self.note::<Holder>(name)?.filter(|holder| age <= holder.lifetime() && !holder.is_known_dead()))
    }
}

impl Lease {
    fn start_renewing(&mut self) {
        let ((stop, stopped), state) = (mpsc::channel(), self.state.clone());
        let interval = lock(&state.holder).lifetime() / 10;
        let renew = move || {
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) && state.is_held() {
                if let Err(error) = state.renew() {
                    tracing::warn!("cannot renew the lease: {error}");
                }
            }
        };
        self.renewer = Some((stop, thread::spawn(renew)));
    }

    fn wait_for_expire(&self) -> Result<()> {
        for polls in 0u64.. {
            let (_, others) = self.others()?;
            let Some(expire) = others.iter().find(|other| other.work == Work::Expire) else { break };
            if polls == 0 {
                tracing::info!("waiting for {expire}");
            }
            self.state.cluster.repository().sleep(POLL);
            // This lease's own time is the present against which the other one ages.
            if polls % 4 == 3 {
                self.renew()?;
            }
        }
        Ok(())
    }

    /// Leaves all but this to `expire`. Only the first call counts.
    pub fn narrow(&self, hold: Hold) {
        lock(&self.state.holder).hold.get_or_insert(hold);
        if let Err(error) = self.renew() {
            tracing::debug!("the lease holds everything until it is renewed: {error}");
        }
    }

    /// With the system's clock, a thread does this.
    pub fn renew(&self) -> Result<()> {
        self.state.renew()
    }

    /// Fails if the store cannot keep two writers apart, and another `sync` is writing packs into it.
    pub fn ensure_single_writer(&self) -> Result<()> {
        let repository = self.state.cluster.repository();
        if repository.has_single_writer()
            && let Some(other) = self.others()?.1.iter().find(|other| other.work == Work::Sync)
        {
            let message = format!("{} takes one writer at a time, and has {other}", repository.location());
            return Err(Error::new(ErrorKind::Unavailable, message).with_hint("run this again later."));
        }
        Ok(())
    }

    /// Whether the lease has been held without a break.
    pub fn is_held(&self) -> bool {
        self.state.is_held()
    }

    /// Does a step that relies on the lease, or fails if that has lapsed.
    pub fn while_held<T>(&self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        let _step = self.state.steps.read().unwrap_or_else(PoisonError::into_inner);
        // `expire` takes millions of steps, and its frequent renewals look for it.
        if self.state.work != Work::Expire {
            self.state.notice_removal()?;
        }
        if self.is_held() { step() } else { Err(lapsed()) }
    }

    /// The store's time when this lease was last written, and the other work that is running on this cluster's data.
    /// Removes the leases of work that is not.
    pub fn others(&self) -> Result<(Timestamp, Vec<Holder>)> {
        let State { cluster, name, .. } = &*self.state;
        let listed = cluster.list_notes::<Holder>()?;
        // Ages are measured against this lease's own time in the store, so no two hosts' clocks are compared.
        let now = listed.iter().find(|lease| lease.name == *name).ok_or_else(lapsed)?.modified;
        let mut running = Vec::new();
        for lease in listed.iter().filter(|lease| lease.name != *name) {
            match cluster.holder_of(&lease.name, Some(now.duration_since(lease.modified)))? {
                Some(holder) => running.push(holder),
                // A writer that may not delete can still work.
                None => _ = cluster.delete_note::<Holder>(&lease.name),
            }
        }
        Ok((now, running))
    }
}

fn lapsed() -> Error {
    Error::new(
        ErrorKind::Unavailable,
        "this work lost its lease, because the repository was out of reach, this host slept or a clock jumped",
    )
    .with_hint("run it again.")
}

impl State {
    fn is_held(&self) -> bool {
        self.cluster.repository().now() <= *lock(&self.trusted_until)
    }

    /// Whoever takes a lease for lapsed removes it. If the store's clock has jumped, only that tells its holder.
    fn notice_removal(&self) -> Result<()> {
        if self.cluster.note::<Holder>(&self.name)?.is_none() {
            *lock(&self.trusted_until) = Timestamp::MIN;
        }
        Ok(())
    }

    fn renew(&self) -> Result<()> {
        let holder = lock(&self.holder);
        let began = self.cluster.repository().now();
        self.notice_removal()?;
        if self.is_held() {
            self.cluster.put_note(&self.name, &*holder)?;
        }
        if !self.is_held() {
            *lock(&self.trusted_until) = Timestamp::MIN;
            return Err(lapsed());
        }
        *lock(&self.trusted_until) = began + holder.trusted_for();
        Ok(())
    }

    fn release(&self) {
        if let Err(error) = self.cluster.delete_note::<Holder>(&self.name) {
            tracing::warn!("cannot give up the lease, so it will lapse by itself: {error}");
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((stop, renewer)) = self.renewer.take() {
            drop(stop);
            let _ = renewer.join();
        }
        // After a signal this blocks, so the work does not report the loss of its lease while the process ends.
        let _holder = lock(&self.state.holder);
        self.state.release();
    }
}

/// Gives up every lease of a process that is about to end. Steps that rely on one finish first. From then on, any
/// thread that wants a lease or such a step blocks for ever.
pub fn release_leases_for_exit() {
    let taken = lock(&TAKEN);
    for state in taken.iter().filter_map(Weak::upgrade) {
        std::mem::forget((state.steps.write(), lock(&state.holder)));
        state.release();
    }
    std::mem::forget(taken);
}
