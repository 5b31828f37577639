//! A data directory whose files get the backup's pages only when replay reads them.
//!
//! With full page writes, replay reads next to none: the first change to a page after a backup's start is its image.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use pgreel_base::lock;
use pgreel_redo::{Directory, File, Storage};
use pgreel_repo::backup::{PAGE_SIZE, Page};
use quick_cache::sync::Cache;

use super::Files;
use super::fetch::{self, Wanted};
use super::output::OutputFile;

/// A frame is decoded whole, so the pages that are stored this near a wanted one cost little more.
const NEIGHBOURS: u32 = 256;
/// A full file's map takes about 4 MB.
const CACHED_MAPS: usize = 16;

pub(in crate::restore) struct Deferred<'a> {
    files: &'a Files<'a>,
    directory: &'a Directory<'a>,
    maps: Cache<&'a [u8], Arc<[Page]>>,
    failure: Mutex<Option<anyhow::Error>>,
}

impl<'a> Deferred<'a> {
    pub(super) fn new(files: &'a Files<'a>, directory: &'a Directory<'a>) -> Self {
        Deferred { files, directory, maps: Cache::new(CACHED_MAPS), failure: Mutex::default() }
    }

    /// Why a page of the backup could not be laid down, if that is what stopped replay.
    pub(in crate::restore) fn take_failure(&self) -> Option<anyhow::Error> {
        lock(&self.failure).take()
    }

    fn noting(&self, result: Result<()>) -> io::Result<()> {
        result.map_err(|error| {
            lock(&self.failure).get_or_insert(error);
            io::Error::other("the backup could not be laid down")
        })
    }

    fn file(&self, path: &str) -> Option<&'a OutputFile<'a>> {
        let files = &self.files.files;
        files.binary_search_by_key(&path.as_bytes(), |file| file.name).ok().map(|index| &files[index])
    }

    fn below(&self, directory: &str) -> impl Iterator<Item = &'a OutputFile<'a>> {
        let (files, prefix) = (&self.files.files, format!("{directory}/").into_bytes());
        let first = files.partition_point(|file| file.name < &prefix[..]);
        files[first..].iter().take_while(move |file| file.name.starts_with(&prefix))
    }

    fn give_up(&self, directory: &str) {
        self.below(directory).for_each(|file| file.lacking().remove(0..u32::MAX));
    }

    fn handle<'s>(&'s self, path: &str, inner: Box<dyn File + 's>) -> Box<dyn File + 's> {
        match self.file(path) {
            Some(output) => Box::new(Handle { deferred: self, output, inner }),
            None => inner,
        }
    }

    /// Makes sure that a file lacks none of these pages.
    fn provide(&self, file: &'a OutputFile<'a>, pages: Range<u32>) -> Result<()> {
        // Only the workers that replay pages wait. The files of transaction state are few.
        let is_in_database = [&b"base/"[..], b"pg_tblspc/"].iter().any(|top| file.name.starts_with(top));
        if file.is_early && is_in_database && file.lacking().has_any(pages.clone()) {
            self.files.early_done.wait();
        }
        let needed: Vec<u32> = file.lacking().within(pages.clone()).collect();
        if needed.is_empty() {
            return Ok(());
        }
        let reader = &self.files.backup.pages;
        let load = || reader.cluster().load_map(file.map, file.size).map(Arc::from);
        let map = self.maps.get_or_insert_with(&file.name, load)?;
        let is_near = |number: &u32| {
            let address = map[*number as usize].address;
            let mut others = needed.iter().map(|other| map[*other as usize].address);
            others.any(|other| other.pack == address.pack && other.slot.abs_diff(address.slot) < NEIGHBOURS)
        };
        let around = pages.start.saturating_sub(NEIGHBOURS)..pages.end.saturating_add(NEIGHBOURS);
        let wanted = |number: u32| Wanted { page: map[number as usize], file: 0, number };
        let wanted = file.lacking().within(around).filter(is_near).map(wanted).collect();
        fetch::pages(reader, &[file], wanted, &OutputFile::fill)
    }
}

