//! Small packs that `expire` has combined: what they save, and what their damage costs.

use std::fs;
use std::path::{Path, PathBuf};

use jiff::SignedDuration;
use pgreel_repo::backup::{BackupId, Entry, Manifest, Node, PAGE_SIZE, Page};
use pgreel_testkit::{Miniature, Pgreel, copy_tree};
use serde_json::json;

use super::Bucket;
use crate::support::{Repo, files_under, flip};

/// A real backup, and incremental ones after it that each change some pages of one more file.
struct Chain {
    repo: Repo,
    manifest: Manifest,
    content: Vec<u8>,
    pages: Vec<Page>,
}

impl Chain {
    const PAGES: usize = 1000;

    fn new(incrementals: usize) -> Chain {
        let (repo, miniature) = (Repo::new(), Miniature::get());
        repo.pgreel.run(miniature.push(0..miniature.needs[0].end)).success();
        let id = repo.pgreel.json(["backup", "--adopt", &miniature.base(0)])["id"].take();
        let mut manifest = repo.stored_cluster().manifest(&id.as_str().unwrap().parse().unwrap()).unwrap();
        manifest.entries.push(Entry { path: "zz".into(), node: Node::Directory });
        let mut chain =
            Chain { repo, manifest, content: vec![0; Self::PAGES * PAGE_SIZE], pages: Vec::new() };
        chain.change(0..Self::PAGES);
        (0..incrementals).for_each(|round| chain.change((0..15).map(|n| (round * 10 + n) * 7 % Self::PAGES)));
        chain
    }

    fn change(&mut self, numbers: impl Iterator<Item = usize>) {
        let cluster = self.repo.stored_cluster();
        let mut packs = cluster.pack_writer();
        for number in numbers {
            let content = &mut self.content[number * PAGE_SIZE..][..PAGE_SIZE];
            content[..2048].copy_from_slice(&pgreel_base::random::<2048>());
            let page = Page { hash: cluster.hash_page(content), address: packs.add(content, false).unwrap() };
            self.pages.resize(self.pages.len().max(number + 1), page);
            self.pages[number] = page;
        }
        packs.finish().unwrap();
        let Manifest { info, entries } = &mut self.manifest;
        let map = cluster.store_map(&self.pages, None).unwrap().0;
        entries.last_mut().unwrap().node = Node::File { size: self.content.len() as u64, map };
        info.time += SignedDuration::from_secs(1);
        info.id = BackupId::new(info.time);
        cluster.publish(&self.manifest).unwrap();
    }

    fn assert_restores(&self, pgreel: &Pgreel) {
        let directory = self.repo.fresh_directory();
        let id = self.manifest.info.id.as_str();
        pgreel.run(["restore", &directory, "--backup", id, "--immediate", "--replay", "postgres"]).success();
        assert!(fs::read(Path::new(&directory).join("zz")).unwrap() == self.content);
    }

    fn objects(&self, prefix: &str) -> Vec<PathBuf> {
        let mut found = files_under(&self.repo.object("cluster").with_file_name("packs"));
        found.retain(|path| path.file_name().unwrap().to_str().unwrap().starts_with(prefix));
        found
    }

    /// Returns the place of the copy.
    fn copied_and_combined() -> (Chain, String) {
        let chain = Chain::new(8);
        let copy = chain.repo.path("copy");
        chain.repo.pgreel.run(["sync", &copy]).success();
        assert!(chain.repo.pgreel.json(["expire", "--keep", "1"])["combined_packs"].as_u64() > Some(8));
        (chain, copy)
    }
}

fn requests_of_a_restore(chain: &Chain) -> usize {
    let bucket = Bucket::new();
    bucket.pgreel.repo(chain.repo.root()).run(["sync", &bucket.minio.url("copy")]).success();
    let copy = bucket.pgreel.repo(bucket.minio.url("copy"));
    copy.run(["expire", "--keep", "1"]).success();
    let before = bucket.proxy.history().len();
    chain.assert_restores(&copy);
    let history = bucket.proxy.history();
    history[before..].iter().filter(|(request, _)| request.target.contains("/packs/")).count()
}

#[test]
fn a_restore_after_100_incrementals_makes_at_most_twice_the_requests_of_a_full_one() {
    let [full, incremental] = [0, 100].map(|count| requests_of_a_restore(&Chain::new(count)));
    assert!(incremental <= 2 * full, "{incremental} requests for packs, against {full}");
}

#[test]
fn a_dry_run_says_what_expire_does_and_a_second_run_finds_nothing_to_do() {
    let mut chain = Chain::new(8);
    for _ in 0..2 {
        let [planned, done, again] = [&["--dry-run"][..], &[], &[]]
            .map(|more| chain.repo.pgreel.json([&["expire", "--keep", "1"], more].concat()));
        for count in ["removed_packs", "rewritten_packs", "combined_packs"] {
            assert_eq!((&planned[count], &again[count]), (&done[count], &json!(0)), "{count}");
        }
        assert!(chain.objects("bundle-").len() == 1 && chain.objects("").len() <= 4);
        chain.assert_restores(&chain.repo.pgreel);
        chain.repo.pgreel.run(["verify"]).success();
        // Packs in the bundle die, and others become sparse.
        chain.change(0..Chain::PAGES * 3 / 4);
    }
    chain.change(0..Chain::PAGES);
    chain.repo.pgreel.run(["expire", "--keep", "1"]).success();
    let stored: u64 = chain.objects("").iter().map(|path| path.metadata().unwrap().len()).sum();
    assert!(stored < Chain::PAGES as u64 * 2500, "{stored} bytes are left");
}

