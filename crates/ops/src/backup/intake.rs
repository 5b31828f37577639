//! The pipeline behind every source. Readers cut files into pieces; workers hash each page, and put those that the
//! baseline lacks into their own pack.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use crossbeam_channel::{Receiver, Sender, bounded};
use pgreel_base::{aligned, lock, parallel};
use pgreel_datadir::{Layout, RelationPath, page};
use pgreel_repo::backup::{BackupId, Entry, Node, PAGE_SIZE, PackWriter, Page, PageHash};
use pgreel_wal::{Fork, Lsn};

use super::Contents;
use super::archiving::Watch;
use super::baseline::{Baseline, Known};
use super::partly_read::PartlyRead;
use super::run::Run;

const PIECE_SIZE: usize = 2 << 20;
const MOST_QUEUED: usize = 4;
const LARGE_FILE: u64 = 32 << 20;
/// Each holds the old and the new map of its file, which take up to 12 MB.
const MOST_READERS: usize = 6;
/// A cluster with more bad pages than this has a problem that no list would help with.
const MOST_SUSPECTS: usize = 100_000;

/// A page with a wrong checksum or header, which may only have been read while it was being written.
pub(super) struct Suspect {
    pub path: String,
    pub relation: RelationPath,
    pub block: u32,
    pub lsn: Lsn,
}

/// Everything that was read. All of it is durable.
#[derive(Default)]
pub(super) struct Taken {
    /// The backup with which it shares pages.
    pub parent: Option<BackupId>,
    pub entries: Vec<Entry>,
    pub files: u64,
    pub bytes: u64,
    pub stored_bytes: u64,
    pub suspects: Vec<Suspect>,
}

struct OpenFile {
    path: Vec<u8>,
    relation: Option<RelationPath>,
    known: Known,
    content: Mutex<PartlyRead>,
}

impl OpenFile {
    /// The first page of each piece, until one has met the end.
    fn pieces(&self) -> impl Iterator<Item = usize> {
        (0..).step_by(PIECE_SIZE / PAGE_SIZE).take_while(|_| !lock(&self.content).has_ended())
    }
}

struct Piece {
    file: Arc<OpenFile>,
    first_page: usize,
    bytes: Vec<u8>,
    len: usize,
}

struct Shared<'a> {
    run: &'a Run<'a>,
    baseline: &'a Baseline,
    has_checksums: bool,
    watch: Option<Mutex<Watch>>,
    taken: Mutex<Taken>,
    spare: Mutex<Vec<Vec<u8>>>,
    failed: AtomicBool,
    /// How many of `postgresql.conf` and `pg_hba.conf` have come.
    settings_seen: AtomicU64,
    bytes_read: AtomicU64,
    /// When the first byte was read.
    begun: OnceLock<Instant>,
    next_draft: Mutex<Instant>,
}

/// Where a source puts what it reads, from any number of threads.
pub(super) struct Intake<'a> {
    shared: &'a Shared<'a>,
    pieces: Sender<Piece>,
    turn: Mutex<()>,
}

pub(super) fn run<T>(
    run: &Run,
    baseline: &Baseline,
    has_checksums: bool,
    watch: Option<Watch>,
    read: impl FnOnce(&Intake) -> Result<T>,
) -> Result<(T, Taken)> {
    let shared = Shared {
        run,
        baseline,
        has_checksums,
        watch: watch.map(Mutex::new),
        taken: Mutex::new(Taken { parent: baseline.parent().cloned(), ..Taken::default() }),
        spare: Mutex::default(),
        failed: AtomicBool::new(false),
        settings_seen: AtomicU64::new(0),
        bytes_read: AtomicU64::new(0),
        begun: OnceLock::new(),
        next_draft: Mutex::new(Instant::now() + Duration::from_secs(1)),
    };
    let workers = run.cluster.repository().transfers();
    let result = std::thread::scope(|scope| {
        let (pieces, queued) = bounded(workers.min(MOST_QUEUED));
        let work = |queued| shared.work(&queued).inspect_err(|_| shared.failed.store(true, Relaxed));
        let workers: Vec<_> =
            vec![queued; workers].into_iter().map(|queued| scope.spawn(move || work(queued))).collect();
        let read = read(&Intake { shared: &shared, pieces, turn: Mutex::default() });
        // A worker's error comes first: it is why the reader gave up.
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked")).and(read)
    });
    // Also after success, since waiting for WAL can still fail.
    shared.save_draft();
    let mut taken = std::mem::take(&mut *lock(&shared.taken));
    taken.entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    taken.entries.dedup_by(|a, b| a.path == b.path && a.node == b.node);
    Ok((result?, taken))
}

