//! The forms of input that the fuzz targets and their seeds share.

use pgreel_codec::Codec;
use pgreel_wal::layout::RecordHeader;
use pgreel_wal::write::{Identity, Writer};
use pgreel_wal::{Lsn, Major, SegmentSize};

/// Every codec that this version can decode.
pub fn codecs() -> impl Iterator<Item = Codec> {
    (0..=u8::MAX).filter_map(Codec::from_id)
}

/// A script is a byte that picks the major, then records, each after its length in two bytes.
///
/// The fuzzer cannot guess CRCs. Mutating a script and then framing it gets past them.
pub struct Script<'a> {
    pub major: Major,
    pub records: Vec<&'a [u8]>,
}

impl<'a> Script<'a> {
    /// Makes the best of any bytes.
    pub fn parse(bytes: &'a [u8]) -> Self {
        let (&major, mut rest) = bytes.split_first().unwrap_or((&0, &[]));
        let mut records = Vec::new();
        while let Some((&len, tail)) = rest.split_first_chunk() {
            let record;
            (record, rest) = tail.split_at(tail.len().min(u16::from_le_bytes(len).into()));
            records.extend((record.len() >= RecordHeader::LEN).then_some(record));
        }
        Script { major: Major::ALL[usize::from(major) % Major::ALL.len()], records }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![Major::ALL.iter().position(|&major| major == self.major).unwrap() as u8];
        for record in &self.records {
            bytes.extend(u16::try_from(record.len()).unwrap().to_le_bytes());
            bytes.extend(*record);
        }
        bytes
    }

    /// The first pages of a segment that holds the records, and where each begins.
    pub fn frame(&self) -> (Vec<u8>, Vec<Lsn>) {
        let mut writer = writer(self.major);
        let lsns =
            self.records.iter().map(|record| writer.append_bytes(&mut record.to_vec()).unwrap()).collect();
        (writer.finish_page().unwrap(), lsns)
    }
}

pub fn writer(major: Major) -> Writer<Vec<u8>> {
    let segment_size = SegmentSize::new(1 << 20).unwrap();
    Writer::new(Vec::new(), Identity { segment_size, ..Identity::new(major, 42) }, 1)
}
