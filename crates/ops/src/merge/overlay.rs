//! A backup in the repository, made to look like a data directory that native replay can write to.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock};

use pgreel_base::{Result, lock, parallel};
use pgreel_datadir::{Layout, RelationPath};
use pgreel_redo::{File, Storage};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{Entry, Node, PAGE_SIZE};

use super::pages::{Backing, Content};
use pgreel_snapshot::Snapshot;

#[derive(Clone)]
enum Item {
    /// A directory or a tablespace.
    Folder(Node),
    File(Arc<Mutex<Content>>),
}

pub(super) struct Overlay<'a> {
    backing: Backing<'a>,
    layout: Layout,
    items: Mutex<BTreeMap<Vec<u8>, Item>>,
    /// Changed pages go into packs when there are this many.
    most_changed: usize,
    /// Held alone while they do, because a page cannot be read between leaving memory and its pack being stored.
    storing: RwLock<()>,
    stored_bytes: AtomicU64,
}

impl<'a> Overlay<'a> {
    pub(super) fn new(cluster: &'a Cluster, base: &'a Snapshot, memory: u64) -> Overlay<'a> {
        let item = |node: &Node| match node {
            Node::File { size, map } => Item::File(Arc::new(Mutex::new(Content::stored(*size, map.clone())))),
            folder => Item::Folder(folder.clone()),
        };
        Overlay {
            backing: Backing::new(cluster, &base.pages),
            layout: base.control.layout(),
            items: Mutex::new(
                base.manifest.entries.iter().map(|entry| (entry.path.clone(), item(&entry.node))).collect(),
            ),
            most_changed: (memory / PAGE_SIZE as u64).max(64) as usize,
            storing: RwLock::default(),
            stored_bytes: AtomicU64::new(0),
        }
    }

    /// Stores all that changed, and returns the new backup's entries with the bytes that it added.
    pub(super) fn finish(self) -> Result<(Vec<Entry>, u64)> {
        self.store_changes()?;
        let cluster = self.backing.cluster;
        let items = std::mem::take(&mut *lock(&self.items));
        let entries = parallel::map(items, cluster.repository().lookups(), |(path, item)| {
            let (node, stored_bytes) = match item {
                Item::Folder(node) => (node, 0),
                Item::File(content) => lock(&content).node(cluster)?,
            };
            self.stored_bytes.fetch_add(stored_bytes, Relaxed);
            Result::<_>::Ok(Entry { path, node })
        })?;
        Ok((entries, self.stored_bytes.load(Relaxed)))
    }

    fn store_changes(&self) -> Result<()> {
        let cluster = self.backing.cluster;
        let file = |(path, item): (&Vec<u8>, &Item)| {
            let Item::File(content) = item else { return None };
            Some((
                content.clone(),
                str::from_utf8(path).is_ok_and(|path| RelationPath::parse(path, self.layout).is_some()),
            ))
        };
        let mut files: Vec<_> = lock(&self.items).iter().filter_map(file).collect();
        files.sort_by_cached_key(|(content, _)| std::cmp::Reverse(lock(content).changed()));
        let files = Mutex::new(files.into_iter());
        parallel::map(0..cluster.repository().jobs(), cluster.repository().jobs(), |_| {
            let mut packs = cluster.pack_writer();
            for (content, is_relation) in std::iter::from_fn(|| lock(&files).next()) {
                lock(&content).store(cluster, &mut packs, is_relation)?;
            }
            packs.finish().map(|bytes| self.stored_bytes.fetch_add(bytes, Relaxed))
        })?;
        self.backing.changed.store(0, Relaxed);
        Ok(())
    }

    fn access<T>(
        &self,
        content: &Mutex<Content>,
        work: impl FnOnce(&mut Content, &Backing) -> Result<T>,
    ) -> io::Result<T> {
        let is_full = || self.backing.changed.load(Relaxed) > self.most_changed;
        if is_full() {
            let _alone = self.storing.write();
            if is_full() {
                self.store_changes().map_err(io::Error::other)?;
            }
        }
        let _shared = self.storing.read();
        work(&mut lock(content), &self.backing).map_err(io::Error::other)
    }

    fn content(&self, path: &str) -> Option<Arc<Mutex<Content>>> {
        match lock(&self.items).get(path.as_bytes()) {
            Some(Item::File(content)) => Some(content.clone()),
            _ => None,
        }
    }

    fn names_in(&self, directory: &str, is_wanted: fn(&Item) -> bool) -> Vec<String> {
        let items = lock(&self.items);
        let wanted = items.range(Self::below(directory)).filter(|(_, item)| is_wanted(item));
        let names =
            wanted.map(|(path, _)| String::from_utf8_lossy(&path[directory.len() + 1..]).into_owned());
        names.filter(|name| !name.contains('/')).collect()
    }

    /// The paths below a directory, at any depth.
    fn below(directory: &str) -> std::ops::Range<Vec<u8>> {
        // '0' is the byte after '/'.
        format!("{directory}/").into_bytes()..format!("{directory}0").into_bytes()
    }
}

