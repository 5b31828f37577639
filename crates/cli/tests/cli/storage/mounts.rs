//! Directories that behave as network and FUSE mounts do. A filter makes the test's own system calls fail as they would.

use std::fs;

use pgreel_repo::{Identity, Repository, SystemId};
use pgreel_testkit::{Miniature, scratch};
use pgreel_wal::{Major, Segment, SegmentSize, Timeline};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::{Repo, binary, files_under, options};

/// Does `work` on a thread on which, as in the programs that it starts, each of these calls gives its error.
fn where_calls_fail(calls: &[(libc::c_long, libc::c_int)], work: impl FnOnce() + Send) {
    let filtered = || {
        for &(call, errno) in calls {
            let (rules, failure) = ([(call, Vec::new())].into(), SeccompAction::Errno(errno.cast_unsigned()));
            let filter = SeccompFilter::new(
                rules,
                SeccompAction::Allow,
                failure,
                std::env::consts::ARCH.try_into().unwrap(),
            );
            seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        }
        work();
    };
    std::thread::scope(|scope| scope.spawn(filtered).join().unwrap());
}

fn small_cluster(repo: &Repo) -> pgreel_repo::Cluster {
    let segment_size = SegmentSize::new(1 << 20).unwrap();
    let identity = Identity { system_id: SystemId(1), major: Major::V18, segment_size };
    Repository::open(&options(&repo.root())).unwrap().admit(identity).unwrap()
}

const SEGMENT: Segment = Segment { timeline: Timeline(1), number: 0 };

// The repository syncs its files with fdatasync, so fsync is what its folders get.
#[test]
fn a_folder_that_cannot_be_synced_is_accepted_and_one_that_fails_to_is_not() {
    let (pgreel, miniature, dir, streamed) = (binary(), Miniature::get(), scratch(), Repo::new());
    let pgreel = pgreel.repo(dir.path().join("new/repo"));
    where_calls_fail(&[(libc::SYS_fsync, libc::EINVAL)], || {
        pgreel.run(["init"]).success();
        pgreel.run(miniature.push(1..miniature.segments.len())).success();
        pgreel.run(miniature.push(1..2)).success();
        pgreel.run(["backup", "--adopt", &miniature.base(2)]).success();
        pgreel.run(["expire", "--keep", "1"]).success();
        small_cluster(&streamed).tail_writer().append(SEGMENT, 0, b"WAL").unwrap();
    });
    where_calls_fail(&[(libc::SYS_fsync, libc::EIO)], || {
        pgreel.run(miniature.push(0..1)).code(1).stderr_has("Input/output error");
    });
}

#[test]
fn a_file_system_without_links_and_noreplace_is_named_as_the_cause() {
    let (repo, miniature) = (Repo::new(), Miniature::get());
    let (no_flag, no_links) = ((libc::SYS_renameat2, libc::EINVAL), (libc::SYS_linkat, libc::EPERM));
    where_calls_fail(&[no_flag], || drop(repo.pgreel.run(miniature.push(0..1)).success()));
    where_calls_fail(&[no_flag, no_links], || {
        for outcome in
            [repo.pgreel.run(miniature.push(1..2)), repo.pgreel.repo(repo.path("new")).run(["init"])]
        {
            assert!(!outcome.code(1).stderr_has("hard links").stderr.contains("belong"));
        }
        let original = Repository::open(&options(&repo.root())).unwrap();
        assert!(original.init_copy(&options(repo.path("new").as_ref())).unwrap().has_single_writer());
    });
}

#[test]
fn hidden_files_are_no_objects_in_any_folder() {
    let (repo, miniature) = (Repo::new(), Miniature::get());
    repo.pgreel.run(miniature.push(0..miniature.segments.len())).success();
    let id = repo.pgreel.json(["backup", "--adopt", &miniature.base(0)])["id"].as_str().unwrap().to_owned();
    repo.pgreel.run(["pin", &id]).success();
    let cluster = fs::read_dir(repo.root().join("clusters")).unwrap().next().unwrap().unwrap().path();
    let mut folders: Vec<_> =
        files_under(&cluster).iter().map(|file| file.parent().unwrap().to_owned()).collect();
    folders.extend(["leases", "damage", "broken", "tail", "history"].map(|name| cluster.join(name)));
    for folder in folders {
        fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(".nfs000000000123"), "x")).unwrap();
    }
    for command in
        [&["backup", "--adopt", &miniature.base(1)][..], &["expire", "--keep", "1"], &["verify"], &["status"]]
    {
        let outcome = repo.pgreel.run(command).success();
        assert!(!outcome.stderr.contains(".nfs") && !outcome.stdout.contains(".nfs"), "{outcome}");
    }
}

// NFS gives a file that is removed while open a hidden name, so that its link count stays at 1.
#[test]
fn wal_is_not_confirmed_into_a_tail_that_nfs_has_hidden() {
    let repo = Repo::new();
    let mut writer = small_cluster(&repo).tail_writer();
    writer.append(SEGMENT, 0, b"one").and_then(|()| writer.append(SEGMENT, 3, b"two")).unwrap();
    let is_piece = |path: &std::path::PathBuf| path.to_str().unwrap().contains("/tail/0");
    let piece = files_under(&repo.root()).into_iter().find(is_piece).unwrap();
    fs::rename(&piece, piece.with_file_name(".nfs000000000123")).unwrap();
    assert!(writer.append(SEGMENT, 6, b"three").unwrap_err().message().contains("removed while in use"));
}
