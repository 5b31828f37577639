//! What is in the archive.

use jiff::Timestamp;
use pgreel_base::Result;
use pgreel_wal::{FileName, Segment, SegmentName, Timeline};

use super::{StoredFile, segment_folder};
use crate::Cluster;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArchivedSegment {
    pub segment: Segment,
    /// With its parts.
    pub stored_bytes: u64,
    /// Without them.
    pub object_bytes: u64,
    /// When it was archived, by the store's clock.
    pub modified: Timestamp,
}

/// A `.history`, `.backup` or `.partial` file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ArchivedFile {
    pub name: FileName,
    pub stored_bytes: u64,
    pub modified: Timestamp,
    key: String,
}

impl ArchivedFile {
    pub fn key(&self) -> &str {
        &self.key
    }
}

/// 4 GB of one timeline, by the segment that it begins with.
type Folder = SegmentName;

impl Cluster {
    /// The folders that may hold segments, in order. One request finds them all.
    pub fn segment_folders(&self) -> Result<Vec<Folder>> {
        let folders = self.shared().store.list(&self.key("wal"))?.folders;
        Ok(folders.iter().filter_map(|name| SegmentName::parse(&format!("{name}00000000"))).collect())
    }

    pub fn folder_of(&self, segment: Segment) -> Folder {
        let size = self.segment_size();
        Segment { number: segment.number - segment.number % ((1 << 32) / size.bytes()), ..segment }.name(size)
    }

    /// The segments in the same folder as this one, in order.
    pub fn segments_in(&self, folder: Folder) -> Result<Vec<ArchivedSegment>> {
        let mut segments: Vec<ArchivedSegment> = Vec::new();
        for object in self.list(segment_folder(folder))? {
            let (name, suffix) = object.name.split_once('.').unwrap_or((&object.name, ""));
            let name =
                SegmentName::parse(name).filter(|&name| segment_folder(name) == segment_folder(folder));
            let Some(segment) = name.and_then(|name| name.segment(self.segment_size())) else { continue };
            match segments.last_mut() {
                _ if suffix.is_empty() => segments.push(ArchivedSegment {
                    segment,
                    stored_bytes: object.size,
                    object_bytes: object.size,
                    modified: object.modified,
                }),
                Some(whole) if whole.segment == segment => whole.stored_bytes += object.size,
                _ => {}
            }
        }
        Ok(segments)
    }

    /// The last segment of a timeline, found without listing the rest.
    pub fn last_segment(&self, timeline: Timeline) -> Result<Option<ArchivedSegment>> {
        for folder in self.segment_folders()?.into_iter().rev().filter(|folder| folder.timeline() == timeline)
        {
            if let Some(last) = self.segments_in(folder)?.pop() {
                return Ok(Some(last));
            }
        }
        Ok(None)
    }

    /// The timelines whose history file is archived, in order.
    pub fn histories(&self) -> Result<Vec<Timeline>> {
        let names = self.list("history")?.into_iter().filter_map(|object| FileName::parse(&object.name));
        Ok(names
            .filter_map(|name| if let FileName::History(timeline) = name { Some(timeline) } else { None })
            .collect())
    }

    /// Every archived file that is not a whole segment.
    pub fn other_files(&self) -> Result<Vec<ArchivedFile>> {
        let mut files = Vec::new();
        for folder in ["history", "labels", "partial"] {
            for object in self.list(folder)?.into_iter().filter(|object| !object.name.contains(".part-")) {
                let Some(name) = object.name.split('-').next().and_then(FileName::parse) else { continue };
                let key = self.key(format_args!("{folder}/{}", object.name));
                files.push(ArchivedFile { name, stored_bytes: object.size, modified: object.modified, key });
            }
        }
        Ok(files)
    }

    pub fn open_listed(&self, file: &ArchivedFile) -> Result<Option<StoredFile>> {
        self.open_key(file.name, &file.key)
    }
}
