//! The archive: the files that PostgreSQL hands over, each segment with a [`Summary`] of what is in it.
//!
//! A file is one object. If it is longer than a frame, the later frames are objects of their own, written first and
//! named by their hash. So the file appears in one atomic step, and no object is ever larger than a frame.

mod continuation;
pub mod index;
mod listing;
mod read;
mod reader;
mod summary;
mod tail;
mod transfer;
mod unfinished;
mod write;

use pgreel_wal::{FileName, SegmentName};
use serde::{Deserialize, Serialize};

pub use continuation::{ContinuationRecord, Continuations};
pub use listing::{ArchivedFile, ArchivedSegment};
pub use read::StoredFile;
pub use reader::FileReader;
pub use summary::{Damage, Event, Facts, NOTABLE_CHANGES, Outcomes, Summarizer, Summary, WalEventKind};
pub use tail::{FRAME_LEN, ListedTail, Tail, TailWriter};
pub use transfer::FileParcel;
pub use unfinished::Unfinished;
pub use write::{PreparedFile, Stored};

use crate::Cluster;
use crate::frame::Content;

/// The metadata of an archived file's object.
#[derive(Serialize, Deserialize)]
struct Meta {
    /// The frames after the first.
    parts: Vec<Content>,
    /// 0 if the file has no summary. A reader that does not know the version makes its own from the content.
    summary_version: u32,
    summary: Vec<u8>,
}

impl Cluster {
    /// The key of any file but a `.partial`, whose key this begins.
    fn file_key(&self, name: FileName) -> String {
        match name {
            FileName::Segment(segment) => self.key(format_args!("{}/{name}", segment_folder(segment))),
            FileName::History(_) => self.key(format_args!("history/{name}")),
            FileName::Backup(..) => self.key(format_args!("labels/{name}")),
            FileName::Partial(_) => self.key(format_args!("partial/{name}")),
        }
    }

    fn part_key(&self, name: FileName, part: &Content) -> String {
        format!("{}.part-{}-{}", self.file_key(name), part.len, hex::encode(&part.hash[..16]))
    }
}

/// A folder holds 4 GB of one timeline.
fn segment_folder(name: SegmentName) -> String {
    format!("wal/{}", &name.to_string()[..16])
}
