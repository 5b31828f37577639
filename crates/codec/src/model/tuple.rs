//! Heap and index tuples, wherever they occur.

use super::{Tid, shift_u16, take};
use crate::input::{u16_at, u32_at, u64_at};
use crate::table::{Channel, copy};

/// The tables for tuples that reach one relation in one way.
#[derive(Clone, Copy)]
pub(super) struct Tuples(pub usize);

impl Tuples {
    pub const TABLES: usize = 5;

    pub fn header(self) -> usize {
        self.0
    }

    /// The rest of a long null bitmap, or the addresses in a posting list.
    pub fn extra(self) -> usize {
        self.0 + 1
    }

    /// Bodies come in two kinds whose fields lie differently: with nulls or without, after an echo or not.
    pub fn body(self, other_kind: bool) -> usize {
        self.0 + 2 + usize::from(other_kind)
    }

    /// The encoder's choice for each tuple.
    pub fn choice(self) -> usize {
        self.0 + 4
    }
}

/// A heap tuple's fixed header and the byte after it, which is padding or the start of the null bitmap.
pub(super) const HEAP_HEADER: usize = 24;
/// Where the part of the header that WAL records carry begins: two info masks, the body's offset, one more byte.
pub(super) const LOGGED_FROM: usize = 18;
pub(super) const LOGGED_HEADER: usize = HEAP_HEADER - LOGGED_FROM;

const INDEX_HEADER: usize = 8;
const INDEX_INFO: usize = 6;
const INDEX_SIZE_MASK: u16 = 0x1fff;
/// Set in both the info and the item number of a B-tree tuple with a posting list.
const POSTING: u16 = 0x2000;

/// Passes the end of the null bitmap, which `rest` begins with, and returns the body and whether it has nulls.
#[inline(always)]
pub(super) fn bitmap<'a>(
    io: &mut impl Channel,
    tables: Tuples,
    logged: &[u8],
    mut rest: &'a mut [u8],
) -> (&'a mut [u8], bool) {
    let &[_, _, info, _, body_offset, _] = logged else { return (rest, false) };
    io.row(tables.extra(), take(&mut rest, usize::from(body_offset).saturating_sub(HEAP_HEADER)));
    (rest, info & 1 != 0)
}

/// The two headers that the next tuple on a page is likely to share, less their own addresses.
#[derive(Clone, Copy, Default)]
pub(super) struct RecentHeaders {
    usual: HeaderWords,
    latest: HeaderWords,
}

/// A heap tuple's header. Unlike bytes that are changed two at a time, words stay in registers.
#[derive(Clone, Copy, Default, Eq)]
struct HeaderWords([u64; HEAP_HEADER / 8]);

impl PartialEq for HeaderWords {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).fold(0, |difference, (a, b)| difference | a ^ b) == 0
    }
}

impl HeaderWords {
    #[inline(always)]
    fn read(bytes: &[u8; HEAP_HEADER]) -> Self {
        Self([u64_at(bytes, 0), u64_at(bytes, 8), u64_at(bytes, 16)])
    }

    #[inline(always)]
    fn write(self, bytes: &mut [u8; HEAP_HEADER]) {
        for (bytes, word) in bytes.as_chunks_mut().0.iter_mut().zip(self.0) {
            *bytes = word.to_le_bytes();
        }
    }

    /// As [`Tid::shift`], for the address at byte 12.
    #[inline(always)]
    fn shifted(mut self, address: Tid, sign: i32) -> Self {
        for (at, amount) in
            [(12, (address.block >> 16) as u16), (14, address.block as u16), (16, address.item)]
        {
            let (word, shift) = (&mut self.0[at / 8], at % 8 * 8);
            let sum = ((*word >> shift) as u16).wrapping_add(amount.wrapping_mul(sign as u16));
            *word = *word & !(0xffff << shift) | u64::from(sum) << shift;
        }
        self
    }
}

const USUAL: u8 = 0;
const LATEST: u8 = 1;
const NEW: u8 = 2;

/// A heap tuple on a page, at `address`.
#[inline(always)]
pub(super) fn stored_heap<C: Channel>(
    io: &mut C,
    tables: Tuples,
    recent: &mut RecentHeaders,
    address: Tid,
    tuple: &mut [u8],
) {
    let Some((header, rest)) = tuple.split_first_chunk_mut::<HEAP_HEADER>() else {
        return io.row(tables.extra(), tuple);
    };
    let mut relative = HeaderWords::read(header).shifted(address, -1);
    let [choice] = io.choice(tables.choice(), || {
        [if relative == recent.usual {
            USUAL
        } else if relative == recent.latest {
            LATEST
        } else {
            NEW
        }]
    });
    match choice {
        USUAL => relative = recent.usual,
        LATEST => (relative, recent.usual, recent.latest) = (recent.latest, recent.latest, recent.usual),
        _ => {
            let mut row = [0; HEAP_HEADER];
            relative.write(&mut row);
            io.row(tables.header(), &mut row);
            relative = HeaderWords::read(&row);
            recent.latest = relative;
        }
    }
    if !C::ENCODING {
        relative.shifted(address, 1).write(header);
    }
    let (body, has_nulls) = bitmap(io, tables, &header[LOGGED_FROM..], rest);
    io.row(tables.body(has_nulls), body);
}

