//! Where changed pages wait until replay has ended: in memory, and beyond that in a temporary file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use pgreel_base::{Error, ErrorKind, Result, lock, temporary};
use pgreel_repo::backup::PAGE_SIZE;

/// What it takes in memory to know where a page waits.
const BYTES_PER_PLACE: u64 = 16;
/// With the least memory, so many pages may still wait in the file: 8 GB.
const LEAST_PLACES: u64 = 1 << 20;

pub(super) type Bytes = [u8; PAGE_SIZE];

/// The first places are in memory, and the others in the file.
#[derive(Clone, Copy)]
pub(super) struct Place(u32);

pub(super) struct Scratch {
    in_memory: u32,
    file: Option<File>,
    capacity: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pages: Vec<Box<Bytes>>,
    /// How many places were ever given out, and those of them that came back.
    made: u32,
    free: Vec<Place>,
}

impl Scratch {
    /// `room` is how many bytes the file may take.
    pub(super) fn new(memory: u64, file: Option<File>, room: u64) -> Scratch {
        let in_memory = (memory / 4 * 3 / PAGE_SIZE as u64).clamp(64, 1 << 30);
        let most_places = (memory / 4 / BYTES_PER_PLACE).clamp(LEAST_PLACES, 1 << 30);
        let in_file = if file.is_some() { most_places.min(room / PAGE_SIZE as u64) } else { 0 };
        let (in_memory, capacity) = (in_memory as u32, (in_memory + in_file) as u32);
        Scratch { in_memory, file: file.filter(|_| in_file > 0), capacity, state: Mutex::default() }
    }

    /// It still takes pages then, but the caller should store those that wait.
    pub(super) fn is_full(&self) -> bool {
        let state = lock(&self.state);
        state.made - state.free.len() as u32 >= self.capacity
    }

    pub(super) fn add(&self, bytes: &Bytes) -> Result<Place> {
        let mut state = lock(&self.state);
        let place = state.free.pop().unwrap_or(Place(state.made));
        if place.0 == state.made {
            state.made += 1;
            if self.in_file(place).is_none() {
                state.pages.push(Box::new(*bytes));
                return Ok(place);
            }
        }
        drop(state);
        self.write(place, bytes).map(|()| place)
    }

    pub(super) fn write(&self, place: Place, bytes: &Bytes) -> Result<()> {
        match self.in_file(place) {
            Some((file, offset)) => file.write_all_at(bytes, offset).map_err(failed)?,
            None => *lock(&self.state).pages[place.0 as usize] = *bytes,
        }
        Ok(())
    }

    pub(super) fn read(&self, place: Place, bytes: &mut Bytes) -> Result<()> {
        match self.in_file(place) {
            Some((file, offset)) => file.read_exact_at(bytes, offset).map_err(failed)?,
            None => *bytes = *lock(&self.state).pages[place.0 as usize],
        }
        Ok(())
    }

    pub(super) fn release(&self, places: impl Iterator<Item = Place>) {
        lock(&self.state).free.extend(places);
    }

    fn in_file(&self, Place(number): Place) -> Option<(&File, u64)> {
        Some((self.file.as_ref()?, u64::from(number.checked_sub(self.in_memory)?) * PAGE_SIZE as u64))
    }
}

fn failed(error: io::Error) -> Error {
    let message = format!("cannot use a temporary file in {}: {error}", temporary::directory().display());
    Error::new(ErrorKind::Failed, message).with_hint("set TMPDIR to a directory on a disk that has room.")
}
