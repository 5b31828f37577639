//! CRC-32C against the server's slice-by-8, on real records and by record size, with the writer's speed.

use std::hint::black_box;
use std::io::{self, Write};
use std::mem::offset_of;
use std::time::Duration;

use anyhow::{Result, ensure};
use pgreel_bench::{Corpora, Table, Target, best_cpu_time, megabytes_per_second, ratio};
use pgreel_wal::layout::RecordHeader;
use pgreel_wal::write::{Assembler, Identity, NewBlock, NewRecord, Writer, seal};
use pgreel_wal::{Lsn, Major, Record, RelFile, Rmgr, Xid};

use crate::native::SliceBy8;
use crate::sample::{for_each_record, race, spread};

const RUNS: usize = 7;
const SEGMENTS_PER_CORPUS: usize = 6;
/// Records are timed in batches of this many bytes, which stay in the cache as a record just read or assembled does.
const BATCH: usize = 256 << 10;
const SIZES: [usize; 9] = [32, 64, 128, 256, 512, 1024, 2048, 4096, 8192];

#[derive(clap::Args)]
pub struct Args {
    /// Corpora to take records from
    #[arg(default_values = ["shop", "pgbench", "narrow", "bulk"])]
    names: Vec<String>,
    #[command(flatten)]
    corpora: Corpora,
}

pub fn run(args: &Args) -> Result<()> {
    let corpora = args.corpora.get_all(&args.names)?;
    let postgres = corpora[0].postgres();
    let peer = SliceBy8::load(postgres)?;

    let title = format!("CRC-32C of real records against the slice-by-8 of PostgreSQL {postgres}");
    let mut table = Table::new(title, &["corpus", "mean record", "slice-by-8", "pgreel", "ratio"]);
    for (name, corpus) in args.names.iter().zip(&corpora) {
        let mut records = Records::default();
        for_each_record(&spread(corpus.segments(), SEGMENTS_PER_CORPUS), |record| {
            records.push(record.bytes())
        })?;
        let mean = format!("{} B", records.bytes.len() / records.lens.len());
        table.row([name.clone(), mean].into_iter().chain(records.race(&peer, Target::AtLeast(4.0))?));
    }
    table.print();

    let mut table = Table::new("By record size", &["record", "slice-by-8", "pgreel", "ratio", "writer"]);
    for size in SIZES {
        let data: Vec<u8> = (0..size).map(|at| (at * at / 7) as u8).collect();
        let rel = RelFile { tablespace: 1663, database: 5, number: 16384 };
        // The headers take 26 bytes, and 20 more with a block.
        let blocks = [NewBlock::new(0, rel, 1).data(&data[..size.saturating_sub(52)])];
        let new = NewRecord::new(Rmgr::GENERIC, 0).xid(Xid(750)).main_data(&data[..6]);
        let new = new.blocks(if size > 52 { &blocks } else { &[] });

        let (mut assembler, mut records) = (Assembler::new(), Records::default());
        let bytes = assembler.assemble(&new)?;
        ensure!(bytes.len() == size, "a record meant to have {size} bytes has {}", bytes.len());
        seal(bytes, Lsn(0));
        (0..16 * BATCH / size).for_each(|_| records.push(bytes));
        let cells = records.race(&peer, Target::None)?;
        table.row([format!("{size} B")].into_iter().chain(cells).chain([writer_speed(&new, size)]));
    }
    table.print();
    Ok(())
}

/// Whole records, back to back and aligned as in WAL.
#[derive(Default)]
struct Records {
    bytes: Vec<u8>,
    lens: Vec<usize>,
}

impl Records {
    fn push(&mut self, record: &[u8]) {
        self.bytes.extend_from_slice(record);
        self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
        self.lens.push(record.len());
    }

    /// The speed of each side at checking every record's stored CRC, and their ratio.
    fn race(&self, peer: &SliceBy8, target: Target) -> Result<[String; 3]> {
        let theirs = |record: &&[u8]| {
            let (covered, rest) = record.split_at(offset_of!(RecordHeader, crc));
            let (stored, body) = rest.split_at(4);
            (!peer.update(peer.update(!0, body), covered)).to_le_bytes() == stored
        };
        let ours = |record: &&[u8]| Record::crc_matches(record);
        let mut rest = &self.bytes[..];
        let records: Vec<_> =
            self.lens.iter().map(|&len| &rest.split_off(..len.next_multiple_of(8)).unwrap()[..len]).collect();
        ensure!(records.iter().all(theirs) && records.iter().all(ours), "a CRC came out wrong");

        // One pass over all batches is one run. Repeating a batch would let the CPU learn its records' lengths.
        let batches = records.chunks((BATCH * records.len()).div_ceil(self.bytes.len()));
        let mut best = vec![[Duration::MAX; 2]; batches.len()];
        for _ in 0..RUNS {
            for (batch, best) in batches.clone().zip(&mut best) {
                black_box(batch.iter().flat_map(|record| record.iter().step_by(32)).max());
                let times = race(1, || batch.iter().all(theirs), || batch.iter().all(ours));
                *best = [0, 1].map(|side| best[side].min(times[side]));
            }
        }
        let times: [Duration; 2] = [0, 1].map(|side| best.iter().map(|times| times[side]).sum());
        let [theirs, ours] =
            times.map(|time| megabytes_per_second(self.lens.iter().sum::<usize>() as u64, time));
        Ok([theirs, ours, ratio(times[0].div_duration_f64(times[1]), target)])
    }
}

/// How fast the writer assembles, checksums and frames `record`, which has `size` bytes.
fn writer_speed(record: &NewRecord, size: usize) -> String {
    let count = (32 << 20) / size;
    let time = best_cpu_time(3, || {
        let mut writer = Writer::new(Discard, Identity::new(Major::V18, 1), 1);
        (0..count)
            .try_for_each(|_| writer.append(black_box(record)).map(drop))
            .expect("write a valid record");
    });
    format!("{:.2} M records/s", count as f64 / 1e6 / time.as_secs_f64())
}

/// Unlike [`io::Sink`], keeps the optimiser from dropping the work.
struct Discard;

impl Write for Discard {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(black_box(bytes).len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