/// The tuples of a multi-insert record, each after its length and at an even offset.
pub(super) fn inserted_heap_run(io: &mut impl Channel, tables: Tuples, mut run: &mut [u8]) {
    while let Some(header) = run.first_chunk_mut::<{ 2 + LOGGED_HEADER }>() {
        io.row(tables.header(), header);
        let header = take(&mut run, 2 + LOGGED_HEADER);
        // The length counts the last byte of the header.
        let len = usize::from(u16_at(header, 0)).saturating_sub(1);
        let (body, has_nulls) = bitmap(io, tables, &header[2..], take(&mut run, len));
        io.row(tables.body(has_nulls), body);
        io.row(tables.choice(), take(&mut run, len % 2));
    }
    io.row(tables.extra(), run);
}

/// An index tuple on a page.
#[inline(always)]
pub(super) fn stored_index(io: &mut impl Channel, tables: Tuples, tuple: &mut [u8]) {
    let len = tuple.len() as u16;
    let Some((header, rest)) = tuple.split_first_chunk_mut::<INDEX_HEADER>() else {
        return io.row(tables.extra(), tuple);
    };
    io.predicted(tables.header(), header, |header, sign| shift_u16(header, INDEX_INFO, len, sign));
    if u16_at(header, INDEX_INFO) & u16_at(header, 4) & POSTING == 0 {
        io.row(tables.body(false), rest);
    } else {
        posting_list(io, tables, header, rest);
    }
}

fn posting_list(io: &mut impl Channel, tables: Tuples, header: &[u8], mut rest: &mut [u8]) {
    let key_len = usize::from(u16_at(header, 2)).saturating_sub(INDEX_HEADER);
    io.row(tables.body(false), take(&mut rest, key_len));
    let (addresses, padding) = rest.as_chunks_mut::<6>();
    io.rows(tables.extra(), addresses);
    io.row(tables.body(true), padding);
}

/// Index tuples back to back. If they are new, `source` is the heap tuple that they probably point to.
#[inline(always)]
pub(super) fn index_run(
    io: &mut impl Channel,
    tables: Tuples,
    mut source: Option<(Tid, &Remembered, &mut u8)>,
    mut run: &mut [u8],
) {
    let address = source.as_ref().map_or(Tid::default(), |source| source.0);
    while let Some(header) = run.first_chunk_mut::<INDEX_HEADER>() {
        io.predicted(tables.header(), header, |header, sign| address.shift(header, 0, sign));
        let header = take(&mut run, INDEX_HEADER);
        let info = u16_at(header, INDEX_INFO);
        let rest = take(&mut run, usize::from(info & INDEX_SIZE_MASK).saturating_sub(INDEX_HEADER));
        match &mut source {
            Some((_, tuple, hint)) => echo(io, tables, tuple, hint, rest),
            None if info & u16_at(header, 4) & POSTING != 0 => posting_list(io, tables, header, rest),
            None => io.row(tables.body(false), rest),
        }
    }
    io.row(tables.extra(), run);
}

/// The start of the body of a heap tuple that a record wrote or showed.
#[derive(Clone, Copy)]
pub(super) struct Remembered {
    bytes: [u8; Self::MAX],
    len: u8,
}

impl Remembered {
    const MAX: usize = 63;
    pub const EMPTY: Self = Self { bytes: [0; Self::MAX], len: 0 };

    #[inline]
    pub fn set(&mut self, body: &[u8]) {
        let len = body.len().min(Self::MAX);
        copy(&mut self.bytes[..len], &body[..len]);
        self.len = len as u8;
    }

    #[inline]
    fn get(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

/// A body that may begin with a copy from `source`: an index key repeats a column, and an update its old row.
/// `hint` is where the encoder found the last one.
#[inline(always)]
pub(super) fn echo<C: Channel>(
    io: &mut C,
    tables: Tuples,
    source: &Remembered,
    hint: &mut u8,
    body: &mut [u8],
) {
    let source = source.get();
    let [start, len] = io.choice(tables.choice(), || find_echo(source, hint, body)).map(usize::from);
    let (Some(from), Some((to, rest))) = (source.get(start..start + len), body.split_at_mut_checked(len))
    else {
        return io.fail();
    };
    if !C::ENCODING {
        copy(to, from);
    }
    io.row(tables.body(len > 0), rest);
}

fn find_echo(source: &[u8], hint: &mut u8, body: &[u8]) -> [u8; 2] {
    let wanted = u32_at(body, 0);
    let begins_at = |&at: &usize| at + 4 <= source.len() && u32_at(source, at) == wanted;
    // Columns of four bytes or more are aligned, except for short strings.
    let step = if wanted & 1 == 1 { 1 } else { 4 };
    let found = Some(usize::from(*hint)).filter(begins_at);
    let found = found.or_else(|| (0..source.len()).step_by(step).find(begins_at));
    let Some(start) = found.filter(|_| body.len() >= 4) else { return [0, 0] };
    *hint = start as u8;
    let (source, mut len) = (&source[start..], 0);
    while len + 8 <= source.len().min(body.len()) && u64_at(source, len) == u64_at(body, len) {
        len += 8;
    }
    len += source[len..].iter().zip(&body[len..]).take_while(|(a, b)| a == b).count();
    // A match that runs a byte into the next column by chance would put that column out of line.
    [start as u8, if body[len..].iter().all(|&byte| byte == 0) { len } else { len & !3 } as u8]
}
