//! A backup in the repository, made to look like a data directory that native replay can write to.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock};

use pgreel_base::{Result, lock, parallel, temporary};
use pgreel_datadir::{Layout, RelationPath};
use pgreel_redo::{File, Storage};
use pgreel_repo::backup::{Entry, Node};

use super::pages::{Backing, Content};

enum Item<'a> {
    /// A directory or a tablespace.
    Folder(Node),
    File(Arc<Mutex<Content<'a>>>),
}

impl<'a> Item<'a> {
    fn file(content: Content<'a>) -> Item<'a> {
        Item::File(Arc::new(Mutex::new(content)))
    }
}

pub(super) struct Overlay<'a> {
    backing: &'a Backing,
    layout: Layout,
    items: Mutex<BTreeMap<Vec<u8>, Item<'a>>>,
    /// Held alone while changed pages go into packs, because they cannot be read until their pack is stored.
    storing: RwLock<()>,
    stored_bytes: AtomicU64,
}

impl<'a> Overlay<'a> {
    pub(super) fn new(backing: &'a Backing) -> Overlay<'a> {
        let base = &backing.stored.backup;
        let item = |node: &Node| match node {
            Node::File { size, map } => Item::file(Content::stored(backing, *size, map.clone())),
            folder => Item::Folder(folder.clone()),
        };
        Overlay {
            backing,
            layout: base.control.layout(),
            items: Mutex::new(
                base.manifest.entries.iter().map(|entry| (entry.path.clone(), item(&entry.node))).collect(),
            ),
            storing: RwLock::default(),
            stored_bytes: AtomicU64::new(0),
        }
    }

    /// Stores all that changed, and returns the new backup's entries with the bytes that it added.
    pub(super) fn finish(self) -> Result<(Vec<Entry>, u64)> {
        self.store_changes()?;
        let entry = |(path, item)| match item {
            Item::Folder(node) => Entry { path, node },
            Item::File(content) => Entry { path, node: lock(&content).node() },
        };
        let items = std::mem::take(&mut *lock(&self.items));
        Ok((items.into_iter().map(entry).collect(), self.stored_bytes.load(Relaxed)))
    }

    fn store_changes(&self) -> Result<()> {
        let cluster = self.backing.cluster();
        let file = |(path, item): (&Vec<u8>, &Item<'a>)| {
            let Item::File(content) = item else { return None };
            Some((
                content.clone(),
                str::from_utf8(path).is_ok_and(|path| RelationPath::parse(path, self.layout).is_some()),
            ))
        };
        let mut files: Vec<_> = lock(&self.items).iter().filter_map(file).collect();
        files.sort_by_cached_key(|(content, _)| std::cmp::Reverse(lock(content).changed()));
        let (files, threads) = (Mutex::new(files.into_iter()), cluster.repository().jobs());
        parallel::map(0..threads, threads, |_| {
            let mut packs = cluster.pack_writer();
            for (content, is_relation) in std::iter::from_fn(|| lock(&files).next()) {
                self.stored_bytes.fetch_add(lock(&content).store(&mut packs, is_relation)?, Relaxed);
            }
            packs.finish().map(|bytes| self.stored_bytes.fetch_add(bytes, Relaxed))
        })
        .map(drop)
    }

    fn access<T>(
        &self,
        content: &Mutex<Content<'a>>,
        work: impl FnOnce(&mut Content<'a>) -> Result<T>,
    ) -> io::Result<T> {
        if self.backing.scratch.is_full() {
            let _alone = self.storing.write();
            if self.backing.scratch.is_full() {
                if self.stored_bytes.load(Relaxed) == 0 {
                    tracing::info!(
                        "the changed pages exceed --memory and the room in {}, so some are stored more than once",
                        temporary::directory().display()
                    );
                }
                self.store_changes().map_err(io::Error::other)?;
            }
        }
        let _shared = self.storing.read();
        work(&mut lock(content)).map_err(io::Error::other)
    }

    fn content(&self, path: &str) -> Option<Arc<Mutex<Content<'a>>>> {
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
        lock(&self.items).entry(path.into()).or_insert_with(|| Item::file(Content::empty(self.backing)));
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
        self.access(&original, |content| {
            let copy = Item::file(content.copy()?);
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

struct Handle<'o, 'a> {
    overlay: &'o Overlay<'a>,
    content: Arc<Mutex<Content<'a>>>,
}

impl File for Handle<'_, '_> {
    fn length(&self) -> io::Result<u64> {
        Ok(lock(&self.content).size())
    }

    fn set_length(&self, length: u64) -> io::Result<()> {
        self.overlay.access(&self.content, |content| content.resize(length))
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.overlay.access(&self.content, |content| content.read(buffer, offset))
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.overlay.access(&self.content, |content| content.write(bytes, offset))
    }
}
