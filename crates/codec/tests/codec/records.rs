//! Decoding records directly gives what reading the decoded bytes would.

use pgreel_codec::{Codec, Coder};
use pgreel_wal::layout::{PageHeader, RecordHeader};
use pgreel_wal::{Compression, Lsn, PAGE_SIZE, Record};

/// The record that begins at this offset, without the page headers in it, and where its padding ends.
fn record_at(frame: &[u8], mut at: usize) -> (Vec<u8>, usize) {
    let (len, mut bytes) = (u32::from_le_bytes(frame[at..][..4].try_into().unwrap()) as usize, Vec::new());
    while bytes.len() < len {
        at += if at.is_multiple_of(PAGE_SIZE) { PageHeader::LEN } else { 0 };
        let piece = (len - bytes.len()).min(PAGE_SIZE - at % PAGE_SIZE);
        bytes.extend(&frame[at..at + piece]);
        at += piece;
    }
    (bytes, at.next_multiple_of(8))
}

/// All that replay sees of a record.
fn meaning(bytes: &[u8]) -> String {
    let Ok(record) = Record::parse(Lsn(0), Lsn(0), bytes) else {
        return format!("{:?}", &bytes[RecordHeader::LEN..]);
    };
    let blocks = record.blocks().map(|mut block| {
        let image = block.image.take().map(|image| {
            let mut page = vec![0; PAGE_SIZE - image.hole.len()];
            let is_expanded = match image.compression {
                Some(Compression::Pglz) => pgreel_pglz::decompress(image.bytes, &mut page).is_ok(),
                Some(Compression::Lz4) => lz4_flex::block::decompress_into(image.bytes, &mut page)
                    .is_ok_and(|len| len == page.len()),
                _ => false,
            };
            let (content, method) =
                if is_expanded { (&page[..], None) } else { (image.bytes, image.compression) };
            (pgreel_wal::crc32c(content), method, image.hole, image.apply)
        });
        (
            block.id,
            block.rel,
            block.fork,
            block.number,
            block.will_init,
            pgreel_wal::crc32c(block.data),
            image,
        )
    });
    let header =
        (record.prev(), record.xid(), record.rmgr(), record.header().info, record.origin(), record.top_xid());
    format!("{header:?} {:?} {}", blocks.collect::<Vec<_>>(), pgreel_wal::crc32c(record.main_data()))
}

pub fn assert_same_as_bytes(coder: &mut Coder, codec: Codec, packed: &[u8], frame: &[u8]) {
    let mut records = Vec::new();
    let decoded = coder.decode_records(codec, packed, frame.len(), |lsn, end, bytes| {
        records.push((lsn, end, meaning(bytes)))
    });
    let Some(edges) = decoded.unwrap() else { return assert!(records.is_empty()) };
    let address = edges.span.first.0 - edges.head.len() as u64;
    let mut at = edges.head.len();
    for (lsn, end, found) in records {
        at += if at.is_multiple_of(PAGE_SIZE) { PageHeader::LEN } else { 0 };
        let (bytes, next) = record_at(frame, at);
        assert_eq!((lsn.0 - address, end.0 - address, found), (at as u64, next as u64, meaning(&bytes)));
        at = next;
    }
    assert_eq!(edges.span.end.0 - address, at as u64);
    assert!(frame.starts_with(&edges.head) && frame[at..] == edges.tail);
}
