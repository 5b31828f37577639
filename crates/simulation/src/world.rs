//! The servers, the store and the clocks, and what can happen to them.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use pgreel_history::{ClusterHistory, Goal, Plan, Target};
use pgreel_ops::intake::{self, Edges};
use pgreel_repo::backup::{BackupId, BackupKind};
use pgreel_repo::notes::{Confirmation, Refutation};
use pgreel_repo::{Cluster, Identity, Repository, SystemId};
use pgreel_store::{Clock, Memory, Store};
use pgreel_wal::{Lsn, Major, Timeline};

use crate::backups::{Backup, NewBackup};
use crate::copy::SecondRepository;
use crate::server::{File, Kind, SYSTEM_ID, Server, segment_size};

/// One seed in so many has a second repository, which makes its history cost several times as much.
const SEEDS_PER_COPY: u64 = 10;
/// One seed in so many has backups with enough packs for `expire` to combine them.
const SEEDS_PER_MANY_TABLES: u64 = 3;

/// How often each check had something to judge. A run in which one is 0 has proven little.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub points_reached: u64,
    pub points_refused: u64,
    pub branches_refused: u64,
    pub points_kept: u64,
    pub backups_expired: u64,
    pub crashes: u64,
    pub faults_found: u64,
    pub points_in_copies: u64,
    pub syncs_cut_off: u64,
    pub objects_mended: u64,
    pub packs_combined: u64,
    pub bundles_harmed: u64,
    pub reads_across_expire: u64,
}

impl Tally {
    pub fn plus(self, other: Tally) -> Tally {
        Tally {
            points_reached: self.points_reached + other.points_reached,
            points_refused: self.points_refused + other.points_refused,
            branches_refused: self.branches_refused + other.branches_refused,
            points_kept: self.points_kept + other.points_kept,
            backups_expired: self.backups_expired + other.backups_expired,
            crashes: self.crashes + other.crashes,
            faults_found: self.faults_found + other.faults_found,
            points_in_copies: self.points_in_copies + other.points_in_copies,
            syncs_cut_off: self.syncs_cut_off + other.syncs_cut_off,
            objects_mended: self.objects_mended + other.objects_mended,
            packs_combined: self.packs_combined + other.packs_combined,
            bundles_harmed: self.bundles_harmed + other.bundles_harmed,
            reads_across_expire: self.reads_across_expire + other.reads_across_expire,
        }
    }
}

pub struct World {
    pub random: fastrand::Rng,
    pub store: Memory,
    /// As the host that runs the jobs sees it.
    pub cluster: Cluster,
    pub copy: Option<SecondRepository>,
    /// The servers' clock is right. The store's and the host's run at its pace, from wherever they were set.
    pub now: Timestamp,
    clocks: [Clock; 2],
    /// By timeline, from 1.
    pub servers: Vec<Server>,
    pub production: usize,
    /// The copy that archives beside production, until it is abandoned.
    pub stray: Option<usize>,
    pub backups: Vec<Backup>,
    pub tables: usize,
    pub pinned: BTreeSet<BackupId>,
    /// Whether anything was removed from the store or altered in it, other than by a job.
    pub is_harmed: bool,
    pub steps: Vec<String>,
    pub tally: Tally,
}

impl World {
    pub fn new(seed: u64) -> Result<World> {
        let (mut random, now) =
            (fastrand::Rng::with_seed(seed), "2026-03-14T09:30:00.25Z".parse::<Timestamp>()?);
        let errors =
            [(); 2].map(|()| SignedDuration::from_hours([0, 0, 0, 1, -1, 9000, -9000][random.usize(..7)]));
        let clocks = errors.map(|error| Clock::manual(now + error));
        let store = Memory::new(clocks[0].clone());
        let identity =
            Identity { system_id: SystemId(SYSTEM_ID), major: Major::V18, segment_size: segment_size() };
        Ok(World {
            cluster: Repository::in_memory(&store, clocks[1].clone())?.register(identity)?,
            copy: (seed % SEEDS_PER_COPY == 1).then(|| SecondRepository::new(&clocks)).transpose()?,
            random,
            store,
            now,
            clocks,
            servers: vec![Server::first()],
            production: 0,
            stray: None,
            backups: Vec::new(),
            tables: if seed.is_multiple_of(SEEDS_PER_MANY_TABLES) { 10 } else { 1 },
            pinned: BTreeSet::new(),
            is_harmed: false,
            steps: vec![format!(
                "the store's clock is off by {:#}, and the host's by {:#}",
                errors[0], errors[1]
            )],
            tally: Tally::default(),
        })
    }

