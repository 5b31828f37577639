//! WAL that `restore --delta` has set aside goes once the archive has it, and no sooner.

use std::fs;
use std::path::PathBuf;

use pgreel_testkit::{Cluster, Shutdown, file_names, newest};

use crate::support::{Repo, files_under, flip, mark, marks};

fn set_aside(server: &Cluster) -> Vec<PathBuf> {
    let names = file_names(&server.wal_dir()).into_iter().filter(|name| name.starts_with("set-aside-"));
    names.map(|name| server.wal_dir().join(name)).collect()
}

#[test]
fn a_clean_stop_leaves_nothing_to_set_aside() {
    let repo = Repo::new();
    let mut server = repo.archiving(&newest()).start();
    repo.backup(&server, &[]);
    mark(&server, 1);
    server.stop();
    repo.pgreel.run(["restore", server.data_dir().to_str().unwrap(), "--delta", "--archive"]).success();
    assert_eq!(set_aside(&server), Vec::<PathBuf>::new());
    server.recover();
    assert_eq!(marks(&server), "1");
}

#[test]
fn it_goes_once_its_content_is_read_back_from_the_archive() {
    let repo = Repo::new();
    let mut server = repo.archiving(&newest()).start();
    let data = server.data_dir().to_str().unwrap().to_owned();
    let restore = || repo.pgreel.json(["restore", &data, "--delta", "--replay", "postgres"]);
    repo.backup(&server, &[]);
    mark(&server, 1);
    server.shut_down(Shutdown::Immediate);
    restore();
    restore();
    let [folder] = set_aside(&server).try_into().unwrap();
    let files = files_under(&folder);
    repo.push(&files.iter().map(|path| path.to_str().unwrap()).collect::<Vec<_>>()).success();

    // The archive has a file of that name, but not this one.
    flip(&files[0], 100);
    restore();
    flip(&files[0], 100);
    fs::write(folder.join("notes.txt"), "").unwrap();
    restore();
    fs::remove_file(folder.join("notes.txt")).unwrap();
    assert!(files.iter().all(|file| file.exists()));

    pgreel_testkit::copy_tree(&folder, repo.path("kept").as_ref());
    let changes = repo.pgreel.json(["restore", &data, "--delta", "--archive"])["changes"].to_string();
    assert!(changes.contains(folder.to_str().unwrap()) && set_aside(&server).is_empty(), "{changes}");
    server.recover();
    assert_eq!(marks(&server), "1");

    for source in [&[][..], &["--pgdata", &data]] {
        pgreel_testkit::copy_tree(repo.path("kept").as_ref(), &folder);
        repo.backup(&server, source);
        assert!(!folder.exists(), "{source:?}");
    }
}
