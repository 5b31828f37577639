//! Laying a backup's files down, over nothing or over an older copy.
//!
//! The files are made with their lengths first, and filled last. In between, replay works on them through [`Deferred`],
//! and each page that it replaces, cuts off or drops is one that is never fetched.

mod deferred;
mod fetch;
mod output;

use std::sync::OnceLock;

use anyhow::{Context, Result};
use pgreel_base::{Progress, parallel};
use pgreel_datadir::RelationPath;
use pgreel_redo::{Directory, Writeback};
use pgreel_repo::backup::{Entry, Node};
use pgreel_snapshot::Snapshot;

pub(super) use deferred::Deferred;
pub(super) use output::{EXT4, TMPFS, XFS};

use super::destination::{Clearing, Destination, make_folder};
use super::{Job, path_of};
use output::OutputFile;

/// Files are filled in groups of about this size, which bounds the list of pages in memory.
const GROUP_BYTES: u64 = 2 << 30;
/// Smaller files share their frames with others, so they are filled together, while the first WAL is decoded.
const LARGE_FILE: u64 = 4 << 20;

/// The work that makes the server's part of the destination hold exactly the backup, but for label and control file.
pub(super) struct Files<'a> {
    backup: &'a Snapshot,
    clearing: Clearing,
    entries: Vec<&'a Entry>,
    /// In the order of their names.
    files: Vec<OutputFile<'a>>,
    /// Set when the small files have had their turn.
    early_done: OnceLock<()>,
}

impl<'a> Files<'a> {
    /// Checks that the work can be done, and compares what is there with the backup. Changes nothing.
    pub(super) fn plan(
        job: &Job<'a>,
        destination: &Destination,
        progress: &dyn Progress,
    ) -> Result<Files<'a>> {
        let (backup, clearing) = (job.backup, Clearing::find(job, destination)?);
        let layout = backup.control.layout();
        // A database's directory, or any file in it.
        let database_of = |entry: &Entry| {
            let folder = if entry.node == Node::Directory { entry.path() } else { entry.path().parent()? };
            Some(RelationPath::parse(&format!("{}/1", folder.to_str()?), layout)?.rel.database)
        };
        let is_wanted = |entry: &&Entry| {
            let is_left_out =
                job.databases.is_some_and(|it| database_of(entry).is_some_and(|oid| !it.replays(oid)));
            destination.gets(entry) && !is_left_out
        };
        let entries: Vec<&Entry> = backup.manifest.entries.iter().filter(is_wanted).collect();
        let dropped = &job.plan.survey.dropped_databases;
        let output = |entry: &&'a Entry| {
            let Node::File { size, map } = &entry.node else { return None };
            let is_doomed =
                !dropped.is_empty() && database_of(entry).is_some_and(|oid| dropped.contains(&oid));
            let path = destination.locate(&backup.manifest, entry.path());
            Some(OutputFile::new(&entry.path, path, *size, map, *size < LARGE_FILE && !is_doomed))
        };
        let mut files: Vec<OutputFile> = entries.iter().filter_map(output).collect();
        files.sort_by_key(|file| file.name);
        clearing.ensure_room(files.iter().map(|file| (file.path.as_path(), file.size)), job.is_scratch)?;

        if destination.is_occupied {
            progress.begin("comparing", backup.manifest.info.bytes);
            parallel::map(&files, backup.pages.cluster().repository().transfers(), |file| {
                if !clearing.removes(&file.path) {
                    file.compare(backup.pages.cluster())?;
                }
                progress.advance(file.size);
                anyhow::Ok(())
            })?;
        }
        Ok(Files { backup, clearing, entries, files, early_done: OnceLock::new() })
    }

    pub(super) fn changes(&self) -> Vec<String> {
        self.clearing.changes()
    }

    /// Reads every page that is to be written, and writes none.
    pub(super) fn read_back(&self, progress: &dyn Progress) -> Result<()> {
        progress.begin("checking", self.lacking_bytes());
        self.fetch(self.files.iter(), |_, runs| {
            progress.advance(runs.iter().map(|(_, bytes)| bytes.len() as u64).sum());
            Ok(())
        })
    }

    /// Makes the folders, and the files with their lengths.
    pub(super) fn create(&self, destination: &Destination) -> Result<()> {
        self.clearing.carry_out()?;
        for entry in &self.entries {
            let path = || destination.root.join(entry.path());
            match &entry.node {
                Node::Directory => make_folder(&path())?,
                Node::Tablespace { location } if !path().is_symlink() => {
                    fs_err::os::unix::fs::symlink(&destination.tablespaces()[&path_of(location)], path())?
                }
                Node::Tablespace { .. } | Node::File { .. } => {}
            }
        }
        let threads = self.backup.pages.cluster().repository().jobs();
        parallel::map(&self.files, threads, |file| file.create().with_context(|| file.cannot_write()))
            .map(drop)
    }

    /// Lends `work` the files as if they were filled. Meanwhile the small ones are.
    pub(super) fn while_deferred<T>(&self, directory: &Directory, work: impl FnOnce(&Deferred) -> T) -> T {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let early = || self.files.iter().filter(|file| file.is_early);
                // What fails here is tried again when it is needed.
                let _ = self.fetch(early(), OutputFile::fill);
                self.early_done.get_or_init(|| ());
                early().for_each(|file| directory.writeback().request(file.path.clone(), 0..file.size));
            });
            work(&Deferred::new(self, directory))
        })
    }

    /// Writes every page that is still lacking.
    pub(super) fn fill(&self, progress: &dyn Progress) -> Result<()> {
        progress.begin("restoring", self.lacking_bytes());
        let writeback = Writeback::new()?;
        self.fetch(self.files.iter(), |file, runs| {
            file.fill(runs)?;
            if let (Some((start, _)), Some((last, bytes))) = (runs.first(), runs.last()) {
                writeback.request(file.path.clone(), *start..last + bytes.len() as u64);
            }
            progress.advance(runs.iter().map(|(_, bytes)| bytes.len() as u64).sum());
            Ok(())
        })
    }

    fn lacking_bytes(&self) -> u64 {
        self.files.iter().map(OutputFile::lacking_bytes).sum()
    }

    /// Gives `take` the pages that these files lack.
    fn fetch<'f>(
        &self,
        files: impl Iterator<Item = &'f OutputFile<'f>>,
        take: impl Fn(&OutputFile<'f>, &[fetch::Run]) -> Result<()> + Sync,
    ) -> Result<()> {
        let (mut files, mut bytes): (Vec<_>, _) =
            (files.filter(|file| file.lacking_bytes() > 0).collect(), 0);
        // A server sends its files in no order. The small ones that share a pack belong in one group.
        files.sort_by_cached_key(|file| {
            file.map.first_pack().map(|pack| self.backup.pages.packs.stored_in(pack))
        });
        let mut groups = files.split_inclusive(|file| {
            bytes += file.size;
            let is_full = bytes >= GROUP_BYTES;
            if is_full {
                bytes = 0;
            }
            is_full
        });
        groups.try_for_each(|group| fetch::lacking(&self.backup.pages, group, &take))
    }
}
