//! A repository on a file system that is really full.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::path::PathBuf;
use std::process::Stdio;

use pgreel_testkit::process::Background;
use pgreel_testkit::{Miniature, Pgreel, TempDir, command, copy_tree, scratch, tree_size};
use serde_json::json;

use crate::policies::store_miniature;
use crate::support::{Repo, binary, files_under};

/// A tmpfs in a user namespace, which others reach through the process that keeps it.
struct SmallDisk {
    path: PathBuf,
    _keeper: Background,
    _mount_point: TempDir,
}

impl SmallDisk {
    fn new(options: &str) -> SmallDisk {
        let (mount_point, mut unshare) = (scratch(), command("unshare"));
        let script = r#"mount -t tmpfs -o "$1" small "$0" && cd "$0" && echo && exec cat"#;
        unshare
            .args(["--user", "--map-root-user", "--mount", "sh", "-c", script])
            .arg(mount_point.path())
            .arg(options);
        let mut keeper = Background(unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        let mounted = keeper.0.stdout.as_mut().unwrap().read_exact(&mut [0]);
        mounted.expect("this test mounts a tmpfs, for which it needs unprivileged user namespaces");
        SmallDisk {
            path: format!("/proc/{}/cwd", keeper.0.id()).into(),
            _keeper: keeper,
            _mount_point: mount_point,
        }
    }

    fn pgreel(&self) -> Pgreel {
        binary().repo(self.path.join("repo"))
    }

    /// Takes every free block, and every free inode if there are few.
    fn fill(&self) {
        if let Ok(mut file) = File::options().append(true).create(true).open(self.path.join("filler")) {
            let error = std::iter::repeat_with(|| file.write_all(&[1; 4096])).find_map(Result::err).unwrap();
            assert_eq!(error.kind(), ErrorKind::StorageFull);
        }
        (0..300).for_each(|number| drop(File::create(self.path.join(number.to_string()))));
    }
}

#[test]
fn expire_works_without_a_free_block_or_inode() {
    let miniature = Miniature::get();
    for options in ["size=8m", "size=8m,nr_inodes=200"] {
        let disk = SmallDisk::new(options);
        let pgreel = disk.pgreel();
        pgreel.run(["init"]).success();
        let ids = store_miniature(&pgreel);
        pgreel.run(["pin", &ids[0]]).success();
        disk.fill();
        pgreel.run(["pin", &ids[1]]).code(1).stderr_has("No space left");

        pgreel.run(["expire", "--keep", "4"]).success();
        disk.fill();
        assert_eq!(pgreel.json(["expire", "--backup", &ids[1]])["expired"], json!([ids[1]]));
        disk.fill();
        let report = pgreel.json(["expire", "--keep", "1"]);
        assert!(report["expired"] == json!([ids[2]]) && report["removed_segments"] != 0, "{report}");
        pgreel.run(["verify"]).success();
        [0, 3].into_iter().for_each(|base| miniature.assert_restores(&pgreel, &ids[base], base));
    }
}

#[test]
fn a_repository_of_format_1_recovers_from_a_full_disk() {
    let (disk, unpacked) = (SmallDisk::new("size=8m"), scratch());
    let archive = unpacked.path().join("fixture.tar");
    fs::write(&archive, include_bytes!("../fixtures/format-1-plain.tar")).unwrap();
    fs::create_dir(disk.path.join("repo")).unwrap();
    assert!(
        command("tar")
            .arg("-xf")
            .arg(archive)
            .arg("-C")
            .arg(disk.path.join("repo"))
            .status()
            .unwrap()
            .success()
    );
    disk.fill();
    let pinned = disk.pgreel().json(["status"])["clusters"][0]["backups"][0]["id"].clone();
    disk.pgreel().run(["unpin", pinned.as_str().unwrap()]).success();
    disk.fill();
    assert_eq!(disk.pgreel().json(["expire", "--keep", "1"])["expired"], json!([pinned]));
    disk.pgreel().run(["verify"]).success();
}

/// One of the miniature's backups, with many more files that cannot be compressed.
fn large_base(repo: &Repo) -> String {
    copy_tree(Miniature::get().base(3).as_ref(), repo.path("large").as_ref());
    for (number, noise) in Miniature::noise(24 << 20).chunks(2 << 20).enumerate() {
        fs::write(repo.path(&format!("large/noise{number}")), noise).unwrap();
    }
    repo.path("large")
}

#[test]
fn what_a_failed_backup_left_goes_when_the_disk_is_full() {
    let (repo, disk) = (Repo::new(), SmallDisk::new("size=32m"));
    store_miniature(&repo.pgreel);
    // Its manifest becomes a draft, as if it had failed at the last step.
    let failed = repo.pgreel.json(["backup", "--adopt", &large_base(&repo)]);
    let (cluster, id) = (repo.stored_cluster(), failed["id"].as_str().unwrap());
    cluster.save_draft(&cluster.manifest(&id.parse().unwrap()).unwrap().entries).unwrap();
    fs::remove_file(repo.object(id)).unwrap();
    copy_tree(&repo.root(), &disk.path.join("repo"));

    assert_eq!(repo.pgreel.json(["expire", "--keep", "9"])["removed_packs"], 0, "with room, it stays");
    assert_ne!(repo.pgreel.json(["expire", "--keep", "9", "--reclaim"])["removed_packs"], 0);
    disk.fill();
    let report = disk.pgreel().json(["expire", "--keep", "9"]);
    assert!(report["expired"] == json!([]) && report["freed_bytes"].as_u64() > Some(24 << 20), "{report}");
    disk.pgreel().run(["verify"]).success();
}

#[test]
fn a_backup_that_fills_the_disk_frees_it_again() {
    let (repo, disk) = (Repo::new(), SmallDisk::new("size=20m"));
    let (pgreel, root) = (disk.pgreel(), disk.path.join("repo"));
    pgreel.run(["init"]).success();
    store_miniature(&pgreel);
    let (before, size) = (files_under(&root), tree_size(&root));
    pgreel.run(["backup", "--jobs", "1", "--adopt", &large_base(&repo)]).code(1).stderr_has("No space left");
    assert!(
        before.iter().all(|path| path.exists()) && tree_size(&root) < size + (64 << 10),
        "{:?}",
        files_under(&root)
    );
    pgreel.run(["verify"]).success();
}
