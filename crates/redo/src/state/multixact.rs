//! `pg_multixact`: for each multixact an offset, and at that offset its member transactions.

use pgreel_datadir::PAGE_SIZE;
use pgreel_wal::{Major, Record, Xid};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use super::counters::Counters;
use super::page_number;
use super::slru::{PAGES_PER_SEGMENT, Slru};
use crate::error::{RedoError, wrong_length};
use crate::storage::Storage;

const ZERO_OFFSETS_PAGE: u8 = 0x00;
const ZERO_MEMBERS_PAGE: u8 = 0x10;
const CREATE: u8 = 0x20;
pub(super) const TRUNCATE: u8 = 0x30;

/// Members are stored in groups: four status bytes, then four transaction ids.
const GROUP_SIZE: usize = 4 + 4 * 4;
const MEMBERS_PER_PAGE: u64 = (PAGE_SIZE / GROUP_SIZE * 4) as u64;
const LAST_STATUS: u32 = 5;

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct NarrowCreate {
    id: U32,
    offset: U32,
    count: U32,
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct FullCreate {
    id: U32,
    padding: U32,
    offset: U64,
    count: U32,
}

/// A new multixact.
struct Create<'r> {
    id: u32,
    offset: u64,
    members: &'r [Member],
}

impl<'r> Create<'r> {
    fn parse(data: &'r [u8], major: Major) -> Option<Self> {
        let (id, offset, count, rest) = if major.has_full_multixact_offsets() {
            let (head, rest) = FullCreate::ref_from_prefix(data).ok()?;
            (head.id, head.offset.get(), head.count, rest)
        } else {
            let (head, rest) = NarrowCreate::ref_from_prefix(data).ok()?;
            (head.id, head.offset.get().into(), head.count, rest)
        };
        let members = <[Member]>::ref_from_bytes_with_elems(rest, count.get() as usize).ok()?;
        Some(Self { id: id.get(), offset, members })
    }
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Member {
    xid: U32,
    status: U32,
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct NarrowTruncate {
    database: U32,
    old_oldest_id: U32,
    oldest_id: U32,
    old_oldest_offset: U32,
    oldest_offset: U32,
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct FullTruncate {
    database: U32,
    oldest_id: U32,
    oldest_offset: U64,
}

pub(super) struct MultiXacts<'a> {
    major: Major,
    offsets: Slru<'a>,
    members: Slru<'a>,
    last_zeroed: Option<u32>,
    /// An offsets page that was made ahead of the record that zeroes it.
    zeroed_early: Option<u32>,
}

impl<'a> MultiXacts<'a> {
    pub fn new(storage: &'a dyn Storage, major: Major) -> Self {
        let members = Slru::new(storage, "pg_multixact/members");
        Self {
            major,
            offsets: Slru::new(storage, "pg_multixact/offsets"),
            members: if major.has_full_multixact_offsets() { members.with_long_names() } else { members },
            last_zeroed: None,
            zeroed_early: None,
        }
    }

    pub fn redo(&mut self, record: &Record, counters: &mut Counters) -> Result<(), RedoError> {
        match record.kind() {
            ZERO_OFFSETS_PAGE => {
                let page = page_number(record, self.major, 0)?;
                if self.zeroed_early.take() != Some(page) {
                    self.zero_offsets(page)?;
                }
            }
            ZERO_MEMBERS_PAGE => self.members.zero(page_number(record, self.major, 0)?)?,
            CREATE => {
                let create =
                    Create::parse(record.main_data(), self.major).ok_or_else(|| wrong_length(record))?;
                if create.members.iter().any(|member| member.status > LAST_STATUS) {
                    return Err(RedoError::unsupported(record, "a member has an unknown status"));
                }
                self.store_offsets(&create)?;
                self.store_members(record, &create)?;
                create.members.iter().for_each(|member| counters.saw_xid(Xid(member.xid.get())));
                // Up to 18 the counter may rest at zero, which is no multixact, after it has wrapped around.
                let next = create.id.wrapping_add(1).max(self.major.has_full_multixact_offsets().into());
                counters.saw_multixact(next, self.advance(create.offset, create.members.len()));
            }
            _ => self.truncate(record, counters)?,
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<(), RedoError> {
        self.offsets.flush()?;
        self.members.flush()
    }

    fn offset_len(&self) -> usize {
        if self.major.has_full_multixact_offsets() { 8 } else { 4 }
    }

    fn offsets_per_page(&self) -> u32 {
        (PAGE_SIZE / self.offset_len()) as u32
    }

    /// The offset that lies `members` after another.
    fn advance(&self, offset: u64, members: usize) -> u64 {
        offset.wrapping_add(members as u64) & u64::MAX >> (64 - 8 * self.offset_len())
    }

    fn store_offsets(&mut self, create: &Create) -> Result<(), RedoError> {
        let next = create.id.wrapping_add(1).max(1);

        // Current minors store where the next multixact will begin, and have logged its page by now. Older ones log
        // the page only when that multixact is made, and the late zeroing must not wipe what is stored here.
        self.zeroed_early = None;
        let (page, next_page) = (create.id / self.offsets_per_page(), next / self.offsets_per_page());
        if next_page != page {
            let absent = match self.last_zeroed {
                Some(last) => last == page,
                None => !self.offsets.exists(next_page)?,
            };
            if absent {
                self.zero_offsets(next_page)?;
                self.zeroed_early = Some(next_page);
            }
        }
        self.set_offset(create.id, create.offset)?;
        // Zero would mean "not yet known", so the server leaves that offset unused.
        self.set_offset(next, self.advance(create.offset, create.members.len()).max(1))
    }

    fn store_members(&mut self, record: &Record, create: &Create) -> Result<(), RedoError> {
        for (index, member) in create.members.iter().enumerate() {
            let position = self.advance(create.offset, index);
            let (groups, _) =
                self.members.edit(members_page(record, position)?)?.as_chunks_mut::<GROUP_SIZE>();
            let (statuses, xids) = groups[(position % MEMBERS_PER_PAGE / 4) as usize].split_at_mut(4);
            statuses[position as usize % 4] = member.status.get() as u8;
            xids.as_chunks_mut().0[position as usize % 4] = member.xid.to_bytes();
        }
        Ok(())
    }

    fn zero_offsets(&mut self, page: u32) -> Result<(), RedoError> {
        self.last_zeroed = Some(page);
        self.offsets.zero(page)
    }

    fn set_offset(&mut self, id: u32, offset: u64) -> Result<(), RedoError> {
        let (len, per_page) = (self.offset_len(), self.offsets_per_page());
        let page = self.offsets.edit(id / per_page)?;
        page[(id % per_page) as usize * len..][..len].copy_from_slice(&offset.to_le_bytes()[..len]);
        Ok(())
    }

    fn truncate(&mut self, record: &Record, counters: &mut Counters) -> Result<(), RedoError> {
        let segment_of = |offset| members_page(record, offset).map(|page| page / PAGES_PER_SEGMENT);
        let (oldest_id, database) = if self.major.has_full_multixact_offsets() {
            let truncate =
                FullTruncate::ref_from_bytes(record.main_data()).map_err(|_| wrong_length(record))?;
            // The oldest member may not exist yet, so the page of the one before it stays.
            let first_kept = segment_of(truncate.oldest_offset.get().saturating_sub(1))?;
            self.members.remove_segments(|segment| segment < first_kept)?;
            (truncate.oldest_id, truncate.database)
        } else {
            let truncate =
                NarrowTruncate::ref_from_bytes(record.main_data()).map_err(|_| wrong_length(record))?;
            // Live members can fill more than half the circle, so only the record can say which segments are old.
            let from = segment_of(truncate.old_oldest_offset.get().into())?;
            let to = segment_of(truncate.oldest_offset.get().into())?;
            self.members.remove_segments(|segment| segment.wrapping_sub(from) < to.wrapping_sub(from))?;
            (truncate.oldest_id, truncate.database)
        };
        counters.truncate_multixacts(oldest_id.get(), database.get());

        // The oldest multixact may not exist yet, so the page of the one before it stays.
        let previous = match oldest_id.get() {
            0 | 1 => u32::MAX,
            oldest => oldest - 1,
        };
        self.offsets.truncate(previous / self.offsets_per_page(), self.offsets_per_page())
    }
}

fn members_page(record: &Record, offset: u64) -> Result<u32, RedoError> {
    u32::try_from(offset / MEMBERS_PER_PAGE)
        .map_err(|_| RedoError::unsupported(record, "its offset is too large"))
}
