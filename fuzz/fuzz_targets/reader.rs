//! Input: raw pages, a script and a history file, all at once.

#![no_main]

use pgreel_fuzz::Script;
use pgreel_wal::layout::RecordHeader;
use pgreel_wal::typed::{database, storage, tablespace, xact, xlog};
use pgreel_wal::{History, Lsn, Major, PAGE_SIZE, ReadError, Reader, Record, Timeline};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = History::parse(Timeline(9), input);

    let mut pages = input.to_vec();
    pages.resize(input.len().next_multiple_of(PAGE_SIZE), 0);
    assert!(read(&pages, PAGE_SIZE) == read(&pages, usize::MAX));

    let script = Script::parse(input);
    let (pages, lsns) = script.frame();
    let (records, _) = read(&pages, 2 * PAGE_SIZE);
    assert!(records.len() <= lsns.len());
    for ((lsn, body), (written_at, written)) in records.iter().zip(lsns.iter().zip(&script.records)) {
        assert!(lsn == written_at && *body == written[RecordHeader::LEN..]);
    }
});

fn read(pages: &[u8], at_a_time: usize) -> (Vec<(Lsn, Vec<u8>)>, Option<ReadError>) {
    let (mut reader, mut found) = (Reader::new(), Vec::new());
    for pages in pages.chunks(at_a_time) {
        let mut records = reader.feed(pages);
        loop {
            match records.next_record() {
                Ok(Some(record)) => {
                    take_apart(&record);
                    found.push((record.lsn(), record.bytes()[RecordHeader::LEN..].to_vec()));
                }
                Ok(None) => break,
                Err(error) => return (found, Some(error)),
            }
        }
    }
    (found, None)
}

fn take_apart(record: &Record) {
    assert!(record.prev() < record.lsn() && record.lsn() < record.end());
    for image in record.blocks().filter_map(|block| block.image) {
        assert!(image.hole.end <= PAGE_SIZE);
        assert!(image.compression.is_some() || image.bytes.len() + image.hole.len() == PAGE_SIZE);
    }
    let outcomes = [Major::V15, Major::V18].map(|major| xact::parse(record, major));
    let others =
        (database::parse(record), storage::parse(record), tablespace::parse(record), xlog::parse(record));
    let _ = std::hint::black_box((outcomes, others));
}
