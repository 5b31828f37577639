//! Tuple identifiers, and the tuple header that all index types but BRIN share.

use super::reader::{Reader, U16, layouts};
use super::{PageError, Unsupported};
use zerocopy::FromBytes;

/// The block number that stands for none.
pub(super) const NO_BLOCK: u32 = u32::MAX;

layouts! {
    /// A block number stored as two halves, the high one first.
    pub(super) struct SplitBlock { high: U16, low: U16 }

    /// The address of an item: a block, and a line pointer on it.
    pub(super) struct Tid { pub block: SplitBlock, pub item: U16 }

    pub(super) struct IndexTupleHeader { pub tid: Tid, pub info: U16 }
}

impl SplitBlock {
    pub(super) const fn new(block: u32) -> Self {
        Self { high: U16::new((block >> 16) as u16), low: U16::new(block as u16) }
    }

    pub(super) fn get(self) -> u32 {
        u32::from(self.high.get()) << 16 | u32::from(self.low.get())
    }
}

impl Tid {
    pub(super) const INVALID: Self = Self::new(NO_BLOCK, 0);

    pub(super) const fn new(block: u32, item: u16) -> Self {
        Self { block: SplitBlock::new(block), item: U16::new(item) }
    }
}

impl IndexTupleHeader {
    pub(super) const SIZE_MASK: u16 = 0x1FFF;

    pub(super) fn of(tuple: &[u8]) -> Result<&Self, PageError> {
        Ok(Self::ref_from_prefix(tuple).map_err(|_| PageError::Layout)?.0)
    }

    pub(super) fn of_mut(tuple: &mut [u8]) -> Result<&mut Self, PageError> {
        Ok(Self::mut_from_prefix(tuple).map_err(|_| PageError::Layout)?.0)
    }

    /// The length of the whole tuple.
    pub(super) fn size(&self) -> usize {
        usize::from(self.info.get() & Self::SIZE_MASK)
    }
}

/// Takes one index tuple. PostgreSQL pads every one to a multiple of 8 bytes, and counts that in its size.
#[inline]
pub(super) fn index_tuple<'a>(data: &mut Reader<'a>) -> Result<&'a [u8], Unsupported> {
    let size = data.peek::<IndexTupleHeader>()?.size();
    if size == 0 || !size.is_multiple_of(8) {
        return Err(Unsupported::Length);
    }
    data.bytes(size)
}

/// Index tuples that lie end to end.
pub(super) struct IndexTuples<'a> {
    data: Reader<'a>,
    count: usize,
}

impl<'a> IndexTuples<'a> {
    /// Takes all that is left of `data`.
    pub(super) fn rest(data: &mut Reader<'a>) -> Result<Self, Unsupported> {
        let mut tuples = Self { data: *data, count: 0 };
        while !data.is_empty() {
            index_tuple(data)?;
            tuples.count += 1;
        }
        Ok(tuples)
    }

    pub(super) fn take(data: &mut Reader<'a>, count: usize) -> Result<Self, Unsupported> {
        Ok(Self { data: data.repeated(count, index_tuple)?, count })
    }
}

impl<'a> Iterator for IndexTuples<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        self.count = self.count.checked_sub(1)?;
        index_tuple(&mut self.data).ok()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.count, Some(self.count))
    }
}

impl ExactSizeIterator for IndexTuples<'_> {}
