//! The streamed tail: what crashes, damage and a second writer leave of it, and what a restore makes of that.

use std::fs;
use std::path::{Path, PathBuf};

use pgreel_repo::wal::TailWriter;
use pgreel_repo::{Identity, MasterKey, Repository, SystemId};
use pgreel_testkit::process::Signal;
use pgreel_testkit::{Builder, Cluster, Receiver, TempDir, newest, scratch};
use pgreel_wal::{Lsn, Major, Segment, SegmentSize, Timeline};

use crate::support::{Repo, files_under, flip, mark, marks, options};

pub fn small_server() -> Builder {
    Cluster::builder(&newest()).segment_size_mb(1).set("max_slot_wal_keep_size", "1GB")
}

pub fn name_of_current_segment(server: &Cluster) -> String {
    server.sql("select pg_walfile_name(pg_current_wal_flush_lsn())")
}

/// The files of a segment's tail, by offset.
pub fn pieces(repo: &Repo, name: &str) -> Vec<PathBuf> {
    pieces_under(&repo.root(), name)
}

fn pieces_under(root: &Path, name: &str) -> Vec<PathBuf> {
    let mut files = files_under(root);
    files.retain(|path| path.to_str().unwrap().contains(&format!("/tail/{name}")));
    files.sort();
    files
}

/// The length of a piece without the zeros that wait for more.
fn written(piece: &Path) -> isize {
    fs::read(piece).unwrap().iter().rposition(|&byte| byte != 0).unwrap() as isize + 1
}

/// A repository that no server writes to, since a tail takes any bytes.
struct Tails {
    cluster: pgreel_repo::Cluster,
    dir: TempDir,
}

const SEGMENT: Segment = Segment { timeline: Timeline(1), number: 0 };

impl Tails {
    fn new(megabytes: u64, encrypted: bool) -> Tails {
        let dir = scratch();
        let encryption = encrypted.then(|| (MasterKey::generate(), "passphrase"));
        let repository = Repository::init(&options(dir.path()), encryption).unwrap();
        let segment_size = SegmentSize::new(megabytes << 20).unwrap();
        let identity = Identity { system_id: SystemId(1), major: Major::V18, segment_size };
        Tails { cluster: repository.admit(identity).unwrap(), dir }
    }

    /// A new writer that has written these batches.
    fn write(&self, offset: usize, batches: &[&[u8]]) -> TailWriter {
        let mut writer = self.cluster.tail_writer();
        batches.iter().fold(offset, |offset, batch| {
            writer.append(SEGMENT, offset, batch).unwrap();
            offset + batch.len()
        });
        writer
    }

    fn pieces(&self) -> Vec<PathBuf> {
        pieces_under(self.dir.path(), "0")
    }

    /// How far the tail is sound, and whether more was written.
    fn state(&self) -> (u64, bool) {
        let tail = self.cluster.open_tail(SEGMENT).unwrap().unwrap();
        assert_eq!(self.cluster.open_unfinished(SEGMENT).unwrap().unwrap().damage, tail.damage());
        (tail.end().0, tail.damage().is_some())
    }

    fn assert_holds(&self, expected: &[u8]) {
        let mut padded = expected.to_vec();
        padded.resize(self.cluster.segment_size().bytes() as usize, 0);
        let unfinished = self.cluster.open_unfinished(SEGMENT).unwrap().unwrap();
        assert!(unfinished.damage.is_none() && content(&unfinished.file) == padded);
    }
}

fn content(file: &pgreel_repo::wal::StoredFile) -> Vec<u8> {
    let mut content = Vec::new();
    file.for_each_frame(|frame| {
        content.extend_from_slice(frame);
        Ok::<(), pgreel_base::Error>(())
    })
    .unwrap();
    content
}

#[test]
fn only_the_last_append_may_be_torn() {
    for encrypted in [false, true] {
        let tails = Tails::new(1, encrypted);
        let mut writer = tails.write(0, &[b"first", b"second"]);
        let piece = tails.pieces().remove(0);
        let before_last = written(&piece);
        writer.append(SEGMENT, 11, b"third\0\0\0").unwrap();
        assert_eq!(fs::read(&piece).unwrap().windows(6).any(|bytes| bytes == b"second"), !encrypted);
        // A tag may end in a zero, so the byte at the boundary can be either entry's.
        let after_last = written(&piece);
        for offset in
            (0..after_last).step_by(3).filter(|offset| !(before_last..before_last + 2).contains(offset))
        {
            flip(&piece, offset);
            let (end, damaged) = tails.state();
            assert_eq!((damaged, end == 11), (offset < before_last, offset >= before_last), "at {offset}");
            flip(&piece, offset);
        }
        tails.assert_holds(b"firstsecondthird");

        writer.settle().unwrap();
        flip(&piece, after_last - 1);
        assert_eq!(tails.state(), (11, true));
        // Streaming it again mends it.
        tails.write(11, &[b"third\0\0\0", b"fourth"]);
        tails.assert_holds(b"firstsecondthird\0\0\0fourth");

        fs::rename(&piece, piece.with_file_name("000000010000000000000000-00000000-another")).unwrap();
        assert_eq!(tails.state(), (0, true));
    }
}

