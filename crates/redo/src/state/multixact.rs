//! `pg_multixact`: for each multixact an offset, and at that offset its member transactions.

use pgreel_datadir::PAGE_SIZE;
use pgreel_wal::{Major, Record, Xid};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use super::page_number;
use super::slru::{PAGES_PER_SEGMENT, Slru};
use crate::error::{RedoError, wrong_length};
use crate::storage::Storage;

const ZERO_OFFSETS_PAGE: u8 = 0x00;
const ZERO_MEMBERS_PAGE: u8 = 0x10;
const CREATE: u8 = 0x20;
pub(super) const TRUNCATE: u8 = 0x30;

const OFFSETS_PER_PAGE: u32 = PAGE_SIZE as u32 / 4;

/// Members are stored in groups: four status bytes, then four transaction ids.
const GROUP_SIZE: usize = 4 + 4 * 4;
const MEMBERS_PER_PAGE: u32 = (PAGE_SIZE / GROUP_SIZE * 4) as u32;
const LAST_STATUS: u32 = 5;

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Create {
    id: U32,
    offset: U32,
    count: U32,
    members: [Member],
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Member {
    xid: U32,
    status: U32,
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Truncate {
    database: U32,
    old_oldest_id: U32,
    oldest_id: U32,
    old_oldest_offset: U32,
    oldest_offset: U32,
}

pub(super) struct MultiXacts<'a> {
    offsets: Slru<'a>,
    members: Slru<'a>,
    last_zeroed: Option<u32>,
    /// An offsets page that was made ahead of the record that zeroes it.
    zeroed_early: Option<u32>,
}

impl<'a> MultiXacts<'a> {
    pub fn new(storage: &'a dyn Storage) -> Self {
        Self {
            offsets: Slru::new(storage, "pg_multixact/offsets"),
            members: Slru::new(storage, "pg_multixact/members"),
            last_zeroed: None,
            zeroed_early: None,
        }
    }

    /// Returns the transactions that the record names.
    pub fn redo<'r>(
        &mut self,
        record: &Record<'r>,
        major: Major,
    ) -> Result<impl Iterator<Item = Xid> + use<'r>, RedoError> {
        let mut named: &[Member] = &[];
        match record.kind() {
            ZERO_OFFSETS_PAGE => {
                let page = page_number(record, major, 0)?;
                if self.zeroed_early.take() != Some(page) {
                    self.zero_offsets(page)?;
                }
            }
            ZERO_MEMBERS_PAGE => self.members.zero(page_number(record, major, 0)?)?,
            CREATE => {
                let create = Create::ref_from_bytes(record.main_data())
                    .ok()
                    .filter(|create| create.count.get() as usize == create.members.len())
                    .ok_or_else(|| wrong_length(record))?;
                if create.members.iter().any(|member| member.status > LAST_STATUS) {
                    return Err(RedoError::unsupported(record, "a member has an unknown status"));
                }
                self.create(create)?;
                named = &create.members;
            }
            _ => self
                .truncate(Truncate::ref_from_bytes(record.main_data()).map_err(|_| wrong_length(record))?)?,
        }
        Ok(named.iter().map(|member| Xid(member.xid.get())))
    }

    pub fn flush(&mut self) -> Result<(), RedoError> {
        self.offsets.flush()?;
        self.members.flush()
    }

    fn create(&mut self, create: &Create) -> Result<(), RedoError> {
        let (id, offset) = (create.id.get(), create.offset.get());
        let next = id.wrapping_add(1).max(1);

        // Current minors store where the next multixact will begin, and have logged its page by now. Older ones log
        // the page only when that multixact is made, and the late zeroing must not wipe what is stored here.
        self.zeroed_early = None;
        let (page, next_page) = (id / OFFSETS_PER_PAGE, next / OFFSETS_PER_PAGE);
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
        self.set_offset(id, offset)?;
        // Zero would mean "not yet known", so the server leaves that offset unused.
        self.set_offset(next, offset.wrapping_add(create.count.get()).max(1))?;

        for (index, member) in create.members.iter().enumerate() {
            let position = offset.wrapping_add(index as u32);
            let (groups, _) = self.members.edit(position / MEMBERS_PER_PAGE)?.as_chunks_mut::<GROUP_SIZE>();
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

    fn set_offset(&mut self, id: u32, offset: u32) -> Result<(), RedoError> {
        let (entries, _) = self.offsets.edit(id / OFFSETS_PER_PAGE)?.as_chunks_mut();
        entries[(id % OFFSETS_PER_PAGE) as usize] = offset.to_le_bytes();
        Ok(())
    }

    fn truncate(&mut self, truncate: &Truncate) -> Result<(), RedoError> {
        // Live members can fill more than half the circle, so only the record can say which segments are old.
        let [from, to] = [truncate.old_oldest_offset, truncate.oldest_offset]
            .map(|offset| offset.get() / MEMBERS_PER_PAGE / PAGES_PER_SEGMENT);
        self.members.remove_segments(|segment| segment.wrapping_sub(from) < to.wrapping_sub(from))?;

        // The oldest multixact may not exist yet, so the page of the one before it stays.
        let previous = match truncate.oldest_id.get() {
            0 | 1 => u32::MAX,
            oldest => oldest - 1,
        };
        self.offsets.truncate(previous / OFFSETS_PER_PAGE, OFFSETS_PER_PAGE)
    }
}
