//! Batches reorder and cancel work. Whatever the order of events, that must look like doing each in turn.

use std::collections::BTreeMap;

use pgreel_datadir::{SEGMENT_PAGES, page};
use pgreel_wal::Fork;
use proptest::prelude::*;

use crate::fixture::{Backup, CONTENT, TABLE, Wal, page_with, rel};

#[derive(Clone, Debug)]
enum Event {
    Image(u32, [u8; 4]),
    Edit(prop::sample::Index, usize, u8),
    Truncate(u32),
    Drop,
    CopyDatabaseFrom(u32),
    DropDatabase,
    EndBatch,
}

fn event() -> impl Strategy<Value = Event> {
    // Near the start, and around the edge of a run.
    let block = || prop_oneof![0..4u32, 62..67u32];
    prop_oneof![
        8 => (block(), any::<[u8; 4]>()).prop_map(|(block, content)| Event::Image(block, content)),
        8 => (any::<prop::sample::Index>(), 0..4usize, any::<u8>()).prop_map(|(page, at, to)| Event::Edit(page, at, to)),
        3 => block().prop_map(Event::Truncate),
        1 => Just(Event::Drop),
        2 => (1..=3u32).prop_map(Event::CopyDatabaseFrom),
        1 => Just(Event::DropDatabase),
        1 => Just(Event::EndBatch),
    ]
}

/// The content of each page, by database and relation. `None` is a page of zeros.
type Model = BTreeMap<(u32, u32), Vec<Option<[u8; 4]>>>;

fn step(model: &mut Model, wal: &mut Wal, key @ (database, number): (u32, u32), event: Event) {
    let rel = rel(database, number);
    match event {
        Event::Image(block, content) => {
            wal.image(rel, block, content);
            let pages = model.entry(key).or_default();
            pages.resize(pages.len().max(block as usize + 1), None);
            pages[block as usize] = Some(content);
        }
        Event::Edit(which, index, value) => {
            let pages = (0..).zip(model.get_mut(&key).into_iter().flatten());
            let mut pages: Vec<_> = pages.filter_map(|(block, page)| Some((block, page.as_mut()?))).collect();
            if !pages.is_empty() {
                let (block, content) = which.get_mut(&mut pages);
                wal.edit(rel, *block, index, value);
                content[index] = value;
            }
        }
        Event::Truncate(blocks) => {
            wal.truncate(rel, blocks);
            model.entry(key).or_default().truncate(blocks as usize);
        }
        Event::Drop => {
            wal.drop_relation(rel);
            model.remove(&key);
        }
        Event::CopyDatabaseFrom(source) if source != database => {
            wal.copy_database(source, database);
            model.retain(|key, _| key.0 != database);
            let copies = model.clone().into_iter().filter(|(key, _)| key.0 == source);
            model.extend(copies.map(|(key, pages)| ((database, key.1), pages)));
        }
        Event::CopyDatabaseFrom(_) => {}
        Event::DropDatabase => {
            wal.drop_database(database);
            model.retain(|key, _| key.0 != database);
        }
        Event::EndBatch => wal.overflow(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(150))]

    #[test]
    fn any_order_of_events_gives_what_serial_replay_would(
        events in prop::collection::vec(((1..=3u32, 1..=2u32), event()), 0..60),
        jobs in 1..4usize,
        memory in prop_oneof![Just(0), Just(64 << 20)],
    ) {
        let (backup, mut wal, mut model) = (Backup::new(), Wal::new(), Model::new());
        for database in 1..=2 {
            let content = [database as u8; 4];
            (0..66).for_each(|block| backup.put(rel(database, 1), Fork::Main, block, page_with(content)));
            model.insert((database, 1), vec![Some(content); 66]);
        }
        events.into_iter().for_each(|(key, event)| step(&mut model, &mut wal, key, event));
        (wal.jobs, wal.memory) = (jobs, memory);
        backup.replay(wal).unwrap();

        for (database, number) in (1..=3).flat_map(|database| [(database, 1), (database, 2)]) {
            let rel = rel(database, number);
            let content = |block| {
                let page = backup.page(rel, block);
                assert!(page::verify(&page, block));
                page[CONTENT..].first_chunk().copied().filter(|_| !page::is_new(&page))
            };
            let found: Option<Vec<_>> = backup.lengths(rel).first().map(|&blocks| (0..blocks).map(content).collect());
            prop_assert_eq!(found.as_ref(), model.get(&(database, number)), "relation {}", rel);
        }
    }
}

#[test]
fn every_file_of_a_fork_but_the_last_is_full() {
    let (backup, mut wal) = (Backup::new(), Wal::new());
    wal.image(TABLE, 2 * SEGMENT_PAGES + 3, [7; 4]);
    backup.replay(wal).unwrap();
    assert_eq!(backup.lengths(TABLE), [SEGMENT_PAGES, SEGMENT_PAGES, 4]);
    assert!(page::verify(&backup.page(TABLE, 2 * SEGMENT_PAGES + 3), 2 * SEGMENT_PAGES + 3));

    let mut wal = Wal::new();
    wal.truncate(TABLE, SEGMENT_PAGES + 9);
    backup.replay(wal).unwrap();
    assert_eq!(backup.lengths(TABLE), [SEGMENT_PAGES, 9]);

    let mut wal = Wal::new();
    wal.drop_relation(TABLE);
    backup.replay(wal).unwrap();
    assert_eq!(std::fs::read_dir(backup.path("base/5")).unwrap().count(), 0);
}