    pub fn live(&mut self) -> Result<()> {
        self.back_up(0)?;
        for _ in 0..self.random.usize(4..16) {
            let server = self
                .stray
                .filter(|&it| self.servers[it].is_running && self.random.u8(..3) == 0)
                .unwrap_or(self.production);
            match self.random.u8(..100) {
                0..28 => self.work(server)?,
                28..48 => self.back_up(server)?,
                48..56 => self.merge()?,
                56..62 => self.fail_over()?,
                62..67 => self.recover(true)?,
                67..73 => self.recover(false)?,
                73..76 => self.abandon_stray()?,
                76..78 => self.run_minimal(server)?,
                78..85 => self.harm()?,
                85..88 => self.pin()?,
                _ => self.expire()?,
            }
            self.tend_copy()?;
        }
        if self.random.bool() {
            self.expire()?;
            // Few histories would otherwise go on for long after their first bundle.
            if self.tables > 1 && self.random.bool() {
                self.harm_in("/packs/bundle")?;
                self.tend_copy()?;
                self.expire()?;
            }
        }
        self.check_all()?;
        self.check_copy()
    }

    /// Lets up to so many seconds pass.
    pub fn wait(&mut self, seconds: u64) {
        let duration = Duration::from_millis(self.random.u64(1..seconds * 1000));
        self.pass(duration);
    }

    pub fn pass(&mut self, duration: Duration) {
        self.now += duration;
        self.clocks.iter().for_each(|clock| clock.sleep(duration));
    }

    fn write(&mut self, server: usize, kind: Kind) -> std::ops::Range<Lsn> {
        self.wait(2);
        self.servers[server].write(kind, self.now)
    }

    fn commit(&mut self, server: usize) {
        self.wait(2 * 24 * 3600);
        let lsn = self.write(server, Kind::Commit).start;
        self.steps.push(format!("timeline {} commits at {lsn}, {}", server + 1, self.now));
    }

    fn push(&mut self, file: &File) -> Result<()> {
        Edges::default().acknowledge(intake::store(self.cluster.clone(), file, false)?)?;
        self.steps.push(format!("{} is archived", file.name));
        Ok(())
    }

    /// Archives the ready segments in any order, but for `left` of them.
    fn archive(&mut self, server: usize, left: usize) -> Result<()> {
        while self.servers[server].ready.len() > left {
            let ready = &mut self.servers[server].ready;
            let file = ready.remove(self.random.usize(..ready.len()));
            self.push(&file)?;
        }
        Ok(())
    }

    fn work(&mut self, server: usize) -> Result<()> {
        for _ in 0..self.random.usize(1..3) {
            match self.random.u8(..5) {
                0 => _ = self.write(server, Kind::Checkpoint),
                _ => self.commit(server),
            }
            if self.random.u8(..3) > 0 {
                self.write(server, Kind::Switch);
            }
        }
        let left = usize::from(self.random.u8(..4) == 0);
        self.archive(server, left)
    }

    fn run_minimal(&mut self, server: usize) -> Result<()> {
        let lsn = self.write(server, Kind::MinimalWal).start;
        self.steps.push(format!("timeline {} runs with wal_level = minimal at {lsn}", server + 1));
        self.write(server, Kind::Switch);
        self.archive(server, 0)
    }

    fn back_up(&mut self, server: usize) -> Result<()> {
        self.wait(24 * 3600);
        let start = self.write(server, Kind::Checkpoint).start;
        if self.random.u8(..4) == 0 {
            self.commit(server);
            self.write(server, Kind::Switch);
        }
        let end = self.write(server, Kind::BackupEnd(start)).end;
        let error = SignedDuration::from_hours(if self.random.u8(..10) == 0 { 20_000 } else { 0 });
        let time = self.now + error;
        self.write(server, Kind::Switch);
        self.archive(server, 0)?;
        let parent = self.backups.last().filter(|_| self.random.u8(..4) > 0).cloned();
        let parent = parent.filter(|parent| self.cluster.backup_info(&parent.info.id).is_ok());
        self.publish(NewBackup {
            number: self.backups.len(),
            kind: if parent.is_some() { BackupKind::Incremental } else { BackupKind::Full },
            parent: parent.as_ref(),
            timeline: self.servers[server].timeline,
            wal: start..end,
            time,
            corrupt_pages: u64::from(self.random.clone().u8(..12) == 0),
            tables: self.tables,
        })
    }

