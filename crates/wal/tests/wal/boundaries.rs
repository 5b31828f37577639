//! Records at the edges of pages and segments.

use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::write::NewRecord;
use pgreel_wal::{Lsn, PAGE_SIZE, Problem, Reader, Rmgr, Timestamp, Xid};

use crate::craft::*;

#[test]
fn a_record_may_be_cut_at_any_word_even_in_its_header() {
    for boundary in [PAGE_SIZE, MB] {
        for gap in (8..=56).step_by(8) {
            let mut writer = writer();
            let mut lsns = approach(&mut writer, boundary, gap);
            let cut = writer.append(&noop(&[9; 30])).unwrap();
            lsns.extend([cut, writer.append(&noop(b"next")).unwrap(), writer.switch().unwrap()]);
            let wal = writer.finish().unwrap();
            assert_eq!(offset(cut), boundary - gap);

            let mut reader = Reader::new();
            let (mut read, _) = scan(&mut reader, &wal[..boundary]);
            let unfinished = reader.unfinished().map(|(lsn, bytes)| (lsn, bytes.len()));
            assert_eq!(unfinished, (gap < 56).then_some((cut, gap)));
            let (rest, error) = scan(&mut reader, &wal[boundary..]);
            read.extend(rest);
            assert_eq!((read, error), (lsns, None));
        }
    }
}

#[test]
fn a_record_ends_where_its_padding_or_its_page_does() {
    let mut writer = writer();
    approach(&mut writer, PAGE_SIZE, 32);
    let flush = writer.append(&noop(b"abc")).unwrap();
    let long = writer.append(&noop(&[1; PAGE_SIZE])).unwrap();
    let switch = writer.switch().unwrap();
    let (wal, mut reader, mut spans) = (writer.finish().unwrap(), Reader::new(), Vec::new());
    let mut records = reader.feed(&wal);
    while let Some(record) = records.next_record().unwrap() {
        spans.push((record.lsn(), offset(record.end())));
    }
    assert!(spans.ends_with(&[(flush, PAGE_SIZE), (long, offset(switch)), (switch, MB)]));
}

#[test]
fn a_record_may_span_whole_segments_and_reading_may_begin_in_any() {
    let data: Vec<u8> = (0..5 * MB / 2).map(|at| (at % 251) as u8).collect();
    let mut writer = writer();
    let (long, switch) = (writer.append(&noop(&data)).unwrap(), writer.switch().unwrap());
    let wal = writer.finish().unwrap();
    assert_eq!(Reader::new().feed(&wal).next_record().unwrap().unwrap().main_data(), data);
    assert_eq!(scan(&mut Reader::new(), &wal), (vec![long, switch], None));

    for first in [MB, 2 * MB] {
        let mut reader = Reader::new();
        assert_eq!(scan(&mut reader, &wal[first..]), (vec![switch], None));
        let rest = reader.continuation().unwrap();
        assert!(
            rest.len == rest.bytes.len()
                && rest.len > MB / 2
                && data.ends_with(&rest.bytes)
                && !rest.abandoned
        );
    }
    let mut reader = Reader::new();
    assert_eq!(scan(&mut reader, &wal[MB..2 * MB]), (vec![], None));
    assert!(reader.continuation().is_some_and(|rest| rest.bytes.len() < rest.len));
}