#[test]
fn any_harm_to_a_bundle_is_found_and_mended() {
    let (chain, copy) = Chain::copied_and_combined();
    let (pgreel, pristine) = (&chain.repo.pgreel, chain.repo.path("pristine"));
    let (bundle, contents) = (chain.objects("bundle-").remove(0), chain.objects("bundles").remove(0));
    copy_tree(&chain.repo.root(), pristine.as_ref());
    let (whole, name) = (fs::read(&bundle).unwrap(), bundle.file_name().unwrap().to_str().unwrap());
    let harms: [(&dyn Fn(), &str); 7] = [
        (&|| flip(&bundle, 40), name),
        (&|| flip(&bundle, -100), name),
        (&|| fs::write(&bundle, &whole[..whole.len() / 2]).unwrap(), name),
        (&|| fs::write(&bundle, "").unwrap(), name),
        (&|| fs::remove_file(&bundle).unwrap(), name),
        (&|| flip(&contents, -1), "packs/bundles"),
        (&|| [&bundle, &contents].into_iter().for_each(|path| flip(path, 40)), name),
    ];
    for (harm, said) in harms {
        harm();
        pgreel.run(["verify", "--json"]).code(1).stdout_has(said);
        pgreel.run(["verify", "--mend-from", &copy]).success();
        chain.assert_restores(pgreel);
        fs::remove_dir_all(chain.repo.root()).unwrap();
        copy_tree(pristine.as_ref(), &chain.repo.root());
    }
}

#[test]
fn a_lost_bundle_is_named_and_its_backups_wait_for_it_through_the_whole_window() {
    let chain = Chain::new(8);
    let (pgreel, expire) = (&chain.repo.pgreel, ["expire", "--window", "100 years"]);
    pgreel.run(["expire", "--keep", "1"]).success();
    let (bundle, aside) = (chain.objects("bundle-").remove(0), chain.repo.path("aside"));
    let name = bundle.file_name().unwrap().to_str().unwrap();
    let check = ["status", "--check", "--max-wal-age", "off", "--max-backup-age", "off"];
    pgreel.run(check).success();
    fs::rename(&bundle, &aside).unwrap();
    pgreel.run(check).code(1).stdout_has(name);

    // A sound backup follows, with packs of its own.
    let miniature = Miniature::get();
    pgreel.run(miniature.push(miniature.needs[0].end..miniature.segments.len())).success();
    pgreel.run(["backup", "--full", "--adopt", &miniature.base(3)]).success();
    let report = pgreel.json(expire);
    assert_eq!((&report["expired"], &report["removed_segments"]), (&json!([]), &json!(0)), "{report}");
    pgreel.run(["verify", "--json"]).code(1).stdout_has(name);
    fs::rename(&aside, &bundle).unwrap();
    pgreel.run(["verify"]).success();
    chain.assert_restores(pgreel);
}

#[test]
fn a_release_that_knows_no_bundles_finds_the_horizon_too_new() {
    let (chain, _) = Chain::copied_and_combined();
    let horizon = fs::read(chain.repo.object("cluster").with_file_name("horizon").join("last")).unwrap();
    assert_eq!(horizon[..8], *b"PGREEL\x02\x00");
}

#[test]
fn a_damaged_head_or_table_costs_no_backup_and_expire_replaces_it() {
    let (chain, _) = Chain::copied_and_combined();
    for prefix in ["bundle-", "bundles"] {
        flip(&chain.objects(prefix)[0], 40);
        chain.assert_restores(&chain.repo.pgreel);
        let report = chain.repo.pgreel.run(["verify", "--json"]).code(1).json();
        assert_eq!(report["clusters"][0]["broken_backups"], json!([]));
        chain.repo.pgreel.run(["expire", "--keep", "1"]).success();
        chain.repo.pgreel.run(["verify"]).success();
    }
}

#[test]
fn mending_removes_a_damaged_pack_that_another_has_superseded() {
    let mut chain = Chain::new(0);
    let (copy, largest) = (chain.repo.path("copy"), |path: &PathBuf| path.metadata().unwrap().len());
    let pack = chain.objects("").into_iter().max_by_key(largest).unwrap();
    let content = fs::read(&pack).unwrap();
    chain.change(0..Chain::PAGES * 3 / 4);
    chain.repo.pgreel.run(["sync", &copy]).success();
    assert_eq!(chain.repo.pgreel.json(["expire", "--keep", "1"])["rewritten_packs"], 1);
    // As if `expire` had been cut off before it removed the old generation.
    fs::write(&pack, &content[..content.len() - 1]).unwrap();
    chain.repo.pgreel.run(["verify"]).code(1);
    chain.repo.pgreel.run(["verify", "--mend-from", &copy]).success();
    chain.assert_restores(&chain.repo.pgreel);
}
