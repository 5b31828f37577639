//! A number for each slot of many packs. That is a thousandth of the pages' size, so it goes to a temporary file.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, OnceLock};

use pgreel_base::{Error, ErrorKind, Result, lock, temporary};
use pgreel_repo::backup::{Address, PackId};
use zerocopy::IntoBytes;

/// So many numbers are written at a time: 2 MB.
const BUFFERED: usize = 1 << 18;
/// If they cannot be written, so many stay in memory: 64 MB.
const MOST_IN_MEMORY: usize = 1 << 23;

#[derive(Default)]
pub(crate) struct SlotTable {
    file: OnceLock<io::Result<File>>,
    state: Mutex<State>,
}

/// The numbers form one row, which begins in the file and ends in memory. No pack is split between the two.
#[derive(Default)]
struct State {
    /// Where in the row each pack begins, and how many slots it has.
    packs: HashMap<PackId, (usize, usize)>,
    written: usize,
    rest: Vec<u64>,
    cannot_write: bool,
}

impl SlotTable {
    pub(crate) fn insert(&self, pack: PackId, slots: &[u64]) {
        let state = &mut *lock(&self.state);
        state.packs.insert(pack, (state.written + state.rest.len(), slots.len()));
        state.rest.extend_from_slice(slots);
        if state.rest.len() >= BUFFERED && !state.cannot_write {
            let file = self.file.get_or_init(temporary::file);
            // It may be the database's own disk, which must not be filled.
            let write = |file: &File| {
                has_room(file) && file.write_all_at(state.rest.as_bytes(), byte(state.written)).is_ok()
            };
            if file.as_ref().is_ok_and(write) {
                state.written += state.rest.len();
                state.rest.clear();
            } else {
                state.cannot_write = true;
            }
        }
    }

    /// Whether it should be given no more packs.
    pub(crate) fn is_full(&self) -> bool {
        lock(&self.state).rest.len() >= MOST_IN_MEMORY
    }

    /// The numbers of up to `count` slots from this one on, unless its pack is not in the table.
    pub(crate) fn get(&self, first: Address, count: usize) -> Result<Option<Vec<u64>>> {
        let state = lock(&self.state);
        let Some(&(start, len)) = state.packs.get(&first.pack) else { return Ok(None) };
        let skipped = len.min(first.slot as usize);
        let (start, count) = (start + skipped, count.min(len - skipped));
        let (Some(Ok(file)), true) = (self.file.get(), start < state.written) else {
            return Ok(Some(state.rest[start - state.written..][..count].to_vec()));
        };
        drop(state);
        let mut numbers = vec![0u64; count];
        file.read_exact_at(numbers.as_mut_bytes(), byte(start)).map_err(|error| {
            Error::new(
                ErrorKind::Failed,
                format!("cannot read a temporary file in {}: {error}", temporary::directory().display()),
            )
        })?;
        Ok(Some(numbers))
    }
}

fn byte(position: usize) -> u64 {
    (position * size_of::<u64>()) as u64
}

/// The file never grows larger than what it leaves free.
fn has_room(file: &File) -> bool {
    let free = temporary::room_for(file);
    file.metadata().is_ok_and(|metadata| metadata.len() + byte(2 * BUFFERED) < free)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pack(number: u64) -> PackId {
        format!("{number:016x}").parse().unwrap()
    }

    #[test]
    fn it_gives_the_same_answers_with_a_file_and_without() {
        let without =
            SlotTable { file: OnceLock::from(Err(io::ErrorKind::NotFound.into())), ..Default::default() };
        for (table, is_full) in [(SlotTable::default(), false), (without, true)] {
            let mut slots = vec![0; 8000];
            for number in 0..1100 {
                slots[7998..].copy_from_slice(&[number, !number]);
                table.insert(pack(number), &slots);
            }
            assert_eq!(table.is_full(), is_full);
            let get = |number, slot| table.get(Address { pack: pack(number), slot }, 3).unwrap();
            for number in 0..1100 {
                assert_eq!(get(number, 7997), Some(vec![0, number, !number]));
                assert_eq!(get(number, 7999), Some(vec![!number]));
                assert_eq!(get(number, u32::MAX), Some(vec![]));
            }
            assert_eq!(get(1100, 0), None);
        }
    }
}
