//! Reading pages from packs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use bytes::Bytes;
use pgreel_base::{Error, Result, lock};

use super::listing::PackListing;
use super::pack::{Index, MAX_SLOTS, Run};
use super::{BundleId, ListedPack, PAGE_SIZE, PackId};
use crate::Cluster;
use crate::object::{Head, from_binary};

/// Reading this much takes less time than a request of its own for the head.
const READ_WHOLE: u64 = 1 << 20;

/// The packs that a cluster had when they were listed, each in its newest generation.
pub struct Packs {
    cluster: Cluster,
    newest: BTreeMap<PackId, ListedPack>,
    /// The packs of bundles that are gone.
    lost: BTreeMap<PackId, BundleId>,
    /// Those that a later listing showed somewhere else.
    moved: Mutex<BTreeMap<PackId, ListedPack>>,
}

/// The object that a pack lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StoredIn {
    Itself(PackId),
    Bundle(BundleId),
}

/// Packs that have been read whole.
#[derive(Default)]
pub struct Fetched(BTreeMap<PackId, (ListedPack, Bytes)>);

impl Cluster {
    pub fn packs(&self) -> Result<Packs> {
        let PackListing { packs, lost, .. } = self.pack_listing()?;
        let lost = lost.iter().flat_map(|bundle| bundle.packs().map(|pack| (pack.id, bundle.id)));
        // Of the packs with one id, the last counts.
        let mut newest = BTreeMap::new();
        newest.extend(packs.into_iter().map(|pack| (pack.id, pack)));
        Ok(Packs { cluster: self.clone(), newest, lost: lost.collect(), moved: Mutex::default() })
    }

    /// The key of the object that holds a pack.
    pub fn object_of_pack(&self, pack: &ListedPack) -> String {
        pack.bundle().map_or_else(|| self.key_of_pack(pack), |bundle| self.bundle_key(bundle))
    }

    /// As much of this part of a pack as there is.
    fn part_of_pack(&self, pack: &ListedPack, part: Range<u64>) -> Result<Bytes> {
        let (key, offset) = (self.object_of_pack(pack), pack.within.map(|(_, offset)| offset));
        let place = |byte: u64| offset.map_or(byte, |offset| offset + byte.min(pack.stored_bytes));
        self.shared().get_stashed(&key, Some(place(part.start)..place(part.end)))?.ok_or(Error::missing(key))
    }

    /// All bytes of packs that lie in one object, as the store has them now.
    pub(super) fn whole_packs(&self, packs: &[ListedPack]) -> Result<Vec<Bytes>> {
        self.whole_packs_by(packs, |key, range| self.shared().read_back(key, range))
    }

    fn whole_packs_by(
        &self,
        packs: &[ListedPack],
        get: impl Fn(&str, Option<Range<u64>>) -> Result<Option<Bytes>>,
    ) -> Result<Vec<Bytes>> {
        let Some(key) = packs.first().map(|pack| self.object_of_pack(pack)) else { return Ok(Vec::new()) };
        let place = |pack: &ListedPack| pack.within.map(|(_, offset)| offset..offset + pack.stored_bytes);
        let span = packs.iter().filter_map(place).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        let bytes = get(&key, span.clone())?.ok_or(Error::missing(key))?;
        let cut = |pack| match place(pack).zip(span.as_ref()) {
            Some((place, span)) => {
                let [from, to] =
                    [place.start, place.end].map(|byte| bytes.len().min((byte - span.start) as usize));
                bytes.slice(from..to)
            }
            None => bytes.clone(),
        };
        Ok(packs.iter().map(cut).collect())
    }

    /// One generation of one pack, whether it is the newest or not.
    pub(super) fn open_pack(&self, pack: &ListedPack) -> Result<OpenPack> {
        let key = self.key_of_pack(pack);
        let head = self.shared().head_from(&key, |len| self.part_of_pack(pack, 0..len).map(Some))?;
        OpenPack::new(pack, head.ok_or(Error::missing(key))?)
    }

    pub(super) fn parse_pack(&self, pack: &ListedPack, bytes: &[u8]) -> Result<OpenPack> {
        OpenPack::new(pack, Head::parse(&self.shared().secrets, &self.key_of_pack(pack), bytes)?)
    }
}

/// Positions in a list of slots, each with its place in a frame's content.
type Places = Vec<(usize, Range<usize>)>;

