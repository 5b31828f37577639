//! `wal push`, `wal pack` and `wal unpack`.

use std::fs;
use std::process::Stdio;

use pgreel_wal::Rmgr;
use pgreel_wal::typed::xlog;
use pgreel_wal::write::NewRecord;

use crate::crafted::{Crafted, MB};
use crate::support::{Repo, files_under, flip};

#[test]
fn every_kind_of_file_comes_back_exactly() {
    let repo = Repo::new();
    let wal = Crafted::full(&repo, 7, 0, 3);
    let mut paths = wal.paths.clone();
    let partial = fs::read(&wal.paths[2]).unwrap();
    for (name, content) in [
        ("00000002.history".to_owned(), &b"1\t0/300028\tno recovery target specified\n"[..]),
        (format!("{}.00000028.backup", wal.names[0]), b"START WAL LOCATION: 0/100028\n"),
        (format!("{}.partial", wal.names[2]), &partial),
    ] {
        paths.push(repo.path(&name));
        fs::write(repo.path(&name), content).unwrap();
    }
    for outcome in ["stored", "already_stored"] {
        let report = repo.push(&paths).success().json();
        let files = report["files"].as_array().unwrap();
        assert!(
            files.len() == 6
                && files.iter().all(|file| file["outcome"] == outcome && file["damage"].is_null()),
            "{report}"
        );
    }
    for path in &paths {
        assert!(repo.fetch(path.rsplit('/').next().unwrap()) == fs::read(path).unwrap(), "{path}");
    }

    // Two promotions can leave different files of this one name, and both are kept.
    flip(&paths[5], -1);
    assert_eq!(repo.push(&paths[5..]).success().json()["files"][0]["outcome"], "stored");
    assert_eq!(
        files_under(&repo.root()).iter().filter(|path| path.parent().unwrap().ends_with("partial")).count(),
        2
    );
}

#[test]
fn what_is_not_a_wal_file_is_refused() {
    let repo = Repo::new();
    let wal = Crafted::full(&repo, 7, 0, 2);
    let content = fs::read(&wal.paths[0]).unwrap();
    for (name, content, reason) in [
        ("notes.txt", &content[..], "name of a WAL file"),
        (&wal.names[0], &content[..MB - 1], "not the size of a WAL segment"),
        (&wal.names[0], &[], "not the size of a WAL segment"),
        (&wal.names[0], &content.repeat(2), "its first page says"),
        (&wal.names[1], &content, "does not belong under that name"),
    ] {
        fs::write(repo.path(name), content).unwrap();
        repo.push(&[repo.path(name)]).code(1).stderr_has(reason);
    }
    repo.push(&[repo.path("000000010000000000000099")]).code(1).stderr_has("cannot read");
    repo.pgreel.run(["wal", "push", "--no-such-flag"]).code(1);
    assert_eq!(files_under(&repo.root()).len(), 1, "only the marker");
}

#[test]
fn of_two_contents_under_one_name_the_first_stays() {
    let repo = Repo::new();
    let rivals = [1, 2].map(|seed| Crafted::full(&repo, 7, seed, 6));
    for index in 0..6 {
        let start = |wal: &Crafted| {
            repo.pgreel
                .command()
                .args(["wal", "push", &wal.paths[index]])
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        };
        let outputs = rivals.each_ref().map(start).map(|child| child.wait_with_output().unwrap());
        let winner = outputs.iter().position(|output| output.status.success()).expect("one wins");
        let complaint = String::from_utf8_lossy(&outputs[1 - winner].stderr);
        assert_eq!(outputs[1 - winner].status.code(), Some(1));
        assert!(
            complaint.contains("different content") && complaint.contains("first differ at 0/"),
            "{complaint}"
        );
        assert!(repo.fetch(&rivals[0].names[index]) == fs::read(&rivals[winner].paths[index]).unwrap());
        repo.push(&rivals[winner].paths[index..=index]).success();
        if index == 0 {
            repo.push(&["--repair", &rivals[1 - winner].paths[0]]).code(1).stderr_has("different content");
        }
    }
}