#[test]
fn an_abridging_reader_keeps_a_megabyte_of_a_message_and_checks_all_of_it() {
    let data: Vec<u8> = (0..5 * MB / 2).map(|at| (at % 251) as u8).collect();
    let message = |len| NewRecord::new(Rmgr::LOGICAL_MESSAGE, 0).main_data(&data[..len]);
    let lens = [data.len(), MB - 30, MB - 29, MB - 28];
    let others = [message(data.len()).origin(3).top_xid(Xid(7)), noop(&data)];
    for new in lens.map(message).into_iter().chain(others) {
        let mut writer = writer();
        let lsns = vec![writer.append(&new).unwrap(), writer.switch().unwrap()];
        let mut wal = writer.finish().unwrap();
        let (mut plain, mut abridging) = (Reader::new(), Reader::new().abridging());
        let (mut plain, mut abridging) = (plain.feed(&wal), abridging.feed(&wal));
        let (whole, short) =
            (plain.next_record().unwrap().unwrap(), abridging.next_record().unwrap().unwrap());
        let len = whole.bytes().len();
        assert_eq!(short.bytes().len(), if whole.rmgr() == Rmgr::XLOG { len } else { len.min(MB) });
        assert_eq!(
            (short.written_len(), short.end(), short.origin(), short.top_xid()),
            (len, whole.end(), whole.origin(), whole.top_xid())
        );
        assert!(whole.main_data().starts_with(short.main_data()));
        assert_eq!(scan(&mut Reader::new().abridging(), &wal), (lsns, None));

        for at in [PAGE_SIZE + 100, len / PAGE_SIZE * PAGE_SIZE + 100] {
            wal[at] ^= 1;
            let error = Reader::new().abridging().feed(&wal).next_record().unwrap_err();
            assert_eq!(error.problem, Problem::Crc);
            wal[at] ^= 1;
        }
    }
}

#[test]
fn a_switch_skips_the_rest_of_the_segment_where_it_ends() {
    for (boundary, gap, skips_to) in [
        (PAGE_SIZE, 8, MB),
        (PAGE_SIZE, 24, MB),
        (MB, 32, MB),
        (MB, 24, MB),
        (MB, 16, 2 * MB),
        (MB, 8, 2 * MB),
    ] {
        let mut writer = writer();
        let mut lsns = approach(&mut writer, boundary, gap);
        lsns.extend([writer.switch().unwrap(), writer.switch().unwrap()]);
        let last = lsns[lsns.len() - 1];
        assert_eq!(offset(last), skips_to + 40);
        let mut wal = writer.finish().unwrap();
        assert_eq!(scan(&mut Reader::new(), &wal), (lsns.clone(), None));
        // Also when all that the first segment holds is the end of a switch.
        assert_eq!(scan(&mut Reader::new(), &wal[MB..]), (vec![last], None));

        wal[skips_to.min(boundary + 2 * PAGE_SIZE)..skips_to].fill(0xEE);
        assert_eq!(scan(&mut Reader::new(), &wal), (lsns, None));
    }
}

#[test]
fn a_record_that_a_crash_cut_short_is_passed_over() {
    for (boundary, gap, pages) in
        [(PAGE_SIZE, 8, 1), (PAGE_SIZE, 800, 3), (MB, 16, 1), (MB, 800, 1), (MB, 800, 3)]
    {
        let mut writer = writer();
        let mut lsns = approach(&mut writer, boundary, gap);
        let (lost, overwrite) = writer.abandon(&noop(&[3; 50_000]), pages, Timestamp(1)).unwrap();
        let last = [overwrite, writer.switch().unwrap()];
        lsns.extend(last);
        let wal = writer.finish().unwrap();
        let page = boundary + (pages - 1) * PAGE_SIZE;
        assert_eq!((offset(lost), offset(overwrite)), (boundary - gap, page + header_len(page)));
        assert_eq!(scan(&mut Reader::new(), &wal), (lsns, None));

        let mut reader = Reader::new();
        scan(&mut reader, &wal[..page]);
        let mut records = reader.feed(&wal[page..]);
        assert_eq!(xlog::parse(&records.next_record().unwrap().unwrap()), Ok(Some(Xlog::Overwrite { lost })));

        if boundary == MB {
            let mut reader = Reader::new();
            assert_eq!(scan(&mut reader, &wal[MB..]), (Vec::<Lsn>::from(last), None));
            assert_eq!(reader.continuation().map(|rest| rest.abandoned), (pages > 1).then_some(true));
        }
    }
}
