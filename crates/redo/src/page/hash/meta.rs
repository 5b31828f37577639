//! The metapage, and how many buckets an index starts with.
//!
//! Buckets are allocated in batches called split points. Each of the first ten doubles the index. From 512 buckets
//! on, a doubling takes four.

use zerocopy::FromZeros;

use super::{InitMeta, Special};
use crate::page::reader::{F64, U16, U32, layouts};
use crate::page::slotted::HEADER_SIZE;
use crate::page::{PAGE_SIZE, PageError};

const WHOLE_DOUBLINGS: u32 = 10;
const STEPS_PER_DOUBLING: u32 = 4;
const MAX_INITIAL_BUCKETS: u32 = 1 << 30;

/// The bytes that a page has for a bitmap.
pub(super) const BITMAP_ROOM: usize = PAGE_SIZE - HEADER_SIZE - size_of::<Special>();

layouts! {
    pub(super) struct Meta {
        magic: U32,
        version: U32,
        pub tuples: F64,
        fill_factor: U16,
        bitmap_room: U16,
        bitmap_bytes: U16,
        bitmap_bits_log2: U16,
        pub max_bucket: U32,
        pub high_mask: U32,
        pub low_mask: U32,
        pub split_point: U32,
        /// No overflow page with a lower number is free.
        pub first_free: U32,
        bitmap_count: U32,
        hash_function: U32,
        /// How many overflow and bitmap pages were allocated up to each split point.
        spares: [U32; 98],
        bitmaps: [U32; 1024],
        _pad: [u8; 4],
    }
}

impl Meta {
    pub(super) fn new(init: &InitMeta) -> Self {
        let wanted = init.expected_tuples.get() / f64::from(init.fill_factor.get());
        let split_point = split_point_for((wanted as u32).clamp(2, MAX_INITIAL_BUCKETS));
        let buckets = buckets_at(split_point);
        let high_mask = (buckets + 1).next_power_of_two() - 1;
        let bitmap_bytes = 1 << BITMAP_ROOM.ilog2();
        let mut meta = Self {
            magic: U32::new(0x0644_0640),
            version: U32::new(4),
            fill_factor: init.fill_factor,
            bitmap_room: U16::new(BITMAP_ROOM as u16),
            bitmap_bytes: U16::new(bitmap_bytes),
            bitmap_bits_log2: U16::new((bitmap_bytes * 8).ilog2() as u16),
            max_bucket: U32::new(buckets - 1),
            high_mask: U32::new(high_mask),
            low_mask: U32::new(high_mask >> 1),
            split_point: U32::new(split_point),
            hash_function: init.hash_function,
            ..Self::new_zeroed()
        };
        // The first bitmap page follows the buckets.
        meta.spares[split_point as usize].set(1);
        meta
    }

    pub(super) fn current_spares(&mut self) -> Result<&mut U32, PageError> {
        self.spares.get_mut(self.split_point.get() as usize).ok_or(PageError::Layout)
    }

    /// Notes that the file grew by an overflow or bitmap page.
    pub(super) fn add_spare(&mut self) -> Result<(), PageError> {
        self.current_spares().map(|spares| spares.set(spares.get().wrapping_add(1)))
    }

    pub(super) fn add_bitmap(&mut self, block: u32) -> Result<(), PageError> {
        self.bitmaps.get_mut(self.bitmap_count.get() as usize).ok_or(PageError::Full)?.set(block);
        self.bitmap_count += 1;
        Ok(())
    }
}

/// The first split point at which there are at least `buckets`.
fn split_point_for(buckets: u32) -> u32 {
    (0..).find(|&split_point| buckets_at(split_point) >= buckets).unwrap_or(0)
}

fn buckets_at(split_point: u32) -> u32 {
    let Some(steps) = split_point.checked_sub(WHOLE_DOUBLINGS) else { return 1 << split_point };
    let base = 1 << (WHOLE_DOUBLINGS - 1 + steps / STEPS_PER_DOUBLING);
    base + base / STEPS_PER_DOUBLING * (steps % STEPS_PER_DOUBLING + 1)
}
