//! `sync`, and the copies that it makes.

mod damage;
mod following;
mod retention;
mod settings;
mod stores;

use std::path::{Path, PathBuf};

use pgreel_testkit::{Miniature, Pgreel};
use serde_json::Value;

use crate::support::{Repo, files_under};

/// A repository that is fed from the miniature, and a place for its copy.
struct Two {
    repo: Repo,
    miniature: Miniature,
    place: String,
    /// Works on the copy.
    copy: Pgreel,
}

impl Two {
    fn new() -> Two {
        let repo = Repo::new();
        let place = repo.path("copy");
        Two { copy: repo.pgreel.repo(&place), miniature: Miniature::get(), repo, place }
    }

    /// With all four bases stored, in such a way that `expire --keep 1` rewrites a pack. Which pages share a pack
    /// depends on how the backups' threads ran.
    fn with_sparse_pack() -> (Two, [String; 4]) {
        let mut stored = std::iter::repeat_with(Two::new).take(20).map(|two| {
            let ids = [0, 1, 2, 3].map(|base| two.add(base));
            (two, ids)
        });
        let is_sparse = |(two, _): &(Two, _)| {
            two.repo.pgreel.json(["expire", "--keep", "1", "--dry-run"])["rewritten_packs"].as_u64() > Some(0)
        };
        stored.find(is_sparse).expect("no pack is ever sparse")
    }

    /// Archives all WAL up to the end of this base, stores the base, and returns its id.
    fn add(&self, base: usize) -> String {
        let needs = &self.miniature.needs;
        let from = base.checked_sub(1).map_or(needs[0].start, |before| needs[before].end);
        self.repo.pgreel.run(self.miniature.push(from..needs[base].end)).success();
        let report = self.repo.pgreel.json(["backup", "--adopt", &self.miniature.base(base)]);
        report["id"].as_str().unwrap().to_owned()
    }

    /// What it copied of the one cluster.
    fn sync(&self) -> Value {
        self.repo.pgreel.json(["sync", &self.place])["clusters"][0].take()
    }
}

fn status(pgreel: &Pgreel) -> Value {
    pgreel.json(["status"])["clusters"][0].take()
}

fn backups(pgreel: &Pgreel) -> Vec<String> {
    let status = status(pgreel);
    status["backups"].as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap().to_owned()).collect()
}

/// The objects in folders of this name, in order.
fn objects(root: impl AsRef<Path>, folder: &str) -> Vec<PathBuf> {
    let mut found = files_under(root.as_ref());
    found
        .retain(|path| path.strip_prefix(&root).unwrap().components().any(|part| part.as_os_str() == folder));
    found.sort();
    found
}