impl Storage for Overlay<'_> {
    fn open(&self, path: &str) -> io::Result<Option<Box<dyn File + '_>>> {
        Ok(self.content(path).map(|content| Box::new(Handle { overlay: self, content }) as _))
    }

    fn create(&self, path: &str) -> io::Result<Box<dyn File + '_>> {
        self.make_directory(path.rsplit_once('/').map_or("", |(parent, _)| parent))?;
        lock(&self.items)
            .entry(path.into())
            .or_insert_with(|| Item::File(Arc::new(Mutex::new(Content::empty()))));
        self.open(path)?.ok_or(io::ErrorKind::IsADirectory.into())
    }

    fn remove(&self, path: &str) -> io::Result<bool> {
        Ok(self.content(path).is_some() && lock(&self.items).remove(path.as_bytes()).is_some())
    }

    fn list(&self, directory: &str) -> io::Result<Vec<String>> {
        Ok(self.names_in(directory, |item| matches!(item, Item::File(_))))
    }

    fn list_directories(&self, directory: &str) -> io::Result<Vec<String>> {
        Ok(self.names_in(directory, |item| matches!(item, Item::Folder(_))))
    }

    fn make_directory(&self, path: &str) -> io::Result<()> {
        let mut items = lock(&self.items);
        for end in path.match_indices('/').map(|(index, _)| index).chain([path.len()]).filter(|&end| end > 0)
        {
            items.entry(path[..end].into()).or_insert(Item::Folder(Node::Directory));
        }
        Ok(())
    }

    fn remove_directory(&self, path: &str) -> io::Result<()> {
        let mut items = lock(&self.items);
        items.extract_if(Self::below(path), |_, _| true).for_each(drop);
        items.remove(path.as_bytes());
        Ok(())
    }

    /// The copy shares the original's pages, so copying a database stores nothing.
    fn copy(&self, from: &str, to: &str) -> io::Result<()> {
        let original = self.content(from).ok_or(io::ErrorKind::NotFound)?;
        self.access(&original, |content, backing| {
            backing.changed.fetch_add(content.changed(), Relaxed);
            let copy = Item::File(Arc::new(Mutex::new(content.clone())));
            lock(&self.items).insert(to.into(), copy);
            Ok(())
        })
    }

    fn link_tablespace(&self, oid: u32, location: &std::path::Path) -> io::Result<()> {
        let link = Node::Tablespace { location: location.as_os_str().as_bytes().to_vec() };
        // Replay may have made a plain directory of that name, for files of a tablespace that the backup missed.
        lock(&self.items).insert(format!("pg_tblspc/{oid}").into(), Item::Folder(link));
        Ok(())
    }

    fn unlink_tablespace(&self, oid: u32) -> io::Result<()> {
        self.remove_directory(&format!("pg_tblspc/{oid}"))
    }
}

struct Handle<'a> {
    overlay: &'a Overlay<'a>,
    content: Arc<Mutex<Content>>,
}

impl File for Handle<'_> {
    fn length(&self) -> io::Result<u64> {
        Ok(lock(&self.content).size())
    }

    fn set_length(&self, length: u64) -> io::Result<()> {
        self.overlay.access(&self.content, |content, backing| content.resize(backing, length))
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.overlay.access(&self.content, |content, backing| content.read(backing, buffer, offset))
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.overlay.access(&self.content, |content, backing| content.write(backing, bytes, offset))
    }
}
