use std::ops::Range;

use crate::{Lsn, Segment, SegmentSize, Timeline};

/// The ancestry of a timeline: which timeline wrote each part of the WAL that leads to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct History {
    /// Each timeline with the LSN at which it begins, oldest first. Never empty.
    starts: Vec<(Timeline, Lsn)>,
}

/// A history file cannot be understood.
#[derive(Debug, thiserror::Error)]
#[error("line {line} of the history file of timeline {timeline} {reason}")]
pub struct HistoryError {
    timeline: Timeline,
    line: usize,
    reason: &'static str,
}

impl History {
    /// The history of a timeline without ancestors, as timeline 1 is.
    pub fn root(timeline: Timeline) -> History {
        History { starts: vec![(timeline, Lsn(0))] }
    }

    /// Reads the content of `timeline`'s `.history` file.
    pub fn parse(timeline: Timeline, content: &[u8]) -> Result<History, HistoryError> {
        let mut starts: Vec<(Timeline, Lsn)> = Vec::new();
        let mut begins = Lsn(0);
        for (index, line) in String::from_utf8_lossy(content).lines().enumerate() {
            let error = |reason| HistoryError { timeline, line: index + 1, reason };
            let mut words = line.split_whitespace();
            let Some(first) = words.next().filter(|word| !word.starts_with('#')) else { continue };
            let parent = Timeline(first.parse().map_err(|_| error("does not begin with a timeline"))?);
            let fork = words.next().and_then(|word| word.parse().ok()).ok_or(error("names no LSN"))?;
            if parent >= timeline || starts.last().is_some_and(|&(older, _)| older >= parent) {
                return Err(error("is out of order"));
            }
            starts.push((parent, begins));
            begins = fork;
        }
        starts.push((timeline, begins));
        // A recovery may stop before a fork on its way, which leaves that ancestor with no WAL of its own.
        for index in (1..starts.len()).rev() {
            starts[index - 1].1 = starts[index - 1].1.min(starts[index].1);
        }
        Ok(History { starts })
    }

    /// The timeline whose history this is.
    pub fn timeline(&self) -> Timeline {
        self.starts[self.starts.len() - 1].0
    }

    /// Each timeline with the WAL it contributes, oldest first. The last range has no end.
    pub fn spans(&self) -> impl Iterator<Item = (Timeline, Range<Lsn>)> + '_ {
        let ends = self.starts.iter().skip(1).map(|&(_, start)| start).chain([Lsn(u64::MAX)]);
        self.starts.iter().zip(ends).map(|(&(timeline, start), end)| (timeline, start..end))
    }

    /// The WAL that `timeline` contributes, if it is this one or an ancestor.
    pub fn span(&self, timeline: Timeline) -> Option<Range<Lsn>> {
        self.spans().find(|(ancestor, _)| *ancestor == timeline).map(|(_, span)| span)
    }

    /// The timeline that wrote the byte at `lsn`.
    pub fn timeline_at(&self, lsn: Lsn) -> Timeline {
        self.starts[self.starts.partition_point(|&(_, start)| start <= lsn) - 1].0
    }

    /// The file to read for a segment number. A segment that holds a fork is read from the newer timeline,
    /// whose copy has the older one's part too.
    pub fn segment(&self, number: u64, size: SegmentSize) -> Segment {
        Segment { timeline: self.timeline_at(Lsn(size.start_of(number).0 | (size.bytes() - 1))), number }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fork_is_read_from_the_newer_timeline() {
        let text =
            b"1\t0/3000158\tno recovery target specified\n\n# note\n3\t0/5000000\tat restore point \"x\"\n";
        let history = History::parse(Timeline(4), text).unwrap();
        let timelines = (2..7).map(|number| history.segment(number, SegmentSize::DEFAULT).timeline.0);
        assert_eq!(timelines.collect::<Vec<_>>(), [1, 3, 3, 4, 4]);
        assert_eq!(history.timeline_at(Lsn(0x300_0157)), Timeline(1));
        assert_eq!(history.span(Timeline(2)), None);
    }

    #[test]
    fn an_ancestor_that_was_never_reached_contributes_nothing() {
        let history = History::parse(Timeline(3), b"1\t0/5000000\n2\t0/4000000\n").unwrap();
        assert_eq!(history.span(Timeline(1)), Some(Lsn(0)..Lsn(0x400_0000)));
        assert_eq!(history.timeline_at(Lsn(0x400_0000)), Timeline(3));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["x\t0/1", "1", "2\t0/1\n1\t0/2", "3\t0/1"] {
            assert!(History::parse(Timeline(3), text.as_bytes()).is_err(), "{text}");
        }
    }
}
