//! Models: what PostgreSQL's pages, tuples and records look like, written as the tables their bytes go to.
//!
//! Each runs unchanged in both directions, over a [`Channel`](crate::table::Channel). None trusts its input:
//! a length is clamped to the bytes there are, so a wrong guess costs space and never correctness.
//!
//! The layouts that they know are spelled out here rather than borrowed from the crates that replay WAL. Those
//! follow PostgreSQL as it changes, and these are part of a stored format.

mod change;
pub(crate) mod image;
mod method;
pub(crate) mod page;
mod recognise;
pub(crate) mod record;
pub(crate) mod shape;
mod tuple;

use crate::input::{u16_at, u32_at};

/// Adds `sign` times `amount` to the 16-bit number at `at`, if the row reaches that far.
#[inline(always)]
fn shift_u16(row: &mut [u8], at: usize, amount: u16, sign: i32) {
    if let Some(field) = row.get_mut(at..at + 2) {
        let shifted = u16_at(field, 0).wrapping_add(amount.wrapping_mul(sign as u16));
        field.copy_from_slice(&shifted.to_le_bytes());
    }
}

/// Adds `sign` times `amount` to the 32-bit number at `at`, if the row reaches that far.
#[inline(always)]
fn shift_u32(row: &mut [u8], at: usize, amount: u32, sign: i32) {
    if let Some(field) = row.get_mut(at..at + 4) {
        let shifted = u32_at(field, 0).wrapping_add(amount.wrapping_mul(sign as u32));
        field.copy_from_slice(&shifted.to_le_bytes());
    }
}

/// Removes and returns the first `len` bytes, or all if there are fewer.
#[inline(always)]
fn take<'a>(bytes: &mut &'a mut [u8], len: usize) -> &'a mut [u8] {
    let all = std::mem::take(bytes);
    let taken;
    (taken, *bytes) = all.split_at_mut(len.min(all.len()));
    taken
}

/// The address of a tuple.
#[derive(Clone, Copy, Default)]
struct Tid {
    block: u32,
    item: u16,
}

impl Tid {
    /// Adds `sign` times this address to the one stored at `at`, whose block has its high half first.
    #[inline(always)]
    fn shift(self, row: &mut [u8], at: usize, sign: i32) {
        shift_u16(row, at, (self.block >> 16) as u16, sign);
        shift_u16(row, at + 2, self.block as u16, sign);
        shift_u16(row, at + 4, self.item, sign);
    }
}