#[test]
fn two_writers_join_their_wal_only_where_it_is_the_same() {
    let tails = Tails::new(1, false);
    let (mut one, mut other) = (tails.write(0, &[b"abc"]), tails.write(0, &[b"ab", b"cdef"]));
    one.append(SEGMENT, 3, b"defgh").unwrap();
    tails.assert_holds(b"abcdefgh");
    other.append(SEGMENT, 6, b"gXij").unwrap();
    assert_eq!(tails.state(), (7, true));

    tails.cluster.delete_tail(&tails.cluster.tails().unwrap()[0]).unwrap();
    assert_eq!(tails.cluster.tails().unwrap(), []);
    assert!(one.append(SEGMENT, 8, b"lost").is_err(), "a write to a deleted file is not durable");

    // Nothing more is written to a finished segment, whose tail is about to go.
    let mut writer = tails.write(0, &[b"a", &vec![0; (1 << 20) - 1]]);
    tails.cluster.delete_tail(&tails.cluster.tails().unwrap()[0]).unwrap();
    writer.settle().unwrap();
}

#[test]
fn a_large_segment_is_streamed_and_read_frame_by_frame() {
    let tails = Tails::new(32, false);
    let batch = (1..=251).collect::<Vec<u8>>().repeat(12_000);
    let (wal, zeros) = (batch.repeat(6), vec![0; (32 << 20) - 6 * batch.len()]);
    let mut writer = tails.write(0, &[batch.as_slice(); 6]);
    tails.assert_holds(&wal);
    let opened = tails.cluster.open_unfinished(SEGMENT).unwrap().unwrap().file;
    writer.append(SEGMENT, wal.len(), &zeros).unwrap();
    let tail = tails.cluster.open_tail(SEGMENT).unwrap().unwrap();
    assert_eq!((tail.is_complete(), tail.end()), (true, Lsn(32 << 20)));

    // A reader is not left without its later frames when the whole segment takes the tail's place.
    let whole = [wal, zeros].concat();
    let name = tails.cluster.name_of(SEGMENT);
    tails.cluster.prepare(name, 32 << 20, &mut whole.as_slice()).unwrap().commit().unwrap();
    tails.cluster.delete_tail(tail.listed()).unwrap();
    assert!(content(&opened) == whole);
}

/// Turns an archived segment back into the tail that a receiver which died in time would have left, of `len` bytes.
fn unarchive(repo: &Repo, name: &str, len: usize) {
    let cluster = repo.stored_cluster();
    let segment = cluster.segment(pgreel_wal::SegmentName::parse(name).unwrap()).unwrap();
    let wal = content(&cluster.open_segment(segment).unwrap());
    cluster.tail_writer().append(segment, 0, &wal[..len]).unwrap();
    fs::remove_file(repo.object(name)).unwrap();
}

#[test]
fn a_restore_leads_through_tails_in_a_row_and_stops_at_a_damaged_one() {
    let (repo, mut server) = (Repo::new(), small_server().start());
    let mut receiver = Receiver::attach(&repo.pgreel, &server);
    repo.backup(&server, &[]);
    mark(&server, 1);
    let first = server.switch_wal();
    mark(&server, 2);
    server.sql("checkpoint");
    let second = name_of_current_segment(&server);
    server.sql("create table t as select g, md5(g::text) from generate_series(1, 12000) g");
    mark(&server, 3);
    receiver.catch_up_with(&server);
    let last = name_of_current_segment(&server);
    let before_last_commit = written(pieces(&repo, &last).last().unwrap());
    mark(&server, 4);
    receiver.catch_up_with(&server);
    receiver.stop(Signal::SIGTERM);
    assert!(last > second);
    unarchive(&repo, &first, 1 << 20);
    unarchive(&repo, &second, 1 << 20);

    let (mut copy, report) = repo.restore(&newest(), &[]);
    assert!(report["native_wal_bytes"].as_u64().unwrap() > 1 << 20, "{report}");
    copy.recover();
    assert_eq!(marks(&copy), "1,2,3,4");
    let status = || repo.pgreel.run(["status", "--json"]).json()["clusters"][0].take();
    let sound = status();
    assert_eq!(sound["healthy"], true, "{sound}");
    assert_eq!(sound["timelines"][0]["unfinished_segment"], last.as_str());
    assert_eq!(sound["timelines"][0]["windows"][0]["end_lsn"], report["stop_lsn"]);

    // An empty entry of 36 bytes may come first.
    flip(pieces(&repo, &last).last().unwrap(), before_last_commit + 60);
    assert_eq!(status()["damage"][0]["segment"], last.as_str());
    repo.pgreel.run(["restore", &repo.fresh_directory()]).code(1).stderr_has("a hole in its streamed tail");
    assert_eq!(marks(&repo.recover(&newest(), &["--stop-at-gap", "--replay", "postgres"])), "1,2,3");

    // The next receiver archives the finished segments, and mends the last.
    let receiver = Receiver::attach(&repo.pgreel, &server);
    server.stop();
    assert!(receiver.stop(Signal::SIGTERM).contains("streamed again"));
    for name in [first, second] {
        assert!(repo.object(&name).exists() && pieces(&repo, &name).is_empty());
    }
    repo.pgreel.run(["restore", &repo.fresh_directory(), "--dry-run"]).success();
}