#[test]
fn a_damaged_segment_is_stored_marked_and_can_be_repaired() {
    let repo = Repo::new();
    let wal = Crafted::full(&repo, 7, 0, 4);
    let sound = [1, 2].map(|index| fs::read(&wal.paths[index]).unwrap());
    // One flip lies in the middle of a segment, and one in a record that only ends in the next.
    flip(&wal.paths[1], 500_000);
    flip(&wal.paths[2], -3);
    for (index, damaged) in [false, true, false, true].into_iter().enumerate() {
        let pushed = repo.push(&wal.paths[index..=index]).success();
        assert_eq!(pushed.stderr.contains("wrong CRC at 0/"), damaged, "{index}: {}", pushed.stderr);
        assert!(repo.fetch(&wal.names[index]) == fs::read(&wal.paths[index]).unwrap());
    }
    let status = || repo.pgreel.run(["status"]).stdout;
    assert!(status().contains("wrong CRC") && status().contains(&wal.names[1]), "{}", status());

    for (path, content) in wal.paths[1..].iter().zip(&sound) {
        fs::write(path, content).unwrap();
        repo.push(&[path]).code(1).stderr_has("--repair");
        assert_eq!(repo.push(&["--repair", path]).success().json()["files"][0]["outcome"], "repaired");
    }
    assert!(repo.fetch(&wal.names[1]) == sound[0]);
    assert!(!status().contains("wrong CRC"), "{}", status());

    flip(repo.object(&wal.names[0]), -40);
    repo.push(&wal.paths[..1]).code(1).stderr_has("cannot be read back");
    repo.push(&["--repair", &wal.paths[0]]).success();
    assert!(repo.fetch(&wal.names[0]) == fs::read(&wal.paths[0]).unwrap());
    assert_eq!(
        files_under(&repo.root())
            .iter()
            .filter(|path| path.parent().unwrap().ends_with("superseded"))
            .count(),
        3
    );
}

#[test]
fn a_record_that_spans_whole_segments_is_checked_too() {
    for damaged in [false, true] {
        let repo = Repo::new();
        let wal = Crafted::write(&repo, "wal", 7, MB, |writer| {
            writer.append(&NewRecord::new(Rmgr::LOGICAL_MESSAGE, 0).main_data(&vec![5; 3 * MB])).unwrap();
            writer.switch().unwrap();
        });
        if damaged {
            flip(&wal.paths[1], 100_000);
        }
        let warnings: Vec<bool> = wal
            .paths
            .iter()
            .map(|path| repo.push(&[path]).success().stderr.contains("wrong CRC at 0/100028"))
            .collect();
        assert_eq!(warnings, [false, false, false, damaged]);
    }
}

#[test]
fn a_switch_that_straddles_an_edge_is_no_damage() {
    let repo = Repo::new();
    let wal = Crafted::write(&repo, "wal", 7, MB, |writer| {
        // Records of 24 and 32 bytes reach any position.
        while let left @ 9.. = 2 * MB as u64 - writer.next_lsn().0 {
            let data: &[u8] = if left % 24 == 8 { &[] } else { &[1; 6] };
            writer.append(&NewRecord::new(Rmgr::XLOG, xlog::NOOP).main_data(data)).unwrap();
        }
        assert_eq!(writer.switch().unwrap().0, 2 * MB as u64 - 8);
        writer.append(&NewRecord::new(Rmgr::XLOG, xlog::NOOP)).unwrap();
        writer.switch().unwrap();
    });
    assert_eq!((wal.paths.len(), repo.push(&wal.paths).success().stderr.as_str()), (3, ""));
}

#[test]
fn a_packed_file_of_any_kind_unpacks_exactly_or_not_at_all() {
    let repo = Repo::new();
    let wal = Crafted::write(&repo, "wal", 7, 32 * MB, |writer| {
        writer.append(&NewRecord::new(Rmgr::LOGICAL_MESSAGE, 0).main_data(&vec![5; 17 * MB])).unwrap();
    });
    let (packed, unpacked) = (repo.path("packed"), repo.path("unpacked"));
    fs::write(repo.path("empty"), "").unwrap();
    fs::write(repo.path("text"), "not WAL").unwrap();
    for input in [&repo.path("empty"), &repo.path("text"), &wal.paths[0]] {
        repo.pgreel.run(["wal", "pack", input, &packed]).success();
        repo.pgreel.run(["wal", "unpack", &packed, &unpacked]).success();
        assert!(fs::read(&unpacked).unwrap() == fs::read(input).unwrap());
        fs::remove_file(&unpacked).unwrap();
    }
    let whole = fs::read(&packed).unwrap();
    let second_frame = whole.windows(6).rposition(|window| window == b"PGREEL").unwrap();
    for broken in
        [&whole[..second_frame], &whole[..whole.len() - 1], &whole[second_frame..], &whole.repeat(2), b"junk"]
    {
        fs::write(&packed, broken).unwrap();
        repo.pgreel.run(["wal", "unpack", &packed, &unpacked]).code(1);
        assert!(!fs::exists(&unpacked).unwrap());
    }
}
