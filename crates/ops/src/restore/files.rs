//! Laying a backup's files down, over nothing or over an older copy.

use std::fs::{File, OpenOptions};
use std::io::{BufReader, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result};
use pgreel_base::{Progress, if_there, parallel};
use pgreel_repo::backup::{FileMap, Node, PAGE_SIZE, Page};
use pgreel_snapshot::Snapshot;
use rustix::fs::{FallocateFlags, FsWord, fallocate, fstatfs};

use super::destination::{Clearing, Destination, make_folder};
use super::{Job, path_of};

pub(super) const EXT4: FsWord = 0xEF53;
pub(super) const TMPFS: FsWord = 0x0102_1994;
pub(super) const XFS: FsWord = 0x5846_5342;

/// Files are restored in groups of about this size, which bounds the list of pages in memory.
const GROUP_BYTES: u64 = 16 << 30;

/// The work that makes the server's part of the destination hold exactly the backup, but for label and control file.
pub(super) struct Files<'a> {
    backup: &'a Snapshot,
    clearing: Clearing,
    files: Vec<OutputFile<'a>>,
}

struct OutputFile<'a> {
    path: PathBuf,
    size: u64,
    map: &'a FileMap,
    /// A bit for each page that the old file has right.
    equal: Vec<u8>,
}

/// A page that is to be written.
struct Wanted {
    page: Page,
    file: u32,
    number: u32,
}

impl<'a> Files<'a> {
    /// Checks that the work can be done, and compares what is there with the backup. Changes nothing.
    pub(super) fn plan(
        job: &Job<'a>,
        destination: &Destination,
        progress: &dyn Progress,
    ) -> Result<Files<'a>> {
        let (backup, clearing) = (job.backup, Clearing::find(job, destination)?);
        let entries = backup.manifest.entries.iter().filter(|entry| destination.gets(entry));
        let mut files: Vec<OutputFile> = entries
            .filter_map(|entry| {
                let Node::File { size, map } = &entry.node else { return None };
                Some(OutputFile {
                    path: destination.locate(&backup.manifest, entry.path()),
                    size: *size,
                    map,
                    equal: Vec::new(),
                })
            })
            .collect();
        clearing.ensure_room(files.iter().map(|file| (file.path.as_path(), file.size)))?;