impl Intake<'_> {
    /// How many files, or pieces of a large one, to read at a time.
    pub(super) fn jobs(&self) -> usize {
        self.shared.run.cluster.repository().jobs().min(MOST_READERS)
    }

    pub(super) fn contents(&self) -> &Contents {
        &self.shared.run.contents
    }

    /// Says where the backup's WAL starts, which lets `expire` go on with what this backup does not need.
    pub(super) fn starts_at(&self, start: Lsn) {
        self.shared.run.lease.narrow(self.shared.baseline.hold(start));
    }

    /// Says about how much is to come.
    pub(super) fn expect(&self, bytes: u64) {
        self.shared.run.progress.begin("backing up", bytes);
    }

    /// Whether the data directory has had the files that a server needs to start.
    pub(super) fn has_seen_settings(&self) -> bool {
        self.shared.settings_seen.load(Relaxed) == 2
    }

    /// Notes a directory or a tablespace.
    pub(super) fn node(&self, path: &[u8], node: Node) {
        lock(&self.shared.taken).entries.push(Entry { path: path.to_vec(), node });
    }

    /// Takes in a file, as long as `content` turns out to be.
    pub(super) fn file(&self, path: &[u8], mut content: impl Read) -> Result<()> {
        let file = self.open(path)?;
        file.pieces()
            .try_for_each(|first_page| self.piece(&file, first_page, |_, rest| content.read(rest)))?;
        self.close(file)
    }

    /// As [`file`](Self::file), but a large one is read at several places at a time.
    pub(super) fn file_on_disk(&self, path: &[u8], content: &File) -> Result<()> {
        let file = self.open(path)?;
        let turn = self.turn_for(content)?;
        parallel::map(file.pieces(), if turn.is_some() { self.jobs() } else { 1 }, |first_page| {
            self.piece(&file, first_page, |at, rest| {
                content.read_at(rest, (first_page * PAGE_SIZE + at) as u64)
            })
        })?;
        drop(turn);
        self.close(file)
    }

    /// Large files take turns. If they were mixed in every pack, a restore would download each pack once for each of them.
    pub(super) fn turn_for(&self, file: &File) -> Result<Option<MutexGuard<'_, ()>>> {
        Ok((file.metadata()?.len() >= LARGE_FILE).then(|| lock(&self.turn)))
    }

    fn open(&self, path: &[u8]) -> Result<Arc<OpenFile>> {
        let shared = self.shared;
        if matches!(path, b"postgresql.conf" | b"pg_hba.conf") {
            shared.settings_seen.fetch_add(1, Relaxed);
        }
        let (relation, known) = (shared.relation(path), shared.baseline.known(path)?);
        Ok(Arc::new(OpenFile { path: path.to_vec(), relation, known, content: Mutex::default() }))
    }

    fn close(&self, file: Arc<OpenFile>) -> Result<()> {
        lock(&file.content).close();
        self.shared.release(file)
    }

    fn piece(
        &self,
        file: &Arc<OpenFile>,
        first_page: usize,
        read: impl FnMut(usize, &mut [u8]) -> io::Result<usize>,
    ) -> Result<()> {
        let mut bytes = lock(&self.shared.spare).pop().unwrap_or_default();
        let len = fill(aligned(&mut bytes, PIECE_SIZE), read)
            .with_context(|| format!("cannot read {}", String::from_utf8_lossy(&file.path)))?;
        if len < PIECE_SIZE {
            lock(&file.content).ends_at((first_page * PAGE_SIZE + len) as u64);
        }
        self.shared.pace(len as u64)?;
        let piece = Piece { file: file.clone(), first_page, bytes, len };
        if self.shared.failed.load(Relaxed) || self.pieces.send(piece).is_err() {
            bail!("storing the backup failed");
        }
        Ok(())
    }
}