/// Guards against a restore that takes a `.partial` file where it has more of the same segment.
#[test]
fn the_longest_copy_of_a_segment_is_restored() {
    let (repo, mut server) = (Repo::new(), small_server().start());
    let mut receiver = Receiver::attach(&repo.pgreel, &server);
    repo.backup(&server, &[]);
    mark(&server, 1);
    let name = name_of_current_segment(&server);
    let push = |server: &Cluster, as_name: &str| {
        fs::copy(server.wal_dir().join(&name), repo.path(as_name)).unwrap();
        repo.pgreel.run(["wal", "push", &repo.path(as_name)]).success();
    };
    let plan = || repo.pgreel.json(["restore", &repo.fresh_directory(), "--dry-run"]);
    let reach = || plan()["stop_lsn"].as_str().unwrap().parse::<Lsn>().unwrap();
    let commit = |server: &Cluster, value| {
        mark(server, value);
        server.sql("select pg_current_wal_flush_lsn()").parse::<Lsn>().unwrap()
    };
    push(&server, &format!("{name}.partial"));
    let streamed = commit(&server, 2);
    receiver.catch_up_with(&server);
    receiver.stop(Signal::SIGTERM);
    assert!(reach() >= streamed);
    let partial = commit(&server, 3);
    assert!(reach() < partial);
    push(&server, &format!("{name}.partial"));
    assert!(reach() >= partial);

    // A new timeline counts only once its tail is past the WAL that it copied from its parent.
    mark(&server, 4);
    let mut receiver = Receiver::attach(&repo.pgreel, &server);
    server.switch_timeline();
    mark(&server, 5);
    let forked = server.switch_wal();
    receiver.catch_up_with(&server);
    receiver.stop(Signal::SIGTERM);
    assert_eq!(marks(&repo.recover(&newest(), &[])), "1,2,3,4,5");
    pieces(&repo, "00000002").iter().for_each(|piece| fs::remove_file(piece).unwrap());
    unarchive(&repo, &forked, 8192);
    assert_eq!(plan()["timeline"], 1);
}

#[test]
fn a_cloned_primary_is_refused_before_it_is_confirmed_anything() {
    let (repo, mut server) = (Repo::new(), small_server().start());
    Receiver::attach(&repo.pgreel, &server).stop(Signal::SIGTERM);
    server.stop();
    let mut clone = Cluster::builder(&newest()).copy_of(server.data_dir());
    server.start();
    clone.start();
    mark(&server, 1);
    mark(&clone, 2);
    Receiver::attach(&repo.pgreel, &server).stop(Signal::SIGTERM);

    let stored = || pieces(&repo, "0").iter().map(|piece| fs::read(piece).unwrap()).collect::<Vec<_>>();
    let before = stored();
    let log = Receiver::start(&repo.pgreel.server(&clone), &["--synchronous"]).exits_with(1);
    assert!(log.contains("differs from the one in the repository"), "{log}");
    assert!(stored() == before);

    // The repository ends with a whole segment, and the clone has written past it.
    let mut receiver = Receiver::attach(&repo.pgreel, &server);
    let last = server.switch_wal();
    receiver.catch_up_with(&server);
    receiver.stop(Signal::SIGTERM);
    pieces(&repo, "0").iter().for_each(|piece| fs::remove_file(piece).unwrap());
    mark(&clone, 3);
    assert_eq!(clone.switch_wal(), last);
    mark(&clone, 4);
    let refusal = || Receiver::start(&repo.pgreel.server(&clone), &["--synchronous"]).exits_with(1);
    assert!(refusal().contains("differs from the one in the repository"));

    // Once a server has removed that segment, only the link to it is left to check.
    for server in [&clone, &server] {
        server.set("wal_keep_size", 0);
        server.reload();
        server.wait_until("not (select active from pg_replication_slots)");
        server.sql("select pg_drop_replication_slot('pgreel'); checkpoint");
        assert!(!server.wal_dir().join(&last).exists());
    }
    let log = refusal();
    assert!(log.contains("does not go on from") && stored().is_empty(), "{log}");
    let log = Receiver::attach(&repo.pgreel, &server).stop(Signal::SIGTERM);
    assert!(!log.contains("warning") && !stored().is_empty(), "{log}");
}