        if destination.is_occupied {
            progress.begin("comparing", backup.manifest.info.bytes);
            parallel::map(&mut files, backup.pages.cluster().repository().transfers(), |file| {
                if !clearing.removes(&file.path) {
                    file.compare(backup)?;
                }
                progress.advance(file.size);
                anyhow::Ok(())
            })?;
        }
        Ok(Files { backup, clearing, files })
    }

    pub(super) fn changes(&self) -> Vec<String> {
        self.clearing.changes()
    }

    /// Reads every page that is to be written, and writes none.
    pub(super) fn read_back(&self, progress: &dyn Progress) -> Result<()> {
        progress.begin("checking", self.backup.manifest.info.bytes);
        self.groups().try_for_each(|group| self.read_group(group, progress, |_, _| Ok(())))
    }

    pub(super) fn lay_down(&self, destination: &Destination, progress: &dyn Progress) -> Result<()> {
        let manifest = &self.backup.manifest;
        progress.begin("restoring", manifest.info.bytes);
        self.clearing.carry_out()?;
        for entry in manifest.entries.iter().filter(|entry| destination.gets(entry)) {
            let path = || destination.root.join(entry.path());
            match &entry.node {
                Node::Directory => make_folder(&path())?,
                Node::Tablespace { location } if !path().is_symlink() => {
                    fs_err::os::unix::fs::symlink(&destination.tablespaces()[&path_of(location)], path())?
                }
                Node::Tablespace { .. } | Node::File { .. } => {}
            }
        }
        for group in self.groups() {
            let threads = self.backup.pages.cluster().repository().transfers();
            parallel::map(group, threads, |file| file.create().with_context(|| file.cannot_write()))?;
            self.read_group(group, progress, |file, runs| {
                file.write(runs).with_context(|| file.cannot_write())
            })?;
        }
        Ok(())
    }

    fn groups(&self) -> impl Iterator<Item = &[OutputFile<'a>]> {
        let mut bytes = 0;
        self.files.split_inclusive(move |file| {
            bytes += file.size;
            let is_full = bytes >= GROUP_BYTES;
            if is_full {
                bytes = 0;
            }
            is_full
        })
    }

    /// Gives `take` the pages that these files lack, as runs of bytes with their offsets.
    fn read_group(
        &self,
        files: &[OutputFile],
        progress: &dyn Progress,
        take: impl Fn(&OutputFile, &[(u64, &[u8])]) -> Result<()> + Sync,
    ) -> Result<()> {
        let reader = &self.backup.pages;
        let threads = reader.cluster().repository().transfers();
        let lacking = |(index, file): (u32, &OutputFile)| {
            let pages = (0..).zip(reader.cluster().load_map(file.map, file.size)?);
            let lacking = pages.filter(|(number, _)| !file.has_page(*number));
            let wanted: Vec<Wanted> =
                lacking.map(|(number, page)| Wanted { page, file: index, number }).collect();
            progress.advance(file.size.saturating_sub((wanted.len() * PAGE_SIZE) as u64));
            anyhow::Ok(wanted)
        };
        let mut wanted: Vec<Wanted> =
            parallel::map((0..).zip(files), threads, lacking)?.into_iter().flatten().collect();
        wanted.sort_unstable_by_key(|wanted| wanted.page.address);

        // Pack by pack, so that each is downloaded and decoded once.
        let mut by_pack: Vec<&[Wanted]> =
            wanted.chunk_by(|a, b| a.page.address.pack == b.page.address.pack).collect();
        by_pack.sort_by_key(|group| std::cmp::Reverse(group.len()));
        parallel::map(by_pack, threads, |group| {
            let pages: Vec<Page> = group.iter().map(|wanted| wanted.page).collect();
            reader.read(&pages, |frame, places| {
                for of_file in places.chunk_by(|(a, _), (b, _)| group[*a].file == group[*b].file) {
                    let (file, mut runs) = (&files[group[of_file[0].0].file as usize], Vec::new());
                    for run in of_file.chunk_by(|(a, left), (b, right)| {
                        group[*a].number + 1 == group[*b].number && left.end == right.start
                    }) {
                        let offset = u64::from(group[run[0].0].number) * PAGE_SIZE as u64;
                        let content = &frame[run[0].1.start..run[run.len() - 1].1.end];
                        if content.len() as u64 != ((run.len() * PAGE_SIZE) as u64).min(file.size - offset) {
                            return Err(reader.packs.misfit(group[0].page.address.pack).into());
                        }
                        runs.push((offset, content));
                        progress.advance(content.len() as u64);
                    }
                    take(file, &runs)?;
                }
                anyhow::Ok(())
            })
        })?;
        Ok(())
    }
}

impl OutputFile<'_> {
    fn compare(&mut self, backup: &Snapshot) -> Result<()> {
        let Some(old) = if_there(fs_err::File::open(&self.path))? else { return Ok(()) };
        let cluster = backup.pages.cluster();
        let pages = cluster.load_map(self.map, self.size)?;
        let (mut old, mut buffer) = (BufReader::with_capacity(1 << 20, old), [0; PAGE_SIZE]);
        self.equal = vec![0; pages.len().div_ceil(8)];
        for (number, page) in pages.iter().enumerate() {
            let content =
                &mut buffer[..(self.size - (number * PAGE_SIZE) as u64).min(PAGE_SIZE as u64) as usize];
            // What cannot be read is written anew, and so is all that follows it.
            if old.read_exact(content).is_err() {
                break;
            }
            self.equal[number / 8] |= u8::from(cluster.hash_page(content) == page.hash) << (number % 8);
        }
        Ok(())
    }

    fn has_page(&self, number: u32) -> bool {
        self.equal.get(number as usize / 8).is_some_and(|bits| bits & (1 << (number % 8)) != 0)
    }

    /// Gives the file its length.
    fn create(&self) -> std::io::Result<()> {
        let output =
            OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(&self.path)?;
        if output.metadata()?.len() != self.size {
            preallocate(&output, self.size);
            output.set_len(self.size)?;
        }
        Ok(())
    }

    fn write(&self, runs: &[(u64, &[u8])]) -> std::io::Result<()> {
        let output = OpenOptions::new().write(true).open(&self.path)?;
        runs.iter().try_for_each(|(offset, content)| output.write_all_at(content, *offset))
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

/// On ext4 and XFS, writing into blocks that are allocated costs less. Elsewhere it can turn compression off.
fn preallocate(file: &File, size: u64) {
    if size >= 1 << 20 && fstatfs(file).is_ok_and(|system| matches!(system.f_type, EXT4 | XFS)) {
        // Any failure that matters, the writes meet too.
        let _ = fallocate(file, FallocateFlags::empty(), 0, size);
    }
}
