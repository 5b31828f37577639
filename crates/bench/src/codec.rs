//! The codecs against `zstd -3`, on one core: whole corpora of WAL, and a base backup.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use pgreel_bench::{Corpora, Table, Target, cpu_time, megabytes, megabytes_per_second, ratio};
use pgreel_codec::{Codec, Coder};
use pgreel_datadir::{ControlFile, RelationPath};
use pgreel_pglz::{Compressor, Signedness, Strategy};
use pgreel_testkit::{Corpus, file_names};
use pgreel_wal::{Compression, PAGE_SIZE};

use crate::sample::{for_each_record, spread};

/// The size of the frames that a backup packs its files into.
const BACKUP_FRAME: usize = 2 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Workloads, each with an optional wal_compression
    #[arg(default_values = ["shop", "pgbench", "narrow", "bulk", "shop-pglz", "shop-lz4", "shop-zstd"])]
    names: Vec<String>,
    /// Take at most this many segments of each, evenly spaced; targets are for all
    #[arg(long, value_name = "COUNT")]
    segments: Option<usize>,
    #[command(flatten)]
    corpora: Corpora,
}

/// What one compressor did.
#[derive(Default)]
struct Totals {
    input: u64,
    output: u64,
    encoding: Duration,
    decoding: Duration,
}

#[derive(Default)]
struct Bench {
    coder: Coder,
    compressor: zstd::zstd_safe::CCtx<'static>,
    decompressor: zstd::zstd_safe::DCtx<'static>,
    packed: Vec<u8>,
    restored: Vec<u8>,
}

impl Bench {
    /// Compresses `input` with `codec`, or with the zstd library if there is none, and checks the way back.
    fn measure(&mut self, codec: Option<Codec>, input: &[u8], totals: &mut Totals) -> Result<u64> {
        let Self { coder, compressor, decompressor, packed, restored } = self;
        packed.clear();
        packed.reserve(zstd::zstd_safe::compress_bound(input.len()));
        restored.clear();
        restored.resize(input.len(), 0xff);
        let ((), encoding) = cpu_time(|| match codec {
            Some(codec) => _ = coder.encode(codec, input, packed),
            None => _ = compressor.compress(packed, input, 3).expect("there is room for the worst case"),
        });
        let (decoded, decoding) = cpu_time(|| match codec {
            Some(codec) => coder.decode(codec, packed, restored).is_ok(),
            None => decompressor.decompress(&mut restored[..], packed).is_ok(),
        });
        ensure!(decoded && restored == input, "{codec:?} did not give back its input");
        totals.input += input.len() as u64;
        totals.output += packed.len() as u64;
        totals.encoding += encoding;
        totals.decoding += decoding;
        Ok(packed.len() as u64)
    }