/// A pack's head and its index, checked against each other.
pub struct OpenPack {
    listed: ListedPack,
    pub(super) head: Head,
    pub(super) index: Index,
}

impl OpenPack {
    fn new(listed: &ListedPack, head: Head) -> Result<OpenPack> {
        let index: Index = from_binary(&head.key, &head.meta)?;
        let sane = |run: &Run| {
            run.first < MAX_SLOTS
                && run.count <= MAX_SLOTS - run.first
                && (1..=PAGE_SIZE).contains(&run.len.into())
        };
        let total =
            |runs: &[Run]| runs.iter().map(|run| u64::from(run.count) * u64::from(run.len)).sum::<u64>();
        let fits = index.len() == head.frames.len()
            && index
                .iter()
                .zip(&head.frames)
                .all(|(runs, frame)| runs.iter().all(sane) && total(runs) == u64::from(frame.content.len));
        if !fits {
            return Err(Error::damaged(&head.key, "its index does not fit its frames"));
        }
        Ok(OpenPack { listed: *listed, head, index })
    }

    /// For each frame, where it holds which of these sorted slots. Fails unless each is there once.
    fn places_of(&self, slots: &[u32]) -> Result<Vec<Places>> {
        let wanted: Vec<Places> = self.index.iter().map(|runs| locate(runs, slots)).collect();
        let mut found = vec![false; slots.len()];
        let each_once =
            wanted.iter().flatten().all(|(position, _)| !std::mem::replace(&mut found[*position], true));
        if each_once && !found.contains(&false) { Ok(wanted) } else { Err(lacks_a_page(&self.head)) }
    }

    /// The frame that holds a slot, and where in that frame's content.
    pub fn locate(&self, slot: u32) -> Result<(usize, Range<usize>)> {
        let place = |(frame, runs): (usize, &Vec<Run>)| Some((frame, locate(runs, &[slot]).pop()?.1));
        self.index.iter().enumerate().find_map(place).ok_or_else(|| lacks_a_page(&self.head))
    }
}

fn lacks_a_page(head: &Head) -> Error {
    Error::damaged(&head.key, "it lacks a page that a backup needs")
}

impl Packs {
    /// The error for a pack that is not listed. It names the object to look for.
    pub fn missing(&self, id: PackId) -> Error {
        let bundle = self.lost.get(&id).map(|&bundle| self.cluster.bundle_key(bundle));
        Error::missing(bundle.unwrap_or_else(|| self.cluster.pack_key(id, 0)))
    }

    /// Whether the listing alone gives reason to think that packs are missing.
    pub fn is_suspect(&self) -> bool {
        self.newest.is_empty() || !self.lost.is_empty()
    }

    /// Goes on as if these packs were not there.
    pub fn without(mut self, unwanted: impl Fn(PackId) -> bool) -> Packs {
        self.newest.retain(|&id, _| !unwanted(id));
        self
    }

    pub fn get(&self, id: PackId) -> Option<&ListedPack> {
        self.newest.get(&id)
    }

    /// Packs with the same answer are best fetched together.
    pub fn stored_in(&self, id: PackId) -> StoredIn {
        self.get(id).and_then(ListedPack::bundle).map_or(StoredIn::Itself(id), StoredIn::Bundle)
    }

    /// One that was not listed may have been written since.
    fn last_seen(&self, id: PackId) -> ListedPack {
        let new =
            ListedPack { id, generation: 0, stored_bytes: 0, modified: Default::default(), within: None };
        lock(&self.moved).get(&id).or(self.get(id)).copied().unwrap_or(new)
    }

    /// Reads a pack, and looks for it again if that fails. `expire` moves packs under a reader that could not write a lease,
    /// and mending under any.
    fn wherever<T>(&self, id: PackId, read: impl Fn(&ListedPack) -> Result<T>) -> Result<T> {
        let pack = self.last_seen(id);
        let error = match read(&pack) {
            Err(error) if error.is_loss() => error,
            outcome => return outcome,
        };
        if self.last_seen(id) == pack {
            let mut now = self.cluster.packs()?.newest;
            now.retain(|id, pack| self.get(*id) != Some(pack));
            *lock(&self.moved) = now;
        }
        let found = self.last_seen(id);
        if (found.generation, found.within) == (pack.generation, pack.within) {
            Err(if self.get(id).is_none() && self.lost.contains_key(&id) { self.missing(id) } else { error })
        } else {
            read(&found)
        }
    }

