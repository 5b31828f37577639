//! Segments: ascending heap TIDs, the first one whole and each later one as a variable-length difference.

use zerocopy::IntoBytes;

use crate::page::reader::{Reader, U16, layouts};
use crate::page::tuple::Tid;
use crate::page::{PageError, Unsupported};

/// Differences are taken between TIDs packed into integers, with this many bits for the item number.
const ITEM_BITS: u32 = 11;

layouts! {
    struct SegmentHeader { first: Tid, len: U16 }
}

fn pack(tid: &Tid) -> u64 {
    u64::from(tid.block.get()) << ITEM_BITS | u64::from(tid.item.get())
}

fn unpack(packed: u64) -> Tid {
    Tid::new((packed >> ITEM_BITS) as u32, packed as u16 & ((1 << ITEM_BITS) - 1))
}

#[derive(Clone, Copy)]
struct Segment<'a> {
    header: &'a SegmentHeader,
    differences: &'a [u8],
    /// The header, the differences, and padding to an even length.
    bytes: &'a [u8],
}

impl<'a> Segment<'a> {
    fn take(data: &mut Reader<'a>) -> Result<Self, Unsupported> {
        let header: &SegmentHeader = data.peek()?;
        let len = usize::from(header.len);
        let bytes = data.bytes(size_of::<SegmentHeader>() + len.next_multiple_of(2))?;
        Ok(Self { header, differences: &bytes[size_of::<SegmentHeader>()..][..len], bytes })
    }

    fn packed_tids(self) -> impl Iterator<Item = u64> {
        let first = pack(&self.header.first);
        // Seven bits to a byte, the lowest first. The high bit says that more follow.
        let later = self.differences.split_inclusive(|byte| byte & 0x80 == 0).scan(first, |tid, bytes| {
            *tid = tid.wrapping_add(bytes.iter().rfold(0, |high, byte| high << 7 | u64::from(byte & 0x7F)));
            Some(*tid)
        });
        std::iter::once(first).chain(later)
    }
}

enum Edit<'a> {
    Delete,
    Insert(Segment<'a>),
    Replace(Segment<'a>),
    Add(&'a [Tid]),
}

impl<'a> Edit<'a> {
    /// Takes an edit and the position, among the page's old segments, that it applies to.
    fn take(data: &mut Reader<'a>) -> Result<(u8, Self), Unsupported> {
        let &[position, action] = data.take::<[u8; 2]>()?;
        let edit = match action {
            1 => Self::Delete,
            2 => Self::Insert(Segment::take(data)?),
            3 => Self::Replace(Segment::take(data)?),
            4 => {
                let count = data.u16()?;
                Self::Add(data.array(count)?)
            }
            _ => return Err(Unsupported::Flags),
        };
        Ok((position, edit))
    }
}

/// Changes to a leaf's segments, from left to right.
pub(super) struct Edits<'a>(Reader<'a>);

impl<'a> Edits<'a> {
    pub(super) fn parse(data: &mut Reader<'a>) -> Result<Self, Unsupported> {
        match data.u16()? {
            0 => Err(Unsupported::Length),
            count => data.repeated(count, Edit::take).map(Self),
        }
    }

    /// Writes the edited form of the segments `old` to the start of `room`, and returns its length.
    pub(super) fn apply(mut self, old: &[u8], room: &mut [u8]) -> Result<usize, PageError> {
        let next = |old: &mut _| Segment::take(old).map_err(|_| PageError::Layout);
        let (mut old, mut passed) = (Reader::new(old), 0);
        let mut out = Output { room, len: 0 };
        while !self.0.is_empty() {
            let (position, edit) = Edit::take(&mut self.0)?;
            while passed < usize::from(position) {
                out.put(next(&mut old)?.bytes)?;
                passed += 1;
            }
            if let Edit::Insert(new) = edit {
                out.put(new.bytes)?;
                continue;
            }
            let current = next(&mut old)?;
            passed += 1;
            match edit {
                Edit::Replace(new) => out.put(new.bytes)?,
                Edit::Add(tids) => out.put_segment(merge(current.packed_tids(), tids.iter().map(pack)))?,
                Edit::Delete | Edit::Insert(_) => {}
            }
        }
        out.put(old.rest()?)?;
        Ok(out.len)
    }
}

/// The union of two ascending series.
fn merge(a: impl Iterator<Item = u64>, b: impl Iterator<Item = u64>) -> impl Iterator<Item = u64> {
    let (mut a, mut b) = (a.peekable(), b.peekable());
    std::iter::from_fn(move || {
        let least = *a.peek().into_iter().chain(b.peek()).min()?;
        a.next_if_eq(&least);
        b.next_if_eq(&least);
        Some(least)
    })
}

struct Output<'a> {
    room: &'a mut [u8],
    len: usize,
}

impl Output<'_> {
    fn put(&mut self, bytes: &[u8]) -> Result<(), PageError> {
        self.room[self.len..].get_mut(..bytes.len()).ok_or(PageError::Full)?.copy_from_slice(bytes);
        self.len += bytes.len();
        Ok(())
    }

    fn put_segment(&mut self, mut packed_tids: impl Iterator<Item = u64>) -> Result<(), PageError> {
        let mut previous = packed_tids.next().ok_or(PageError::Layout)?;
        let mut header = SegmentHeader { first: unpack(previous), len: U16::ZERO };
        let header_start = self.len;
        self.put(header.as_bytes())?;
        let start = self.len;
        for tid in packed_tids {
            let mut difference = tid.checked_sub(previous).ok_or(PageError::Layout)?;
            while difference > 0x7F {
                self.put(&[difference as u8 | 0x80])?;
                difference >>= 7;
            }
            self.put(&[difference as u8])?;
            previous = tid;
        }
        let len = self.len - start;
        header.len.set(len as u16);
        self.room[header_start..start].copy_from_slice(header.as_bytes());
        self.put(&[0][..len % 2])
    }
}
