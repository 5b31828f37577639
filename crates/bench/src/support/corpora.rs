use anyhow::Context;
use pgreel_testkit::{Corpus, Options, Postgres, Workload, workloads};

/// The options that choose corpora, to flatten into a benchmark's own.
#[derive(clap::Args, Debug, Clone)]
pub struct Corpora {
    /// PostgreSQL's major or exact version
    #[arg(long, value_name = "VERSION", default_value = "18.6")]
    pub postgres: String,
    /// Percent of each workload's standard length; targets are for 100
    #[arg(long, value_name = "PERCENT", default_value_t = 100)]
    pub size: u64,
}

impl Corpora {
    /// The cached corpus `shop`, `shop-pglz` and so on, recorded first if need be. This drops root.
    pub fn get(&self, name: &str) -> anyhow::Result<Corpus> {
        let (workload, postgres, options) = self.resolve(name)?;
        Ok(Corpus::cached(workload, &postgres, &options))
    }

    /// Several corpora. Whatever any of them needs is installed before root is dropped.
    pub fn get_all(&self, names: &[impl AsRef<str>]) -> anyhow::Result<Vec<Corpus>> {
        self.install(names)?;
        names.iter().map(|name| self.get(name.as_ref())).collect()
    }

    /// Installs whatever these corpora need, which root must do before it is dropped.
    pub fn install(&self, names: &[impl AsRef<str>]) -> anyhow::Result<()> {
        names.iter().try_for_each(|name| self.resolve(name.as_ref()).map(drop))
    }

    fn resolve(&self, name: &str) -> anyhow::Result<(&'static Workload, Postgres, Options)> {
        let (workload, compression) = match name.rsplit_once('-') {
            Some((workload, method @ ("pglz" | "lz4" | "zstd"))) => (workload, method),
            _ => (name, "off"),
        };
        let workload = workloads::named(workload).with_context(|| {
            let known: Vec<_> = workloads::ALL.iter().map(|workload| workload.name).collect();
            format!("there is no workload {workload:?}; there are {}", known.join(", "))
        })?;
        let postgres = Postgres::find_with_compression(&self.postgres, compression)?;
        workload.install_tools(&postgres)?;
        let options =
            Options { size: self.size, wal_compression: compression.to_owned(), ..Options::default() };
        Ok((workload, postgres, options))
    }
}