    pub fn open(&self, id: PackId) -> Result<OpenPack> {
        self.wherever(id, |pack| self.cluster.open_pack(pack))
    }

    /// Reads packs that are [stored in](Self::stored_in) one object with one request, unless it is a single large one, of
    /// which only some frames may be wanted.
    pub fn fetch(&self, ids: &[PackId]) -> Result<Fetched> {
        let packs: Vec<ListedPack> = ids.iter().filter_map(|&id| self.get(id).copied()).collect();
        if matches!(packs[..], [only] if only.stored_bytes > READ_WHOLE) {
            return Ok(Fetched::default());
        }
        let get = |key: &str, range| self.cluster.shared().get_stashed(key, range);
        // If the object has gone, each pack is looked for when it is read.
        let bytes = pgreel_base::unless_lost(self.cluster.whole_packs_by(&packs, get))?.unwrap_or_default();
        Ok(Fetched(packs.iter().zip(bytes).map(|(pack, bytes)| (pack.id, (*pack, bytes))).collect()))
    }

    /// Reads these slots of one pack, which must be sorted. `visit` gets each wanted slot's position in
    /// `slots` with its content, a frame's worth at a time, and the contents of consecutive slots are adjacent.
    ///
    /// The stored bytes are authenticated. It is for `visit` to check each page against the hash in its map.
    pub fn read<E: From<Error>>(
        &self,
        fetched: &Fetched,
        id: PackId,
        slots: &[u32],
        mut visit: impl FnMut(&[u8], &[(usize, Range<usize>)]) -> Result<(), E>,
    ) -> Result<(), E> {
        let needed = |places: &Places| !places.is_empty();
        let (head, wanted, start, bytes) = match fetched.0.get(&id) {
            Some((pack, bytes)) => {
                let open = self.cluster.parse_pack(pack, bytes)?;
                let wanted = open.places_of(slots)?;
                (open.head, wanted, 0, bytes.clone())
            }
            None => self.wherever(id, |pack| {
                let open = self.cluster.open_pack(pack)?;
                let wanted = open.places_of(slots)?;
                let first = wanted.iter().position(needed).unwrap_or(0);
                let span = open.head.span(first..wanted.iter().rposition(needed).map_or(0, |last| last + 1));
                Ok((open.head, wanted, span.start, self.cluster.part_of_pack(pack, span)?))
            })?,
        };
        let (shared, mut content) = (self.cluster.shared(), Vec::new());
        for (frame, places) in wanted.iter().enumerate().filter(|(_, places)| needed(places)) {
            head.open(frame, (start, &bytes), |info, packed| {
                shared.jobs.take().framer.decode_unchecked(&head.key, info, packed, &mut content)
            })?;
            visit(&content, places)?;
        }
        Ok(())
    }

    /// The content of a frame that [`OpenPack::locate`] has named.
    pub fn frame(&self, OpenPack { listed, head, .. }: &OpenPack, frame: usize) -> Result<Vec<u8>> {
        let (shared, span, mut content) = (self.cluster.shared(), head.span(frame..frame + 1), Vec::new());
        let bytes = self.wherever(listed.id, |pack| {
            // The head fits only its own generation.
            let pack = if pack.generation == listed.generation { pack } else { listed };
            self.cluster.part_of_pack(pack, span.clone())
        })?;
        head.decode(
            &shared.secrets,
            &mut shared.jobs.take().framer,
            frame,
            (span.start, &bytes),
            &mut content,
        )?;
        Ok(content)
    }

    /// The error for a pack that is sound in itself, but holds something else than a map says.
    pub fn misfit(&self, id: PackId) -> Error {
        Error::damaged(
            self.cluster.key_of_pack(&self.last_seen(id)),
            "a page is not the one that a backup names",
        )
    }
}

/// Where in a frame's content each of the sorted `slots` lies that it holds.
fn locate(runs: &[Run], slots: &[u32]) -> Places {
    let (mut places, mut offset) = (Vec::new(), 0);
    for run in runs {
        let len = usize::from(run.len);
        let [from, to] =
            [run.first, run.first + run.count].map(|bound| slots.partition_point(|&slot| slot < bound));
        places.extend((from..to).map(|position| {
            let start = offset + (slots[position] - run.first) as usize * len;
            (position, start..start + len)
        }));
        offset += run.count as usize * len;
    }
    places
}