    /// zstd's totals, ours, and a cell for the segment that did worst. Both get segments without their zero tails.
    fn wal(&mut self, segments: &[PathBuf]) -> Result<(Totals, Totals, String)> {
        let (mut peer, mut ours, mut worst, mut within) = (Totals::default(), Totals::default(), 0f64, true);
        for path in segments {
            let segment = fs::read(path)?;
            let used = &segment[..segment.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
            let limit = self.measure(None, used, &mut peer)?;
            let size = self.measure(Some(Codec::WalLz4), used, &mut ours)?;
            worst = worst.max(size as f64 / limit as f64);
            within &= size <= limit + limit / 100 + 1000;
        }
        let verdict = if within { "met" } else { "MISSED" };
        Ok((peer, ours, format!("{worst:.3}x (≤ 1.01 + 1 kB: {verdict})")))
    }

    /// zstd gets each file whole. We get frames of relation files, and frames of the rest for our own zstd.
    fn backup(&mut self, base: &Path) -> Result<(Totals, Totals)> {
        let layout = ControlFile::parse(&fs::read(base.join("global/pg_control"))?)?.layout();
        let (mut peer, mut ours) = (Totals::default(), Totals::default());
        let mut frames = [(Codec::Zstd, Vec::new()), (Codec::Pages, Vec::new())];
        for path in files(base, "") {
            let file = fs::read(base.join(&path))?;
            self.measure(None, &file, &mut peer)?;
            let (codec, waiting) = &mut frames[usize::from(RelationPath::parse(&path, layout).is_some())];
            waiting.extend_from_slice(&file);
            for frame in waiting.chunks_exact(BACKUP_FRAME) {
                self.measure(Some(*codec), frame, &mut ours)?;
            }
            waiting.drain(..waiting.len() - waiting.len() % BACKUP_FRAME);
        }
        for (codec, frame) in frames {
            self.measure(Some(codec), &frame, &mut ours)?;
        }
        Ok((peer, ours))
    }
}

/// The files under `dir`, relative to `base`.
fn files(base: &Path, dir: &str) -> Vec<String> {
    let paths = file_names(&base.join(dir)).into_iter().map(|name| format!("{dir}{name}"));
    paths
        .flat_map(
            |path| if base.join(&path).is_dir() { files(base, &format!("{path}/")) } else { vec![path] },
        )
        .collect()
}

fn row(name: &str, peer: &Totals, ours: &Totals, [size, encoding, decoding]: [Target; 3]) -> Vec<String> {
    let speed = |peer: Duration, time: Duration, target| {
        format!("{}, {}", megabytes_per_second(ours.input, time), ratio(peer.div_duration_f64(time), target))
    };
    vec![
        name.to_owned(),
        megabytes(ours.input),
        megabytes(peer.output),
        ratio(ours.output as f64 / peer.output as f64, size),
        speed(peer.encoding, ours.encoding, encoding),
        speed(peer.decoding, ours.decoding, decoding),
    ]
}

/// The targets for size, encoding and decoding. Sizes are set for 18, and other versions get a tenth more.
fn targets(name: &str, postgres: &str) -> [Target; 3] {
    let percent = if postgres.starts_with("18") { 100 } else { 110 };
    let size = |hundredths: u32| Target::AtMost(f64::from(hundredths * percent) / 10_000.0);
    match name {
        "shop" => [size(41), Target::AtLeast(1.0), Target::AtLeast(0.55)],
        "pgbench" => [size(22), Target::None, Target::None],
        "narrow" => [size(8), Target::None, Target::None],
        "bulk" | "shop-pglz" => [size(45), Target::None, Target::None],
        "shop-lz4" => [size(47), Target::None, Target::None],
        _ => [Target::None; 3],
    }
}

/// How many images the server compressed with pglz, and how many of those our compressor gives back exactly.
fn pglz_images(segments: &[PathBuf]) -> Result<(usize, usize)> {
    let mut compressor = Compressor::new(Strategy::Default, Signedness::NATIVE);
    let (mut page, mut out, mut images, mut exact) = ([0; PAGE_SIZE], [0; PAGE_SIZE], 0, 0);
    for_each_record(segments, |record| {
        for image in record.blocks().filter_map(|block| block.image) {
            if image.compression == Some(Compression::Pglz) {
                let page = &mut page[..PAGE_SIZE - image.hole.len()];
                let expanded = pgreel_pglz::decompress(image.bytes, page).is_ok();
                images += 1;
                exact += usize::from(
                    expanded
                        && compressor.compress(page, &mut out).is_some_and(|len| out[..len] == *image.bytes),
                );
            }
        }
    })?;
    Ok((images, exact))
}

pub fn run(args: &Args) -> Result<()> {
    let corpora = args.corpora.get_all(&args.names)?;
    let segments = |corpus: &Corpus| spread(corpus.segments(), args.segments.unwrap_or(usize::MAX));
    let header = ["corpus", "input", "zstd -3", "size", "encoding", "decoding", "worst segment"];
    let mut table = Table::new("Size and speed on one core, against zstd -3", &header);
    let mut bench = Bench::default();
    for (name, corpus) in args.names.iter().zip(&corpora) {
        eprintln!("Compressing {name}");
        let (peer, ours, worst) = bench.wal(&segments(corpus))?;
        table.row(row(name, &peer, &ours, targets(name, &args.corpora.postgres)).into_iter().chain([worst]));
        if name == "shop" {
            let (peer, ours) = bench.backup(&corpus.base_dir())?;
            table.row(row("backup of shop", &peer, &ours, [Target::AtMost(0.7), Target::None, Target::None]));
        }
    }
    table.print();
    for (name, corpus) in args.names.iter().zip(&corpora).filter(|(name, _)| name.ends_with("-pglz")) {
        let (images, exact) = pglz_images(&segments(corpus))?;
        println!("{name}: {exact} of {images} pglz images reproduced exactly");
    }
    Ok(())
}
