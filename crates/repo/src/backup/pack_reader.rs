//! Finding packs and reading pages from them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use pgreel_base::{Error, Result};

use super::pack::{Index, MAX_SLOTS, Run};
use super::{PAGE_SIZE, PackId};
use crate::Cluster;
use crate::object::{Head, from_binary};

/// One version of a pack. A later generation holds the live pages of an earlier one, in the same slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListedPack {
    pub id: PackId,
    pub generation: u32,
    pub stored_bytes: u64,
    pub modified: Timestamp,
}

/// The packs that a cluster had when they were listed, each in its newest generation.
pub struct Packs {
    cluster: Cluster,
    newest: BTreeMap<PackId, ListedPack>,
}

impl Cluster {
    /// Every generation of every pack.
    pub fn list_packs(&self) -> Result<Vec<ListedPack>> {
        let parse = |object: pgreel_store::Listed| {
            let (id, generation) = object.name.split_once('-')?;
            let id = id.parse().ok()?;
            Some(ListedPack {
                id,
                generation: generation.parse().ok()?,
                stored_bytes: object.size,
                modified: object.modified,
            })
        };
        let mut packs: Vec<ListedPack> = self.list("packs")?.into_iter().filter_map(parse).collect();
        packs.sort_unstable_by_key(|pack| (pack.id, pack.generation));
        Ok(packs)
    }

    pub fn packs(&self) -> Result<Packs> {
        let mut newest = BTreeMap::new();
        newest.extend(self.list_packs()?.into_iter().map(|pack| (pack.id, pack)));
        Ok(Packs { cluster: self.clone(), newest })
    }
}

/// A pack's head and its index, checked against each other.
pub struct OpenPack {
    pub(super) head: Head,
    pub(super) index: Index,
}

impl OpenPack {
    /// The frame that holds a slot, and where in that frame's content.
    pub fn locate(&self, slot: u32) -> Result<(usize, std::ops::Range<usize>)> {
        let place = |(frame, runs): (usize, &Vec<Run>)| Some((frame, locate(runs, &[slot]).pop()?.1));
        self.index.iter().enumerate().find_map(place).ok_or_else(|| lacks_a_page(&self.head))
    }
}

fn lacks_a_page(head: &Head) -> Error {
    Error::damaged(&head.key, "it lacks a page that a backup needs")
}

impl Packs {
    /// One generation of one pack, whether it is the newest or not.
    pub(super) fn only(cluster: &Cluster, pack: &ListedPack) -> Packs {
        Packs { cluster: cluster.clone(), newest: BTreeMap::from([(pack.id, *pack)]) }
    }

    /// Goes on as if these packs were not there.
    pub fn without(mut self, unwanted: impl Fn(PackId) -> bool) -> Packs {
        self.newest.retain(|&id, _| !unwanted(id));
        self
    }

    pub fn get(&self, id: PackId) -> Option<&ListedPack> {
        self.newest.get(&id)
    }

    pub fn open(&self, id: PackId) -> Result<OpenPack> {
        let key = self.cluster.pack_key(id, self.get(id).map_or(0, |pack| pack.generation));
        let head = self.cluster.shared().head(&key)?.ok_or_else(|| Error::missing(&key))?;
        let index: Index = from_binary(&key, &head.meta)?;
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
            return Err(Error::damaged(&key, "its index does not fit its frames"));
        }
        Ok(OpenPack { head, index })
    }

    /// Reads these slots of one pack, which must be sorted, in one request. `visit` gets each wanted slot's position in
    /// `slots` with its content, a frame's worth at a time, and the contents of consecutive slots are adjacent.
    ///
    /// The stored bytes are authenticated. It is for `visit` to check each page against the hash in its map.
    pub fn read<E: From<Error>>(
        &self,
        id: PackId,
        slots: &[u32],
        mut visit: impl FnMut(&[u8], &[(usize, std::ops::Range<usize>)]) -> Result<(), E>,
    ) -> Result<(), E> {
        let OpenPack { head, index } = self.open(id)?;
        let wanted: Vec<_> = index.iter().map(|runs| locate(runs, slots)).collect();
        let mut found = vec![false; slots.len()];
        let each_once =
            wanted.iter().flatten().all(|(position, _)| !std::mem::replace(&mut found[*position], true));
        if !each_once || found.contains(&false) {
            return Err(lacks_a_page(&head).into());
        }
        let needed = |places: &Vec<_>| !places.is_empty();
        let (Some(first), Some(last)) = (wanted.iter().position(needed), wanted.iter().rposition(needed))
        else {
            return Ok(());
        };
        let (shared, span) = (self.cluster.shared(), head.span(first..last + 1));
        let bytes =
            shared.store.get(&head.key, Some(span.clone()))?.ok_or_else(|| Error::missing(&head.key))?;
        let mut content = Vec::new();
        for (frame, places) in wanted.iter().enumerate().filter(|(_, places)| needed(places)) {
            head.open(frame, (span.start, &bytes), |info, packed| {
                shared.jobs.take().framer.decode_unchecked(&head.key, info, packed, &mut content)
            })?;
            visit(&content, places)?;
        }
        Ok(())
    }

    /// The content of a frame that [`OpenPack::locate`] has named.
    pub fn frame(&self, OpenPack { head, .. }: &OpenPack, frame: usize) -> Result<Vec<u8>> {
        let (shared, span, mut content) = (self.cluster.shared(), head.span(frame..frame + 1), Vec::new());
        let bytes =
            shared.store.get(&head.key, Some(span.clone()))?.ok_or_else(|| Error::missing(&head.key))?;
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
        let key = self.cluster.pack_key(id, self.get(id).map_or(0, |pack| pack.generation));
        Error::damaged(&key, "a page is not the one that a backup names")
    }
}

/// Where in a frame's content each of the sorted `slots` lies that it holds.
fn locate(runs: &[Run], slots: &[u32]) -> Vec<(usize, std::ops::Range<usize>)> {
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
