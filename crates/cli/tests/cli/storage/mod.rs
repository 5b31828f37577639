//! Object stores, and what goes wrong with them. Every endpoint here is on loopback, those of credentials too.

mod bundles;
mod conformance;
mod copies;
mod encryption;
mod logins;
mod merging;
mod mounts;
mod outages;
mod protection;
mod settings;
mod sftp;

use pgreel_testkit::{Cluster, FaultyProxy, Minio, Pgreel, Postgres, TempDir, scratch};

use crate::support::binary;

/// A new repository in MinIO, behind a proxy.
struct Bucket {
    pgreel: Pgreel,
    proxy: FaultyProxy,
    minio: Minio,
    scratch: TempDir,
}

impl Bucket {
    fn new() -> Bucket {
        let (pgreel, minio) = (binary(), Minio::start());
        let proxy = FaultyProxy::start(&minio);
        let pgreel = pgreel.repo(minio.url("repo")).envs(proxy.env());
        pgreel.run(["init"]).success();
        Bucket { pgreel, proxy, minio, scratch: scratch() }
    }

    /// The same program, but quick to give up.
    fn impatient(&self) -> Pgreel {
        self.pgreel.env("PGREEL_RETRY_SECONDS", "0.2")
    }

    fn path(&self, name: &str) -> String {
        self.scratch.path().join(name).to_str().unwrap().to_owned()
    }

    /// Writes a file in the scratch directory, and returns its path.
    fn write(&self, name: &str, content: &str) -> String {
        let path = self.scratch.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
        self.path(name)
    }

    /// A running server with small segments that archives through the module, as this settings file says.
    fn archiving(&self, postgres: &Postgres, config: &str) -> Cluster {
        let module = self.pgreel.json(["module", "install", &self.path("lib")]);
        let builder = Cluster::builder(postgres).segment_size_mb(1).set("archive_mode", "on");
        builder.set("archive_library", module["path"].as_str().unwrap()).set("pgreel.config", config).start()
    }

    /// A settings file that is all a server needs, with its keys in files beside it.
    fn settings_file(&self, more: &str) -> String {
        self.write("etc/keys/id", &format!("{}\n", Minio::ACCESS_KEY));
        self.write("etc/keys/secret", &format!("\u{feff}{}\r\n", Minio::SECRET_KEY));
        let (repo, port) = (self.minio.url("repo"), self.proxy.port());
        let keys = "access_key_id_file = 'keys/id'\nsecret_access_key_file = 'keys/secret'";
        let text =
            format!("repo = '{repo}'\n[storage]\nendpoint = 'http://127.0.0.1:{port}'\n{keys}\n{more}");
        self.write("etc/pgreel.toml", &text)
    }
}