impl Storage for Deferred<'_> {
    fn open(&self, path: &str) -> io::Result<Option<Box<dyn File + '_>>> {
        Ok(self.directory.open(path)?.map(|inner| self.handle(path, inner)))
    }

    fn create(&self, path: &str) -> io::Result<Box<dyn File + '_>> {
        Ok(self.handle(path, self.directory.create(path)?))
    }

    fn remove(&self, path: &str) -> io::Result<bool> {
        self.file(path).into_iter().for_each(|file| file.lacking().remove(0..u32::MAX));
        self.directory.remove(path)
    }

    fn list(&self, directory: &str) -> io::Result<Vec<String>> {
        self.directory.list(directory)
    }

    fn list_directories(&self, directory: &str) -> io::Result<Vec<String>> {
        self.directory.list_directories(directory)
    }

    fn make_directory(&self, path: &str) -> io::Result<()> {
        self.directory.make_directory(path)
    }

    fn remove_directory(&self, path: &str) -> io::Result<()> {
        self.give_up(path);
        self.directory.remove_directory(path)
    }

    /// A database is copied file by file, so all of its directory is fetched at once.
    fn copy(&self, from: &str, to: &str) -> io::Result<()> {
        self.files.early_done.wait();
        if self.file(from).is_some_and(|file| file.lacking_bytes() > 0) {
            let folder = from.rsplit_once('/').map_or("", |(folder, _)| folder);
            self.noting(self.files.fetch(self.below(folder), OutputFile::fill))?;
        }
        self.directory.copy(from, to)
    }

    fn link_tablespace(&self, oid: u32, location: &Path) -> io::Result<()> {
        self.directory.link_tablespace(oid, location)
    }

    fn unlink_tablespace(&self, oid: u32) -> io::Result<()> {
        self.give_up(&format!("pg_tblspc/{oid}"));
        self.directory.unlink_tablespace(oid)
    }
}

struct Handle<'s, 'a> {
    deferred: &'s Deferred<'a>,
    output: &'a OutputFile<'a>,
    inner: Box<dyn File + 's>,
}

/// The pages that hold any of these bytes.
fn pages_of(offset: u64, length: u64) -> Range<u32> {
    (offset / PAGE_SIZE as u64) as u32..(offset + length).div_ceil(PAGE_SIZE as u64) as u32
}

impl Handle<'_, '_> {
    fn provide(&self, pages: Range<u32>) -> io::Result<()> {
        self.deferred.noting(self.deferred.provide(self.output, pages))
    }

    /// A page that a change begins or ends in keeps some of its content.
    fn provide_edge(&self, offset: u64) -> io::Result<()> {
        if offset.is_multiple_of(PAGE_SIZE as u64) { Ok(()) } else { self.provide(pages_of(offset, 1)) }
    }
}

impl File for Handle<'_, '_> {
    fn length(&self) -> io::Result<u64> {
        self.inner.length()
    }

    fn set_length(&self, length: u64) -> io::Result<()> {
        self.provide_edge(length)?;
        self.output.lacking().remove(pages_of(0, length).end..u32::MAX);
        self.inner.set_length(length)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.provide(pages_of(offset, buffer.len() as u64))?;
        self.inner.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.provide_edge(offset)?;
        self.provide_edge(offset + bytes.len() as u64)?;
        self.output.lacking().remove(pages_of(offset, bytes.len() as u64));
        self.inner.write_at(bytes, offset)
    }

    /// A range with gaps goes to the disk in one piece when they are filled.
    fn start_writeback(&self, offset: u64, length: u64) {
        if !self.output.lacking().has_any(pages_of(offset, length)) {
            self.inner.start_writeback(offset, length);
        }
    }
}
