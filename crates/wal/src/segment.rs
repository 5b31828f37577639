//! Segment arithmetic and the names of the files that PostgreSQL archives.

use std::fmt;

use crate::{Lsn, Timeline};

/// The size of a cluster's segments: a power of two from 1 MB to 1 GB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(into = "u64", try_from = "u64")
)]
pub struct SegmentSize(u32);

impl SegmentSize {
    /// What `initdb` chooses unless told otherwise.
    pub const DEFAULT: SegmentSize = SegmentSize(16 << 20);

    /// Accepts the sizes that PostgreSQL does.
    pub fn new(bytes: u64) -> Option<SegmentSize> {
        (bytes.is_power_of_two() && (1 << 20..=1 << 30).contains(&bytes)).then_some(SegmentSize(bytes as u32))
    }

    /// The size in bytes.
    #[inline]
    pub const fn bytes(self) -> u64 {
        self.0 as u64
    }

    /// The number of the segment that holds `lsn`.
    #[inline]
    pub fn number_of(self, lsn: Lsn) -> u64 {
        lsn.0 >> self.0.trailing_zeros()
    }

    /// Where the segment of this number begins.
    #[inline]
    pub fn start_of(self, number: u64) -> Lsn {
        Lsn(number << self.0.trailing_zeros())
    }

    /// How far into its segment `lsn` lies.
    #[inline]
    pub fn offset_of(self, lsn: Lsn) -> u64 {
        lsn.0 & (self.bytes() - 1)
    }

    /// Where a record begins that follows one which ends at `end`: there, or behind the page header that is there.
    #[inline]
    pub fn record_start(self, end: Lsn) -> Lsn {
        use crate::layout::{LongPageHeader, PageHeader};
        match self.offset_of(end) as usize {
            0 => Lsn(end.0 + LongPageHeader::LEN as u64),
            offset if offset % crate::PAGE_SIZE == 0 => Lsn(end.0 + PageHeader::LEN as u64),
            _ => end,
        }
    }

    fn per_4gb(self) -> u64 {
        (1 << 32) / self.bytes()
    }
}

impl From<SegmentSize> for u64 {
    fn from(size: SegmentSize) -> u64 {
        size.bytes()
    }
}

impl TryFrom<u64> for SegmentSize {
    type Error = String;

    fn try_from(bytes: u64) -> Result<SegmentSize, String> {
        SegmentSize::new(bytes).ok_or_else(|| format!("{bytes} bytes is not a WAL segment size"))
    }
}

/// One segment of one timeline. Consecutive segments have consecutive numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Segment {
    /// The timeline in its name.
    pub timeline: Timeline,
    /// Its first LSN divided by the segment size.
    pub number: u64,
}

impl Segment {
    /// The file's name.
    pub fn name(self, size: SegmentSize) -> SegmentName {
        let (high, low) = (self.number / size.per_4gb(), self.number % size.per_4gb());
        SegmentName { timeline: self.timeline, high: high as u32, low: low as u32 }
    }
}

/// The 24 digits that name a segment. What position they mean depends on the segment size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentName {
    timeline: Timeline,
    high: u32,
    low: u32,
}

impl SegmentName {
    /// Reads a name as PostgreSQL writes it, in upper case.
    pub fn parse(name: &str) -> Option<SegmentName> {
        let field = |index: usize| hex_field(name.get(index * 8..index * 8 + 8)?);
        let parsed = SegmentName { timeline: Timeline(field(0)?), high: field(1)?, low: field(2)? };
        (name.len() == 24 && parsed.timeline.0 != 0).then_some(parsed)
    }

    /// The timeline in the name.
    pub fn timeline(self) -> Timeline {
        self.timeline
    }

    /// The rest of the name as a number, which orders segments whatever their timeline and size.
    pub fn position(self) -> u64 {
        u64::from(self.high) << 32 | u64::from(self.low)
    }

    /// The segment so named, unless no segment of this size can have the name.
    pub fn segment(self, size: SegmentSize) -> Option<Segment> {
        let number = u64::from(self.high) * size.per_4gb() + u64::from(self.low);
        (u64::from(self.low) < size.per_4gb()).then_some(Segment { timeline: self.timeline, number })
    }
}

impl fmt::Display for SegmentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08X}{:08X}{:08X}", self.timeline.0, self.high, self.low)
    }
}

/// The name of any file that PostgreSQL hands to an archiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FileName {
    /// `00000002.history`. These sort first, and are archived first.
    History(Timeline),
    /// A finished segment.
    Segment(SegmentName),
    /// `….partial`: the old timeline's last segment at a promotion.
    Partial(SegmentName),
    /// `….00000028.backup`: a note on the base backup that began at this offset of the segment.
    Backup(SegmentName, u32),
}

impl FileName {
    /// The timeline that the file belongs to.
    pub fn timeline(self) -> Timeline {
        match self {
            FileName::Segment(name) | FileName::Partial(name) | FileName::Backup(name, _) => name.timeline(),
            FileName::History(timeline) => timeline,
        }
    }

    /// Recognises a name, without a directory.
    pub fn parse(name: &str) -> Option<FileName> {
        if let Some(timeline) = name.strip_suffix(".history") {
            return hex_field(timeline).filter(|&id| id != 0).map(|id| FileName::History(Timeline(id)));
        }
        let (segment, rest) = name.split_at_checked(24)?;
        let segment = SegmentName::parse(segment)?;
        match rest {
            "" => Some(FileName::Segment(segment)),
            ".partial" => Some(FileName::Partial(segment)),
            _ => {
                Some(FileName::Backup(segment, hex_field(rest.strip_prefix('.')?.strip_suffix(".backup")?)?))
            }
        }
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            FileName::History(timeline) => write!(f, "{:08X}.history", timeline.0),
            FileName::Segment(name) => name.fmt(f),
            FileName::Partial(name) => write!(f, "{name}.partial"),
            FileName::Backup(name, offset) => write!(f, "{name}.{offset:08X}.backup"),
        }
    }
}

fn hex_field(digits: &str) -> Option<u32> {
    let valid = digits.len() == 8 && digits.bytes().all(|b| matches!(b, b'0'..=b'9' | b'A'..=b'F'));
    u32::from_str_radix(digits, 16).ok().filter(|_| valid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_roll_over_by_segment_size() {
        let name = SegmentName::parse("00000001000000000000003F").unwrap();
        for (megabytes, next) in [(64, "000000010000000100000000"), (16, "000000010000000000000040")] {
            let size = SegmentSize::new(megabytes << 20).unwrap();
            let segment = name.segment(size).unwrap();
            assert_eq!(Segment { number: segment.number + 1, ..segment }.name(size).to_string(), next);
        }
        assert_eq!(name.segment(SegmentSize::new(1 << 30).unwrap()), None);
    }

    #[test]
    fn only_archivable_names_parse() {
        let segment = "0000000A00000001000000FE";
        for name in [
            "0000000A.history",
            segment,
            &format!("{segment}.partial"),
            &format!("{segment}.00000028.backup"),
        ] {
            assert_eq!(FileName::parse(name).unwrap().to_string(), name);
        }
        for name in [
            "",
            "00000000.history",
            "2.history",
            &segment.to_lowercase(),
            &format!("{segment}.gz"),
            &segment[1..],
        ] {
            assert_eq!(FileName::parse(name), None, "{name}");
        }
    }
}
