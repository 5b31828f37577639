//! WAL from the record writer, for tests that need no server.

use std::fs;

use pgreel_wal::typed::xlog;
use pgreel_wal::write::{Identity, NewRecord, Writer};
use pgreel_wal::{Major, Rmgr, Segment, SegmentSize};

use crate::support::Repo;

pub const MB: usize = 1 << 20;

/// Segments in a folder of their own, from number 1 on.
pub struct Crafted {
    pub names: Vec<String>,
    pub paths: Vec<String>,
}

impl Crafted {
    /// `count` segments of 1 MB, each edge cutting a record. `seed` goes into their content.
    pub fn full(repo: &Repo, system_id: u64, seed: u8, count: usize) -> Crafted {
        Crafted::write(repo, &format!("wal-{system_id}-{seed}"), system_id, MB, |writer| {
            fill_to(writer, seed, (count + 1) * MB - 8192);
            writer.switch().unwrap();
        })
    }

    pub fn write(
        repo: &Repo,
        folder: &str,
        system_id: u64,
        size: usize,
        fill: impl FnOnce(&mut Writer<Vec<u8>>),
    ) -> Crafted {
        let mut identity = Identity::new(Major::V18, system_id);
        identity.segment_size = SegmentSize::new(size as u64).unwrap();
        let mut writer = Writer::new(Vec::new(), identity, 1);
        fill(&mut writer);
        fs::create_dir_all(repo.path(folder)).unwrap();
        let mut crafted = Crafted { names: Vec::new(), paths: Vec::new() };
        for (number, content) in (1..).zip(writer.finish().unwrap().chunks(size)) {
            let name =
                Segment { timeline: identity.timeline, number }.name(identity.segment_size).to_string();
            let path = repo.path(&format!("{folder}/{name}"));
            fs::write(&path, content).unwrap();
            crafted.names.push(name);
            crafted.paths.push(path);
        }
        crafted
    }
}

impl Repo {
    pub fn push(&self, paths: &[impl AsRef<str>]) -> pgreel_testkit::Outcome {
        self.pgreel.run(["wal", "push", "--json"].into_iter().chain(paths.iter().map(AsRef::as_ref)))
    }

    pub fn fetch(&self, name: &str) -> Vec<u8> {
        self.pgreel.run(["wal", "fetch", name, &self.path("fetched")]).success();
        fs::read(self.path("fetched")).unwrap()
    }
}

/// Writes records until the WAL has reached `lsn`.
pub fn fill_to(writer: &mut Writer<Vec<u8>>, seed: u8, lsn: usize) {
    let data: Vec<u8> = (0..2999u32).map(|n| (n * n % 251) as u8 ^ seed).collect();
    while writer.next_lsn().0 < lsn as u64 {
        writer.append(&NewRecord::new(Rmgr::XLOG, xlog::NOOP).main_data(&data)).unwrap();
    }
}
