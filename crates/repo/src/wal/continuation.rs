//! Checks that consecutive segments fit together, and recovers the records that their edges cut, from summaries alone.

use pgreel_wal::layout::RecordHeader;
use pgreel_wal::typed::xlog;
use pgreel_wal::{Crc32c, Lsn, Problem, ReadError, Record, Rmgr, Xid};
use zerocopy::FromBytes;

use super::summary::Fragment;
use super::{Damage, Facts, Summary};
use crate::Identity;

/// A sound record that ends in a later segment than it begins in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContinuationRecord {
    pub lsn: Lsn,
    /// The facts of this one record.
    pub facts: Facts,
    /// Too little of the record was kept for `facts` to be complete. Decode from `lsn` to learn the rest.
    pub must_decode: bool,
}

/// Is shown the summaries of consecutive segments in turn.
#[derive(Clone, Debug)]
pub struct Continuations {
    identity: Identity,
    /// Nothing is known before the first summary, or after damage.
    behind: Option<Behind>,
}

#[derive(Clone, Debug, Default)]
struct Behind {
    last: Option<Lsn>,
    open: Option<(Lsn, Vec<Fragment>)>,
    /// The segment ended inside a record whose beginning was never seen.
    in_unknown_record: bool,
}

impl Continuations {
    pub fn new(identity: Identity) -> Continuations {
        Continuations { identity, behind: None }
    }

    /// Goes on to the segment that begins at `start`, and gives the record that ends in it but began before.
    pub fn cross(&mut self, start: Lsn, summary: &Summary) -> Result<Option<ContinuationRecord>, Damage> {
        let known =
            self.behind.take().filter(|behind| !behind.in_unknown_record && summary.first_timeline.is_some());
        let (mut behind, crossed) = match known {
            Some(mut behind) => {
                let crossed = self.join(&mut behind, start, summary);
                (behind, crossed)
            }
            None => (Behind::default(), Ok(None)),
        };
        if summary.damage.is_none() {
            if crossed.is_err() {
                behind = Behind::default();
            }
            behind.in_unknown_record = summary.is_inside_record() && behind.open.is_none();
            behind.last = summary.facts.last.map(|(lsn, _)| lsn).or(behind.last);
            behind.open = summary.cut.clone().map(|(lsn, fragment)| (lsn, vec![fragment])).or(behind.open);
            self.behind = Some(behind);
        }
        Ok(crossed?)
    }

    fn join(
        &self,
        behind: &mut Behind,
        start: Lsn,
        summary: &Summary,
    ) -> Result<Option<ContinuationRecord>, ReadError> {
        let mut continued = None;
        match (behind.open.take(), &summary.lead) {
            (None, Some(_)) => {
                return Err(ReadError {
                    lsn: start,
                    problem: Problem::PageHeader("the rest of a record that never began"),
                });
            }
            (Some((lsn, mut pieces)), Some(lead)) if !lead.abandoned => {
                pieces.push(lead.fragment.clone());
                if summary.is_inside_record() {
                    behind.open = Some((lsn, pieces));
                    return Ok(None);
                }
                let whole = self.assemble(lsn, lead.end, &pieces, behind.last);
                let whole = whole.map_err(|problem| ReadError { lsn, problem })?;
                let switched = whole.facts.kinds().eq([(Rmgr::XLOG, xlog::SWITCH)]);
                if !switched && lead.fragment.len() < RecordHeader::LEN as u64 && summary.is_blank() {
                    return Err(ReadError { lsn: lead.end, problem: Problem::Unwritten });
                }
                (behind.last, continued) = (Some(lsn), Some(whole));
            }
            // A record that a crash left unfinished drops out of the chain, which the link below confirms.
            _ => {}
        }
        match (summary.first, behind.last) {
            (Some((lsn, prev)), Some(last)) if prev != last => {
                Err(ReadError { lsn, problem: Problem::BrokenChain })
            }
            _ => Ok(continued),
        }
    }

    fn assemble(
        &self,
        lsn: Lsn,
        mut end: Lsn,
        pieces: &[Fragment],
        last: Option<Lsn>,
    ) -> Result<ContinuationRecord, Problem> {
        // The kept bytes are contiguous up to the first piece that was shortened, and that includes the header.
        let contiguous =
            pieces.iter().position(|piece| piece.rest_len != 0).map_or(pieces.len(), |index| index + 1);
        let bytes: Vec<u8> = pieces[..contiguous].iter().flat_map(|piece| &piece.kept).copied().collect();
        let (header, body) =
            RecordHeader::ref_from_prefix(&bytes).map_err(|_| Problem::Length(bytes.len() as u32))?;
        if pieces.iter().map(Fragment::len).sum::<u64>() != u64::from(header.len.get()) {
            return Err(Problem::Length(header.len.get()));
        }
        let mut crc = Crc32c::new().update(body);
        for (index, piece) in pieces.iter().enumerate() {
            if index >= contiguous {
                crc = crc.update(&piece.kept);
            }
            if piece.rest_len != 0 {
                crc = crc.combine(piece.rest_crc, piece.rest_len.into());
            }
        }
        if header.checksum(crc) != header.crc.get() {
            return Err(Problem::Crc);
        }
        if last.is_some_and(|last| last.0 != header.prev.get()) {
            return Err(Problem::BrokenChain);
        }

        let (rmgr, kind) = (Rmgr(header.rmgr), header.info & 0xF0);
        if (rmgr, kind) == (Rmgr::XLOG, xlog::SWITCH) {
            end = Lsn(end.0.next_multiple_of(self.identity.segment_size.bytes()));
        }
        let mut facts = Facts::default();
        let whole = bytes.len() == header.len.get() as usize;
        if whole {
            Record::parse(lsn, end, &bytes)
                .and_then(|record| facts.add(&record, self.identity.major))
                .map_err(Problem::Malformed)?;
        } else {
            facts.add_kind(rmgr, kind);
            facts.last = Some((lsn, end));
            facts.newest_xid = Some(Xid(header.xid.get())).filter(|&xid| xid != Xid(0));
        }
        let image = rmgr == Rmgr::XLOG && matches!(kind, xlog::IMAGE | xlog::IMAGE_FOR_HINT);
        Ok(ContinuationRecord { lsn, facts, must_decode: !whole && Facts::reads(rmgr) && !image })
    }
}

impl Summary {
    fn is_blank(&self) -> bool {
        self.first.is_none() && self.cut.is_none() && self.damage.is_none()
    }
}
