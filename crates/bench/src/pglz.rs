//! pglz against the server's own C, on real page images and on synthetic input.

use std::hint::black_box;

use anyhow::{Context, Result, ensure};
use pgreel_bench::{Corpora, Table, Target, megabytes_per_second, ratio};
use pgreel_pglz::{Compressor, Signedness, Strategy, decompress};
use pgreel_testkit::{Corpus, Postgres};
use pgreel_wal::{Compression, Image, PAGE_SIZE};

use crate::native::Pglz;
use crate::sample::{for_each_record, race, spread};

const RUNS: usize = 5;
const IMAGES_PER_CORPUS: usize = 1000;
/// Bytes of each synthetic kind: too many for the branch predictor to learn.
const SYNTHETIC: usize = 2_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// Corpora to take page images from. In those named `-pglz`, every image is also recompressed and compared
    #[arg(default_values = ["shop-pglz", "pgbench", "bulk"])]
    names: Vec<String>,
    #[command(flatten)]
    corpora: Corpora,
}

pub fn run(args: &Args) -> Result<()> {
    let corpora = args.corpora.get_all(&args.names)?;
    let postgres = corpora[0].postgres();
    let header = ["input", "strategy", "C packs", "we pack", "ratio", "C unpacks", "we unpack", "ratio"];
    let table = Table::new(format!("pglz against the libpgcommon of PostgreSQL {postgres}"), &header);
    let mut bench = Bench { peer: Pglz::load(postgres)?, table };

    let mut all = Vec::new();
    for (name, corpus) in args.names.iter().zip(&corpora) {
        let mut images = Vec::new();
        for_each_record(&spread(corpus.segments(), 12), |record| {
            images.extend(record.blocks().filter_map(|block| expand(&block.image?)));
        })?;
        let images = spread(images, IMAGES_PER_CORPUS);
        bench.row(&format!("images of {name}"), &images, Strategy::Default, [Target::None; 2])?;
        all.extend(images);
    }
    bench.row("all those images", &all, Strategy::Default, [2.2, 1.8].map(Target::AtLeast))?;

    let (text, noise, same) = (text(postgres)?, noise(), vec![b'a'; SYNTHETIC]);
    for (name, bytes, len, target) in [
        ("5 kB text", &text, 5000, 1.6),
        ("512 B text", &text, 512, 1.6),
        ("512 B random", &noise, 512, 1.6),
        ("2 kB random", &noise, 2048, 1.6),
        ("100 kB random", &noise, 100_000, 1.6),
        ("100 kB of one byte", &same, 100_000, 2.3),
    ] {
        let inputs: Vec<_> = bytes.chunks_exact(len).map(<[u8]>::to_vec).collect();
        for strategy in [Strategy::Default, Strategy::Always] {
            bench.row(name, &inputs, strategy, [Target::AtLeast(target), Target::None])?;
        }
    }
    bench.table.print();

    for (name, corpus) in args.names.iter().zip(&corpora).filter(|(name, _)| name.ends_with("-pglz")) {
        reproduce(name, corpus)?;
    }
    Ok(())
}

struct Bench {
    peer: Pglz,
    table: Table,
}

impl Bench {
    /// Checks that both sides give the same bytes for `inputs`, then times both directions.
    fn row(
        &mut self,
        name: &str,
        inputs: &[Vec<u8>],
        strategy: Strategy,
        targets: [Target; 2],
    ) -> Result<()> {
        let longest = inputs.iter().map(Vec::len).max().with_context(|| format!("there are no {name}"))?;
        let (mut theirs, mut ours) = (vec![0; longest + Pglz::SLACK], vec![0; longest]);
        let (peer, mut compressor) = (&self.peer, Compressor::new(strategy, Signedness::NATIVE));
        let mut packed = Vec::new();
        for input in inputs {
            let expected = peer.compress(strategy, input, &mut theirs).map(|len| &theirs[..len]);
            let found = compressor.compress(input, &mut ours).map(|len| &ours[..len]);
            ensure!(found == expected, "{name}: the compressors disagree");
            if let Some(stream) = expected {
                decompress(stream, &mut ours[..input.len()])?;
                ensure!(ours.starts_with(input), "{name}: decompression gave other bytes");
                packed.push((stream.to_vec(), input.len()));
            }
        }

        let mut cells = vec![name.to_owned(), format!("{strategy:?}").to_lowercase()];
        let mut add = |bytes: usize, times: [std::time::Duration; 2], target| {
            cells.extend(times.map(|time| megabytes_per_second(bytes as u64, time)));
            cells.push(ratio(times[0].div_duration_f64(times[1]), target));
        };
        let times = race(
            RUNS,
            || inputs.iter().filter_map(|input| peer.compress(strategy, input, &mut theirs)).count(),
            || inputs.iter().filter_map(|input| compressor.compress(input, black_box(&mut ours))).count(),
        );
        add(inputs.iter().map(Vec::len).sum(), times, targets[0]);
        if !packed.is_empty() {
            let times = race(
                3 * RUNS,
                || packed.iter().all(|(stream, len)| peer.decompress(stream, &mut theirs[..*len])),
                || {
                    packed
                        .iter()
                        .all(|(stream, len)| decompress(stream, black_box(&mut ours[..*len])).is_ok())
                },
            );
            add(packed.iter().map(|(_, len)| len).sum(), times, targets[1]);
        }
        self.table.row(cells);
        Ok(())
    }
}

/// What the server's compressor was, or would have been, given for this image.
fn expand(image: &Image) -> Option<Vec<u8>> {
    let mut page = vec![0; PAGE_SIZE - image.hole.len()];
    match image.compression {
        None => page.copy_from_slice(image.bytes),
        Some(Compression::Pglz) => decompress(image.bytes, &mut page).ok()?,
        Some(_) => return None,
    }
    Some(page)
}

/// Checks that every image of a corpus is compressed, or left alone, exactly as the server did it.
fn reproduce(name: &str, corpus: &Corpus) -> Result<()> {
    let (mut compressor, mut out) = (Compressor::new(Strategy::Default, Signedness::NATIVE), [0; PAGE_SIZE]);
    let (mut images, mut compressed, mut exact) = (0, 0, 0);
    for_each_record(&corpus.segments(), |record| {
        for image in record.blocks().filter_map(|block| block.image) {
            let stored = image.compression.map(|_| image.bytes);
            let ours = expand(&image).map(|page| compressor.compress(&page, &mut out).map(|len| &out[..len]));
            images += 1;
            compressed += usize::from(stored.is_some());
            exact += usize::from(ours == Some(stored));
        }
    })?;
    println!("{name}: {exact} of {images} images reproduced exactly; the server had compressed {compressed}");
    ensure!(exact == images && compressed > 0, "not every image of {name} was reproduced");
    Ok(())
}

/// The SQL scripts, with their comments, that come with the server.
fn text(postgres: &Postgres) -> Result<Vec<u8>> {
    let dir = std::path::PathBuf::from(postgres.config("--sharedir"));
    let read =
        |name| std::fs::read(dir.join(name)).with_context(|| format!("cannot read the server's {name}"));
    Ok([read("information_schema.sql")?, read("system_views.sql")?, read("system_functions.sql")?].concat())
}

fn noise() -> Vec<u8> {
    let step = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), step).map(|state| (state >> 56) as u8).take(SYNTHETIC).collect()
}
