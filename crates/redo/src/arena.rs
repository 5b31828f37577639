//! The records of a piece of WAL, packed one after another in memory that a later piece uses again.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use memmap2::MmapMut;
use pgreel_wal::layout::RecordHeader;
use pgreel_wal::{Lsn, Record};
use prefetch_index::prefetch_index;
use zerocopy::FromBytes;

const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy)]
pub(crate) struct RecordId(u32);

/// The memory of arenas that are gone. Faulting it in anew would cost a third as much as decoding WAL into it.
pub(crate) type Spare = Arc<Mutex<Vec<MmapMut>>>;

/// Replay needs neither a record's link nor its CRC, so those fields hold where it begins and how far it reaches.
pub(crate) struct Arena {
    memory: MmapMut,
    len: usize,
    spare: Option<Spare>,
}

impl Arena {
    /// It grows as needed, and memory is only taken as it is filled.
    pub fn new(capacity: usize, spare: Option<&Spare>) -> io::Result<Self> {
        let used = spare.and_then(|spare| spare.lock().unwrap_or_else(PoisonError::into_inner).pop());
        Ok(Self { memory: used.map_or_else(|| map(capacity), Ok)?, len: 0, spare: spare.cloned() })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn push(&mut self, record: &Record) -> io::Result<RecordId> {
        let (id, bytes) = (RecordId(self.len as u32), record.bytes());
        if self.len + bytes.len() > self.memory.len() {
            self.grow(bytes.len())?;
        }
        let place = &mut self.memory[self.len..][..bytes.len()];
        place.copy_from_slice(bytes);
        let (header, _) = RecordHeader::mut_from_prefix(place).expect("a record has a header");
        header.prev.set(record.lsn().0);
        header.crc.set((record.end().0 - record.lsn().0) as u32);
        self.len += bytes.len();
        Ok(id)
    }

    #[cold]
    fn grow(&mut self, more: usize) -> io::Result<()> {
        let mut larger = map(2 * self.len + more)?;
        larger[..self.len].copy_from_slice(&self.memory[..self.len]);
        self.memory = larger;
        Ok(())
    }

    /// Has the processor bring a record's beginning into its cache.
    #[inline]
    pub fn prefetch(&self, id: RecordId) {
        for offset in [0, 64, 128] {
            prefetch_index(&self.memory[..], id.0 as usize + offset);
        }
    }

    #[inline(always)]
    pub fn get(&self, id: RecordId) -> Record<'_> {
        let bytes = &self.memory[id.0 as usize..];
        let (header, _) = RecordHeader::ref_from_prefix(bytes).expect("the id is from push");
        let (lsn, span) = (header.prev.get(), u64::from(header.crc.get()));
        Record::parse(Lsn(lsn), Lsn(lsn + span), &bytes[..header.len.get() as usize])
            .expect("it was parsed before")
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if let Some(spare) = &self.spare
            && let Ok(empty) = MmapMut::map_anon(0)
        {
            let memory = std::mem::replace(&mut self.memory, empty);
            spare.lock().unwrap_or_else(PoisonError::into_inner).push(memory);
        }
    }
}

fn map(capacity: usize) -> io::Result<MmapMut> {
    if capacity < HUGE_PAGE {
        return MmapMut::map_anon(capacity);
    }
    let memory = MmapMut::map_anon(capacity.next_multiple_of(HUGE_PAGE))?;
    // Workers jump between records far apart, and huge pages spare them most TLB misses. It is only advice.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}
