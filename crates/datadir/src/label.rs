//! `backup_label`: where recovery of a base backup must start.

use pgreel_wal::{Lsn, Segment, SegmentSize, Timeline};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackupLabel {
    /// The redo pointer of the checkpoint that the backup began with.
    pub start: Lsn,
    /// Where that checkpoint's record is.
    pub checkpoint: Lsn,
    pub timeline: Timeline,
    /// If set, the backup is consistent at its control file's minimum recovery point. Otherwise it is consistent
    /// at the end-of-backup record.
    pub from_standby: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LabelError {
    #[error("backup_label has no valid {0} line")]
    Line(&'static str),
    #[error("backup_label belongs to an incremental backup, which pg_combinebackup must complete first")]
    Incremental,
}

impl BackupLabel {
    /// The file's path in a data directory.
    pub const PATH: &str = "backup_label";

    pub fn parse(bytes: &[u8]) -> Result<Self, LabelError> {
        // The user's own label text can be in any encoding.
        let text = String::from_utf8_lossy(bytes);
        let value = |key: &str| text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(": "));
        if value("INCREMENTAL FROM LSN").is_some() {
            return Err(LabelError::Incremental);
        }
        let (start, timeline) = value("START WAL LOCATION")
            .and_then(parse_start)
            .ok_or(LabelError::Line("START WAL LOCATION"))?;
        let checkpoint = value("CHECKPOINT LOCATION")
            .and_then(|lsn| lsn.parse().ok())
            .ok_or(LabelError::Line("CHECKPOINT LOCATION"))?;
        let from_standby = match value("BACKUP FROM") {
            Some("standby") => true,
            Some("primary") => false,
            _ => return Err(LabelError::Line("BACKUP FROM")),
        };
        if value("START TIMELINE").is_some_and(|stated| stated.parse() != Ok(timeline.0)) {
            return Err(LabelError::Line("START TIMELINE"));
        }
        Ok(Self { start, checkpoint, timeline, from_standby })
    }

    /// Whether these are contents that [`format`](Self::format) gave, and no server.
    pub fn is_from_replay(bytes: &[u8]) -> bool {
        let text = String::from_utf8_lossy(bytes);
        text.contains("\nLABEL: pgreel\n") && !text.contains("\nSTART TIME: ")
    }

    /// The file's contents. The segment size goes into the name of the first WAL file.
    pub fn format(&self, segment_size: SegmentSize) -> String {
        let Self { start, checkpoint, timeline, from_standby } = *self;
        let file = Segment { timeline, number: segment_size.number_of(start) }.name(segment_size);
        let source = if from_standby { "standby" } else { "primary" };
        format!(
            "START WAL LOCATION: {start} (file {file})\n\
             CHECKPOINT LOCATION: {checkpoint}\n\
             BACKUP METHOD: streamed\n\
             BACKUP FROM: {source}\n\
             LABEL: pgreel\n\
             START TIMELINE: {timeline}\n"
        )
    }
}

fn parse_start(value: &str) -> Option<(Lsn, Timeline)> {
    let (lsn, file) = value.strip_suffix(')')?.split_once(" (file ")?;
    Some((lsn.parse().ok()?, Timeline(u32::from_str_radix(file.get(..8)?, 16).ok()?)))
}
