//! Segments that are not in the archive, but of which a streamed tail or a `.partial` file is.

use pgreel_base::{Error, Result};
use pgreel_wal::{FileName, Segment};

use super::{Damage, StoredFile, Tail};
use crate::Cluster;

/// The longest sound beginning of a segment that the repository has.
pub struct Unfinished {
    /// Padded with zeros to the size of a segment.
    pub file: StoredFile,
    /// Whether it is all of the segment, which its receiver has not yet archived.
    pub complete: bool,
    /// More than this was stored, and cannot be read.
    pub damage: Option<Damage>,
}

impl Cluster {
    /// What there is of a segment that is not archived: the longest of its tail and its `.partial` files.
    pub fn open_unfinished(&self, segment: Segment) -> Result<Option<Unfinished>> {
        let mut best = self.open_tail(segment)?.map(Unfinished::from);
        if best.as_ref().is_some_and(|tail| tail.complete) {
            return Ok(best);
        }
        // Only its records tell how long a `.partial` file is: the rest may be left from the file's earlier use.
        let reach = |file: &StoredFile| Ok::<_, Error>(file.summarize(segment)?.facts.last);
        let name = FileName::Partial(segment.name(self.segment_size()));
        for listed in self.other_files()?.iter().filter(|file| file.name == name) {
            let Some(file) = self.open_listed(listed)? else { continue };
            match &mut best {
                Some(best) if reach(&file)? > reach(&best.file)? => best.file = file,
                Some(_) => {}
                None => best = Some(Unfinished { file, complete: false, damage: None }),
            }
        }
        Ok(best)
    }
}

impl From<Tail> for Unfinished {
    fn from(mut tail: Tail) -> Unfinished {
        let (complete, damage) = (tail.is_complete(), tail.damage());
        // There may be many of these in a row.
        if complete {
            tail.shrink();
        }
        Unfinished { file: tail.into(), complete, damage }
    }
}
