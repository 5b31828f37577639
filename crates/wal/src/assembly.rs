//! Putting a record together from its pieces.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use crate::layout::{RecordHeader, part};
use crate::{Crc32c, Lsn, Problem, Record, Rmgr};

/// How much of an abridged record stays.
const KEPT: usize = 1 << 20;

/// The bytes of a record so far.
///
/// `pg_logical_emit_message` writes records of up to 1 GB, which mean nothing to recovery. An *abridging* assembly keeps
/// only the first megabyte of such a message, and checks the rest against the CRC as it goes by. The result is a valid
/// record of that shorter length, at the place of the long one. [`Record::written_len`] gives the length that it had.
#[derive(Clone, Debug, Default)]
pub struct Assembly {
    bytes: Vec<u8>,
    abridges: bool,
    rest: Option<Rest>,
}

/// What an abridged record goes on with.
#[derive(Clone, Copy, Debug)]
struct Rest {
    len: usize,
    /// Of all that follows the header.
    crc: Crc32c,
    /// Where the record has the length of its main data.
    main_len_at: usize,
}

impl Assembly {
    pub(crate) fn abridging() -> Assembly {
        Assembly { abridges: true, ..Assembly::default() }
    }

    pub(crate) fn clear(&mut self) {
        self.bytes.clear();
        self.rest = None;
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// How many bytes were not kept.
    pub(crate) fn left_out(&self) -> usize {
        self.rest.map_or(0, |rest| rest.len)
    }

    /// How many bytes it was given.
    pub(crate) fn given(&self) -> usize {
        self.bytes.len() + self.left_out()
    }

    /// Takes in the record's next bytes.
    pub fn extend(&mut self, mut piece: &[u8]) {
        if self.abridges && self.bytes.len() < KEPT && self.bytes.len() + piece.len() >= KEPT {
            let (kept, after) = piece.split_at(KEPT - self.bytes.len());
            self.bytes.extend_from_slice(kept);
            let crc = Crc32c::new().update(&self.bytes[RecordHeader::LEN..]);
            self.rest = main_len_of_message(&self.bytes).map(|main_len_at| Rest { len: 0, crc, main_len_at });
            piece = after;
        }
        match &mut self.rest {
            Some(rest) => (rest.len, rest.crc) = (rest.len + piece.len(), rest.crc.update(piece)),
            None => self.bytes.extend_from_slice(piece),
        }
    }

    /// Call this once, when all bytes are there. An abridged record gets lengths that fit, and a CRC that is right exactly if
    /// the long one's was.
    pub(crate) fn close(&mut self) {
        let Some(Rest { len, crc, main_len_at }) = self.rest else { return };
        self.bytes[main_len_at..][..4].copy_from_slice(U32::new((KEPT - main_len_at - 4) as u32).as_bytes());
        let Ok((header, body)) = RecordHeader::mut_from_prefix(&mut self.bytes) else { return };
        let covered = &header.as_bytes()[..std::mem::offset_of!(RecordHeader, crc)];
        let is_sound =
            crc.update(covered).finish() == header.crc.get() && header.len.get() as usize == KEPT + len;
        header.len.set(KEPT as u32);
        let right = header.checksum_of(body);
        header.crc.set(if is_sound { right } else { !right });
    }

    /// Checks the record, which is whole now and spans `lsn..end`, and shows it to `visit`.
    pub fn finish<T>(mut self, lsn: Lsn, end: Lsn, visit: impl FnOnce(&Record) -> T) -> Result<T, Problem> {
        self.close();
        if !Record::crc_matches(&self.bytes) {
            return Err(Problem::Crc);
        }
        let record = Record::parse(lsn, end, &self.bytes).map_err(Problem::Malformed)?;
        Ok(visit(&record.abridged_by(self.left_out())))
    }
}

/// Where a logical message has the length of its main data, given its first bytes. `None` for any other record.
fn main_len_of_message(start: &[u8]) -> Option<usize> {
    let (header, mut rest) = RecordHeader::ref_from_prefix(start).ok()?;
    loop {
        rest = match rest {
            [part::ORIGIN, _, _, after @ ..] | [part::TOP_XID, _, _, _, _, after @ ..] => after,
            [part::LONG_MAIN_DATA, after @ ..] if Rmgr(header.rmgr) == Rmgr::LOGICAL_MESSAGE => {
                let (at, (main_len, _)) = (start.len() - after.len(), U32::ref_from_prefix(after).ok()?);
                return (at + 4 + main_len.get() as usize == header.len.get() as usize).then_some(at);
            }
            _ => return None,
        };
    }
}
