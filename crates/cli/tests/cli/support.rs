//! A repository with a server that archives into it, and the steps that most tests share.

use std::fs;
use std::path::{Path, PathBuf};

use pgreel_repo::{Compression, Options, Repository};
use pgreel_testkit::{Builder, Cluster, Pgreel, Postgres, TempDir, scratch};
use serde_json::Value;

pub fn binary() -> Pgreel {
    Pgreel::new(env!("CARGO_BIN_EXE_pgreel"))
}

/// For opening a plain repository in a directory through the library.
pub fn options(root: &Path) -> Options {
    let location = root.to_str().unwrap().parse().unwrap();
    Options { location, store: Default::default(), credential: None, compression: Compression::Zstd, jobs: 1 }
}

/// A new repository in a scratch directory, which also has room for whatever else a test makes.
pub struct Repo {
    pub pgreel: Pgreel,
    pub scratch: TempDir,
}

impl Repo {
    pub fn new() -> Repo {
        let (pgreel, scratch) = (binary(), scratch());
        let pgreel = pgreel.repo(scratch.path().join("repo")).env("XDG_CONFIG_HOME", scratch.path());
        pgreel.run(["init"]).success();
        Repo { pgreel, scratch }
    }

    /// A path in the scratch directory, as text for an argument.
    pub fn path(&self, name: &str) -> String {
        self.scratch.path().join(name).to_str().unwrap().to_owned()
    }

    pub fn root(&self) -> PathBuf {
        self.path("repo").into()
    }

    /// The repository's one cluster, as the library sees it.
    pub fn stored_cluster(&self) -> pgreel_repo::Cluster {
        Repository::open(&options(&self.root())).unwrap().clusters().unwrap().remove(0)
    }

    /// The file of the one object with this name.
    pub fn object(&self, name: &str) -> PathBuf {
        let mut found = files_under(&self.root());
        found.retain(|path| path.ends_with(name) && !path.parent().unwrap().ends_with("damage"));
        assert_eq!(found.len(), 1, "objects named {name}: {found:?}");
        found.remove(0)
    }

    /// A server with small segments that will archive here through the module.
    pub fn archiving(&self, postgres: &Postgres) -> Builder {
        let module = self.pgreel.json(["module", "install", &self.path("module")]);
        let builder = Cluster::builder(postgres).segment_size_mb(1).set("archive_mode", "on");
        builder.set("archive_library", module["path"].as_str().unwrap()).set("pgreel.repo", self.path("repo"))
    }

    /// Takes a backup, and returns its id.
    pub fn backup(&self, server: &Cluster, args: &[&str]) -> String {
        self.pgreel.server(server).json([&["backup"], args].concat())["id"].as_str().unwrap().to_owned()
    }

    /// A path for a data directory that no restore has used.
    pub fn fresh_directory(&self) -> String {
        (0..).map(|n| self.path(&format!("restored{n}"))).find(|path| !Path::new(path).exists()).unwrap()
    }

    /// Restores into a new directory. Returns its server, not yet started, and the report.
    pub fn restore(&self, postgres: &Postgres, args: &[&str]) -> (Cluster, Value) {
        let directory = self.fresh_directory();
        let report = self.pgreel.json([&["restore", &directory], args].concat());
        (Cluster::builder(postgres).open(directory), report)
    }

    /// Restores, starts the server and waits until it has promoted.
    pub fn recover(&self, postgres: &Postgres, args: &[&str]) -> Cluster {
        let (mut server, _) = self.restore(postgres, args);
        server.recover();
        server
    }
}

/// Commits a row to the table `mark`, and returns its transaction id.
pub fn mark(server: &Cluster, value: u32) -> String {
    server.sql(format!(
        "set client_min_messages = warning; create table if not exists mark (n int); \
         insert into mark values ({value}) returning pg_current_xact_id()"
    ))
}

/// The rows of `mark`, as in "1,2,3".
pub fn marks(server: &Cluster) -> String {
    server.sql("select string_agg(n::text, ',' order by n) from mark")
}

pub fn files_under(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// Flips a bit, at an offset from the start or, if negative, from the end.
pub fn flip(path: impl AsRef<Path>, offset: isize) {
    let mut bytes = fs::read(&path).unwrap();
    let index = offset.rem_euclid(bytes.len() as isize) as usize;
    bytes[index] ^= 0x10;
    fs::write(path, bytes).unwrap();
}

/// Flips a bit among the pages of a large pack. Its end holds whichever other files its writer happened to get, and
/// those may be of one backup only.
pub fn flip_a_page(pack: impl AsRef<Path>) {
    flip(&pack, fs::metadata(&pack).unwrap().len() as isize / 2);
}