/// Reads until `buffer` is full or the input ends. `read` gets how much has been read, and the rest of the buffer.
fn fill(buffer: &mut [u8], mut read: impl FnMut(usize, &mut [u8]) -> io::Result<usize>) -> io::Result<usize> {
    let mut len = 0;
    while len < buffer.len() {
        match read(len, &mut buffer[len..]) {
            Ok(0) => break,
            Ok(more) => len += more,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(len)
}

impl Shared<'_> {
    fn relation(&self, path: &[u8]) -> Option<RelationPath> {
        let path = str::from_utf8(path).ok()?;
        // The control file comes last in a stream, so the catalog version is taken from the path that it is part of.
        let catalog_version =
            path.split('/').nth(2).and_then(|name| name.rsplit('_').next()?.parse().ok()).unwrap_or(0);
        RelationPath::parse(path, Layout { major: self.run.cluster.identity().major, catalog_version })
    }

    /// Keeps to the rate, and fails if archiving stands still.
    fn pace(&self, bytes: u64) -> Result<()> {
        let total = self.bytes_read.fetch_add(bytes, Relaxed) + bytes;
        let rate = self.run.options.max_rate;
        let due = rate.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(total as f64 / rate as f64));
        loop {
            if let Some(watch) = &self.watch {
                lock(watch).look(&self.run.cluster)?;
            }
            match due.saturating_sub(self.begun.get_or_init(Instant::now).elapsed()) {
                Duration::ZERO => return Ok(()),
                ahead => std::thread::sleep(ahead.min(Duration::from_secs(1))),
            }
        }
    }

    fn work(&self, queued: &Receiver<Piece>) -> Result<()> {
        let mut packs = self.run.cluster.pack_writer();
        for Piece { file, first_page, mut bytes, len } in queued {
            let pages = (first_page..).zip(aligned(&mut bytes, len).chunks(PAGE_SIZE));
            let pages: Vec<Page> = pages
                .map(|(number, content)| self.page(&mut packs, &file, number, content))
                .collect::<Result<_>>()?;
            lock(&self.spare).push(bytes);
            self.run.progress.advance(len as u64);
            lock(&file.content).put(first_page, &pages);
            self.release(file)?;
        }
        let stored_bytes = packs.finish()?;
        lock(&self.taken).stored_bytes += stored_bytes;
        Ok(())
    }

    fn page(&self, packs: &mut PackWriter, file: &OpenFile, number: usize, content: &[u8]) -> Result<Page> {
        let hash = self.run.cluster.hash_page(content);
        self.check_page(file, number, content, &hash);
        let address = match file.known.find(number, &hash) {
            Some(address) => address,
            None => packs.add(content, file.relation.is_some())?,
        };
        Ok(Page { hash, address })
    }

    /// Takes note of a relation's page that the server would not accept.
    fn check_page(&self, file: &OpenFile, number: usize, content: &[u8], hash: &PageHash) {
        let Some(relation) = file.relation else { return };
        let block = relation.first_block().wrapping_add(number as u32);
        let mut filled;
        let (content, is_sound) = match content.try_into() {
            Ok(whole) if self.has_checksums => (whole, page::verify(whole, block)),
            Ok(whole) => (whole, page::verify_header(whole) && !file.known.was_corrupt(number, block, hash)),
            // The file ends inside a page. A server that is extending it writes zeros, or logs the page.
            Err(_) => {
                filled = [0; PAGE_SIZE];
                filled[..content.len()].copy_from_slice(content);
                (&filled, relation.fork != Fork::Main || filled == [0; PAGE_SIZE])
            }
        };
        if !is_sound {
            let suspects = &mut lock(&self.taken).suspects;
            if suspects.len() < MOST_SUSPECTS {
                let path = String::from_utf8_lossy(&file.path).into_owned();
                suspects.push(Suspect { path, relation, block, lsn: page::header(content).lsn() });
            }
        }
    }

    /// Whoever lets go of a file last enters it in the list.
    fn release(&self, file: Arc<OpenFile>) -> Result<()> {
        let Some(file) = Arc::into_inner(file) else { return Ok(()) };
        let content = std::mem::take(&mut *lock(&file.content)).finish();
        // After a failure, a piece may have been dropped instead of stored.
        let Some((size, pages)) = content.filter(|_| !self.failed.load(Relaxed)) else { return Ok(()) };
        let (map, stored_bytes) = self.run.cluster.store_map(&pages, file.known.map.as_ref())?;
        {
            let mut taken = lock(&self.taken);
            taken.entries.push(Entry { path: file.path, node: Node::File { size, map } });
            (taken.files, taken.bytes, taken.stored_bytes) =
                (taken.files + 1, taken.bytes + size, taken.stored_bytes + stored_bytes);
        }
        if let Ok(mut next_draft) = self.next_draft.try_lock()
            && *next_draft <= Instant::now()
        {
            let began = Instant::now();
            self.save_draft();
            // Drafts get a twentieth of one thread's time, however many files there are.
            *next_draft = Instant::now() + (began.elapsed() * 20).max(Duration::from_secs(1));
        }
        Ok(())
    }

    fn save_draft(&self) {
        let entries = lock(&self.taken).entries.clone();
        if let Err(error) = self.run.cluster.save_draft(&entries) {
            tracing::debug!("cannot save the draft: {error}");
        }
    }
}