    /// Now and then the job dies part of the way.
    fn publish(&mut self, new: NewBackup) -> Result<()> {
        let changes = (self.random.u8(..10) == 0).then(|| self.random.u64(..2));
        self.store.limit_changes(changes);
        let published = new.publish(&self.cluster);
        self.store.limit_changes(None);
        match published {
            Ok(backup) => {
                let info = &backup.info;
                self.steps.push(format!(
                    "{:?} backup {} of timeline {}, from {} to {}, with {} corrupt pages",
                    info.kind, info.id, info.timeline, info.start_lsn, info.end_lsn, info.corrupt_pages
                ));
                self.backups.push(backup);
            }
            Err(_) if changes.is_some() => self.steps.push("a backup dies".into()),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Rolls forward to a new checkpoint whichever backup a merge would, and now and then drills the result.
    fn merge(&mut self) -> Result<()> {
        let server = self.production;
        self.commit(server);
        let (wal, time) = (self.write(server, Kind::Checkpoint), self.now);
        self.write(server, Kind::Switch);
        self.archive(server, 0)?;
        let timeline = self.servers[server].timeline;
        let goal = Goal { target: Target::Lsn(wal.start), timeline: Some(timeline), ..Goal::default() };
        let Ok(plan) = Plan::make(&ClusterHistory::take(&self.cluster)?, &goal) else { return Ok(()) };
        let (parent, number) =
            (self.backups.iter().find(|it| it.info.id == plan.backup.id).cloned(), self.backups.len());
        let corrupt_pages = plan.backup.corrupt_pages;
        self.publish(NewBackup {
            number,
            kind: BackupKind::Synthetic,
            parent: parent.as_ref(),
            timeline,
            wal,
            time,
            corrupt_pages,
            tables: self.tables,
        })?;
        let Some(id) = self.backups.get(number).map(|made| made.info.id.clone()) else { return Ok(()) };
        match self.random.u8(..4) {
            0 => self
                .cluster
                .put_note(id.as_str(), &Confirmation { time })
                .map(|()| self.steps.push(format!("{id} is confirmed")))?,
            1 => {
                self.cluster.put_note(id.as_str(), &Refutation { time, problem: "a page differs".into() })?;
                self.steps.push(format!("{id} is refuted"));
            }
            _ => {}
        }
        Ok(())
    }

    fn promote(&mut self, from: usize, end: Lsn, what: &str) -> Result<usize> {
        self.wait(600);
        let timeline = Timeline(self.servers.len() as u32 + 1);
        let (server, history) = self.servers[from].promoted(end, timeline, self.now);
        self.steps.push(format!("{what}: timeline {timeline} leaves {} at {end}, {}", from + 1, self.now));
        self.servers.push(server);
        self.push(&history)?;
        let new = self.servers.len() - 1;
        self.commit(new);
        self.write(new, Kind::Switch);
        self.archive(new, 0).map(|()| new)
    }

    /// A standby that may lag takes over. What the old primary had not archived may be lost.
    fn fail_over(&mut self) -> Result<()> {
        let old = self.production;
        let left = usize::from(self.random.u8(..4) == 0);
        self.archive(old, left)?;
        let own: Vec<Lsn> = self.servers[old]
            .records
            .iter()
            .filter(|it| it.timeline.0 as usize == old + 1)
            .map(|it| it.end)
            .collect();
        let end = own[own.len() - 1 - self.random.usize(..own.len().min(3))];
        self.servers[old].is_running = false;
        self.production = self.promote(old, end, "failover")?;
        Ok(())
    }

    /// Restores to an earlier commit, in production's place or beside it.
    fn recover(&mut self, in_place: bool) -> Result<()> {
        let old = self.production;
        let commits: Vec<Lsn> = self.servers[old].commits().map(|commit| commit.end).collect();
        let Some(end) = self.random.choice(commits).filter(|_| in_place || self.stray.is_none()) else {
            return Ok(());
        };
        if in_place {
            self.servers[old].is_running = false;
            self.production = self.promote(old, end, "recovery in place")?;
        } else {
            self.stray = Some(self.promote(old, end, "a stray copy")?);
            self.commit(old);
            self.write(old, Kind::Switch);
            self.archive(old, 0)?;
        }
        Ok(())
    }

    fn abandon_stray(&mut self) -> Result<()> {
        let Some(stray) = self.stray else { return Ok(()) };
        self.servers[stray].is_running = false;
        let timeline = self.servers[stray].timeline;
        if pgreel_ops::timeline::set_abandoned(&self.cluster, timeline, true).is_ok() {
            self.steps.push(format!("timeline {timeline} is abandoned"));
            self.stray = None;
        }
        Ok(())
    }

    fn pin(&mut self) -> Result<()> {
        if let Some(id) = self.random.choice(self.cluster.backup_ids()?) {
            pgreel_ops::expire::pin(&self.cluster, &id, None, None)?;
            self.steps.push(format!("{id} is pinned"));
            self.pinned.insert(id);
        }
        Ok(())
    }

    /// Loses or alters one object. Only `verify` can know of rot, so it runs next.
    fn harm(&mut self) -> Result<()> {
        let folder = ["/wal/", "/wal/", "/packs/", "/backups/"][self.random.usize(..4)];
        self.harm_in(folder)
    }

    fn harm_in(&mut self, folder: &str) -> Result<()> {
        let keys: Vec<String> = self.store.keys().into_iter().filter(|key| key.contains(folder)).collect();
        let Some(key) = self.random.choice(keys) else { return Ok(()) };
        let is_removed = self.random.bool();
        match self.store.get(&key, None)? {
            Some(content) if !is_removed => {
                let mut content = content.to_vec();
                let index = if self.random.bool() { 40 } else { content.len() - 1 };
                content[index] = content[index].wrapping_add(1);
                self.store.replace(&key, content.into())?;
            }
            _ => self.store.delete(&key)?,
        }
        self.tally.bundles_harmed += u64::from(key.contains("/packs/bundle"));
        self.steps.push(format!("{key} is {}", if is_removed { "removed" } else { "altered" }));
        self.is_harmed = true;
        self.check_verify().map(drop)
    }
}
