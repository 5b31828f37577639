//! How the encoder finds the number of a record's shape. Nothing here is part of the format.

use pgreel_wal::layout::{BlockHeader, RecordHeader, part};
use rustc_hash::FxHashMap;

use super::shape::{KIND, KIND_LEN, Layout, SLACK};
use crate::input::{u32_at, u64_at};

const GUESSES: usize = 1024;

/// A shape, as the bits that a record's headers must have.
struct Pattern {
    kind: u32,
    /// A mask and the bits under it, for each eight bytes.
    words: Vec<(u64, u64)>,
    len: usize,
    layout: Layout,
}

#[derive(Default)]
pub(super) struct Recogniser {
    /// Numbers start at 1.
    numbers: FxHashMap<Box<[u8]>, u16>,
    patterns: Vec<Pattern>,
    /// By a hash of a few telling bytes: the shape that had them last. Most records are spared a parse by it.
    guesses: Vec<u16>,
    layout: Layout,
    /// Of the last record: its shape, or 0 if that is new, and then its template.
    pub number: u16,
    pub template: Vec<u8>,
}

impl Recogniser {
    pub fn reset(&mut self) {
        self.numbers.clear();
        self.patterns.clear();
        self.guesses.clear();
        self.guesses.resize(GUESSES, 0);
    }

    /// Whether the record of `len` bytes has well-formed headers. At least [`SLACK`] bytes follow it in `buffer`.
    #[inline(always)]
    pub fn look_at(&mut self, buffer: &[u8], len: usize) -> bool {
        let (kind, body) = (u32_at(buffer, KIND.start), &buffer[RecordHeader::LEN..len + SLACK]);
        let slot = slot(kind, body);
        self.number = self.guesses[slot];
        let guess = self.patterns.get(usize::from(self.number).wrapping_sub(1));
        if guess.is_some_and(|pattern| pattern.fits(kind, body)) {
            return true;
        }
        let is_sound = self.parse(&buffer[..len]);
        self.guesses[slot] = self.number;
        is_sound
    }

    fn parse(&mut self, record: &[u8]) -> bool {
        let body = &record[RecordHeader::LEN..];
        let Some(len) = self.layout.parse(body) else { return false };
        self.template.clear();
        self.template.extend_from_slice(&record[KIND]);
        self.template.extend_from_slice(&body[..len]);
        self.layout.fields.iter().for_each(|field| self.template[KIND_LEN..][field.place()].fill(0));
        self.number = self.numbers.get(&self.template[..]).copied().unwrap_or(0);
        true
    }

    /// Gives the last record's new shape the next number.
    pub fn learn(&mut self) {
        let mut headers = self.template[KIND_LEN..].to_vec();
        let len = headers.len();
        let mut mask = vec![0xff; len];
        self.layout.fields.iter().for_each(|field| mask[field.place()].fill(0));
        [&mut headers, &mut mask].into_iter().for_each(|bytes| bytes.resize(len + SLACK, 0));
        let words = (0..len).step_by(8).map(|at| (u64_at(&mask, at), u64_at(&headers, at))).collect();
        self.patterns.push(Pattern {
            kind: u32_at(&self.template, 0),
            words,
            len,
            layout: self.layout.clone(),
        });
        self.numbers.insert(self.template[..].into(), self.patterns.len() as u16);
    }
}

impl Pattern {
    /// With the same bytes between the fields, a parse takes the same steps. If the lengths add up, it also ends there.
    #[inline(always)]
    fn fits(&self, kind: u32, body: &[u8]) -> bool {
        let mut difference = u64::from(kind ^ self.kind);
        for (word, (mask, bits)) in body.as_chunks().0.iter().zip(&self.words) {
            difference |= u64::from_le_bytes(*word) & mask ^ bits;
        }
        let payload = self.layout.payload(|field| self.layout.fields[field].read(body) as usize);
        difference == 0 && self.len + payload + SLACK == body.len()
    }
}

/// Hashes the kind of record and, if it begins with a block reference, that one's flags and the number of its relation.
#[inline(always)]
fn slot(kind: u32, body: &[u8]) -> usize {
    let [id, flags] = [body[0], body[1]];
    let relation = u32_at(body, if flags & BlockHeader::HAS_IMAGE == 0 { 12 } else { 17 });
    let block = if id <= part::MAX_BLOCK_ID { u64::from(relation) << 8 | u64::from(flags) } else { 0 };
    ((block << 24 ^ u64::from(kind)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - GUESSES.ilog2())) as usize
}
