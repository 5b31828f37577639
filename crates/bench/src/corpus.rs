//! Records corpora ahead of the benchmarks that use them.

use pgreel_bench::{Corpora, Table, megabytes};
use pgreel_testkit::tree_size;

#[derive(clap::Args)]
pub struct Args {
    /// Workloads, each with an optional wal_compression: shop, shop-pglz
    #[arg(required = true)]
    names: Vec<String>,
    #[command(flatten)]
    corpora: Corpora,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut table = Table::new("Corpora", &["corpus", "base", "WAL", "directory"]);
    for (name, corpus) in args.names.iter().zip(args.corpora.get_all(&args.names)?) {
        let size = |dir: std::path::PathBuf| megabytes(tree_size(&dir));
        table.row([
            name.clone(),
            size(corpus.base_dir()),
            size(corpus.wal_dir()),
            corpus.dir().display().to_string(),
        ]);
    }
    table.print();
    Ok(())
}
