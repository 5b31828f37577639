//! What the oracle runs. Versions and options are spread over the rows rather than multiplied.

use std::fmt;

use pgreel_testkit::{Options, Workload, oldest_minor, workloads};

use super::{HandOver, WRAPAROUND};

#[derive(Clone, Debug)]
pub struct Row {
    /// A major, for its newest minor, or an exact version.
    pub version: String,
    pub workload: &'static Workload,
    pub options: Options,
    pub hand_over: HandOver,
}

impl Row {
    /// Without full page writes, since an image would hide a mistake in any record before it.
    pub fn new(version: impl ToString, workload: &'static Workload) -> Self {
        let options = Options {
            full_page_writes: false,
            segment_size_mb: 1,
            checkpoint_after_backup: true,
            ..Options::default()
        };
        // Only there is the stretch after the last checkpoint but one both busy and free of new tablespaces.
        let earlier = workload.name == workloads::CONCURRENT.name;
        let hand_over = if earlier { HandOver::Earlier } else { HandOver::Last };
        Self { version: version.to_string(), workload, options, hand_over }
    }

    fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.options);
        self
    }

    fn checksums(self, on: bool) -> Self {
        self.with(|options| options.checksums = on)
    }

    fn images(self, compression: &str) -> Self {
        self.with(|options| {
            (options.full_page_writes, options.wal_compression) = (true, compression.to_owned())
        })
    }

    fn backup(self, how: Backup) -> Self {
        self.with(|options| {
            options.from_standby = how == Backup::FromStandby;
            options.backup_spans_load = how == Backup::SpansLoad;
            options.full_page_writes = true;
        })
    }

    fn timeline_switch(self) -> Self {
        self.with(|options| options.timeline_switch = true)
    }

    fn size(self, percent: u64) -> Self {
        self.with(|options| options.size = percent)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Backup {
    FromStandby,
    SpansLoad,
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.version, self.options.corpus_name(self.workload))
    }
}

/// The rows that are tests, for the newest minor of one major. They cover every kind of record that is applied.
pub fn quick(major: u32) -> Vec<Row> {
    let row = |(index, workload): (u32, &'static Workload)| {
        let row = Row::new(major, workload).checksums((index + major).is_multiple_of(2));
        if workload.name == workloads::CONCURRENT.name { row.images("pglz").timeline_switch() } else { row }
    };
    (0..).zip(workloads::REDO.iter().chain([&WRAPAROUND])).map(row).collect()
}

/// All rows for one major.
pub fn full(major: u32) -> Vec<Row> {
    use workloads::{BULK, CONCURRENT, DROPDB, REGRESS, SEGMENTS, SHOP, TRANSACTIONS};

    let oldest = oldest_minor(major);
    let odd = major % 2 == 1;
    // The regression suite runs on the newest minors only: its tests for bugs since fixed crash the oldest.
    let mut rows = vec![Row::new(major, &REGRESS).checksums(odd)];
    // Every block comes with an image that must not be applied.
    let with_unused_images = Row::new(major, &CONCURRENT).size(25).with(|options| {
        options.settings.push(("wal_consistency_checking".to_owned(), "all".to_owned()));
    });
    rows.extend(match major {
        15 => vec![Row::new(major, &SHOP).size(2).images("lz4"), Row::new(&oldest, &DROPDB).size(20)],
        16 => vec![Row::new(major, &SEGMENTS)],
        17 => vec![
            Row::new(major, &REGRESS).backup(Backup::SpansLoad),
            // The build of the newest minor lacks zstd.
            Row::new(&oldest, &BULK).size(3).images("zstd"),
        ],
        18 => vec![with_unused_images],
        _ => vec![
            with_unused_images,
            Row::new(major, &SHOP).size(2).images("pglz"),
            Row::new(major, &REGRESS).backup(Backup::SpansLoad).checksums(!odd),
        ],
    });
    rows.push(Row::new(major, &CONCURRENT).backup(Backup::FromStandby).checksums(!odd));
    rows.push(Row::new(major, &TRANSACTIONS).images("off").timeline_switch().with(|options| {
        options.checksums = false;
        options.settings.push(("wal_log_hints".to_owned(), "on".to_owned()));
    }));
    for row in quick(major) {
        rows.push(Row { version: oldest.clone(), ..row.clone() }.checksums(!row.options.checksums));
        rows.push(row);
    }
    rows
}
