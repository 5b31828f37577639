//! The records of a batch, packed one after another in memory that the next batch but one uses again.

use std::io;

use memmap2::MmapMut;
use pgreel_wal::{Lsn, Record};
use prefetch_index::prefetch_index;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, U32, U64, Unaligned};

#[derive(Clone, Copy)]
pub(crate) struct RecordId(u32);

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Prefix {
    lsn: U64<zerocopy::NativeEndian>,
    /// From the record's start to its end in the WAL, page headers and padding included.
    span: U32<zerocopy::NativeEndian>,
    length: U32<zerocopy::NativeEndian>,
}

pub(crate) struct Arena {
    memory: MmapMut,
    len: usize,
}

impl Arena {
    /// The most that a [`RecordId`] can address.
    pub const MAX_CAPACITY: usize = u32::MAX as usize;

    /// Memory is only taken as it is filled.
    pub fn new(capacity: usize) -> io::Result<Self> {
        let memory = MmapMut::map_anon(capacity)?;
        // Workers jump between records far apart, and huge pages spare them most TLB misses. It is only advice.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        Ok(Self { memory, len: 0 })
    }

    pub fn space_for(record: &Record) -> usize {
        size_of::<Prefix>() + record.bytes().len()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn capacity(&self) -> usize {
        self.memory.len()
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// The caller has made sure that there is room.
    #[inline]
    pub fn push(&mut self, record: &Record) -> RecordId {
        let (id, bytes) = (RecordId(self.len as u32), record.bytes());
        let (prefix, rest) = Prefix::mut_from_prefix(&mut self.memory[self.len..]).expect("there is room");
        prefix.lsn.set(record.lsn().0);
        prefix.span.set((record.end().0 - record.lsn().0) as u32);
        prefix.length.set(bytes.len() as u32);
        rest[..bytes.len()].copy_from_slice(bytes);
        self.len += Self::space_for(record);
        id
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
        let (prefix, rest) =
            Prefix::ref_from_prefix(&self.memory[id.0 as usize..]).expect("the id is from push");
        let (lsn, bytes) = (prefix.lsn.get(), &rest[..prefix.length.get() as usize]);
        Record::parse(Lsn(lsn), Lsn(lsn + u64::from(prefix.span.get())), bytes).expect("it was parsed before")
    }
}
