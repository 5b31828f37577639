//! Leases tell `expire`, on any host, that work is running, and tell that work to wait for `expire`.
//!
//! Each side writes its lease and then lists the others. Of two that start together, at least one sees the other.

use std::fmt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use pgreel_base::{Error, Result, lock, random, refused};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::{Cluster, Note};

const RENEWAL: Duration = Duration::from_secs(60);
/// Others ignore a lease that has not been renewed for this long.
const LIFETIME: SignedDuration = SignedDuration::from_mins(10);
/// Its holder stops trusting it well before that.
const TRUSTED: SignedDuration = SignedDuration::from_mins(6);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Work {
    Backup,
    Merge,
    Restore,
    Verify,
    Pin,
    Expire,
    /// A kind from a later release.
    #[serde(other)]
    Other,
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
    fn is_known_dead(&self, observer: &Holder) -> bool {
        let pid = i32::try_from(self.pid).ok().and_then(Pid::from_raw);
        let gone = |pid| rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH);
        self.pid_space.is_some() && self.pid_space == observer.pid_space && pid.is_some_and(gone)
    }
}

fn pid_space() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
}

/// Renewed in the background, and given up when dropped.
pub struct Lease {
    cluster: Cluster,
    name: String,
    holder: Holder,
    trusted_until: Arc<Mutex<Timestamp>>,
    renewer: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Cluster {
    /// Takes a lease. Unless it is for `expire`, waits until no `expire` runs.
    pub fn lease(&self, work: Work) -> Result<Lease> {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let holder =
            Holder { work, host, pid: std::process::id(), since: Timestamp::now(), pid_space: pid_space() };
        let name = hex::encode(random::<8>());
        self.put_note(&name, &holder)?;

        let trusted_until = Arc::new(Mutex::new(holder.since + TRUSTED));
        let mut lease = Lease { cluster: self.clone(), name, holder, trusted_until, renewer: None };
        lease.start_renewing();
        let mut announced = false;
        while work != Work::Expire
            && let Some(expire) = lease.others()?.into_iter().find(|other| other.work == Work::Expire)
        {
            if !std::mem::replace(&mut announced, true) {
                tracing::info!("waiting for {expire}");
            }
            thread::sleep(Duration::from_millis(500));
        }
        Ok(lease)
    }
}

impl Lease {
    fn start_renewing(&mut self) {
        let (stop, stopped) = mpsc::channel();
        let (cluster, name, holder) = (self.cluster.clone(), self.name.clone(), self.holder.clone());
        let trusted_until = self.trusted_until.clone();
        let renew = move || {
            while stopped.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
                let began = Timestamp::now();
                match cluster.put_note(&name, &holder) {
                    // A lapse is final: whatever the lease protected may have been removed meanwhile.
                    Ok(()) if Timestamp::now() > *lock(&trusted_until) => return,
                    Ok(()) => *lock(&trusted_until) = began + TRUSTED,
                    Err(error) => tracing::warn!("cannot renew the lease: {error}"),
                }
            }
        };
        self.renewer = Some((stop, thread::spawn(renew)));
    }

    /// Fails unless the lease has been held without a break. Call it before each step that relies on it.
    pub fn confirm(&self) -> Result<()> {
        if Timestamp::now() > *lock(&self.trusted_until) {
            return Err(refused!(
                "this work lost its lease, because the repository was out of reach or this host slept"
            )
            .with_hint("run it again."));
        }
        Ok(())
    }

    /// The other work that is running on this cluster's data. Removes the leases of work that is not.
    pub fn others(&self) -> Result<Vec<Holder>> {
        let listed = self.cluster.list_notes::<Holder>()?;
        // Ages are measured against this lease's own time in the store, so no two hosts' clocks are compared.
        let own = listed.iter().find(|lease| lease.name == self.name);
        let now = own
            .ok_or_else(|| Error::missing(self.cluster.key(format_args!("leases/{}", self.name))))?
            .modified;
        let mut running = Vec::new();
        for lease in listed.iter().filter(|lease| lease.name != self.name) {
            let lapsed = now.duration_since(lease.modified) > LIFETIME;
            match if lapsed { None } else { self.cluster.note::<Holder>(&lease.name)? } {
                Some(holder) if !holder.is_known_dead(&self.holder) => running.push(holder),
                // A writer that may not delete can still work.
                _ => _ = self.cluster.delete_note::<Holder>(&lease.name),
            }
        }
        Ok(running)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((stop, renewer)) = self.renewer.take() {
            drop(stop);
            let _ = renewer.join();
        }
        if let Err(error) = self.cluster.delete_note::<Holder>(&self.name) {
            tracing::warn!("cannot give up the lease, so it will lapse by itself: {error}");
        }
    }
}
