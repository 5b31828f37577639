//! The module in the real archiver of each major, with a shell script as its worker.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use pgreel_testkit::process::{Signal, is_running, signal};
use pgreel_testkit::{Cluster, Postgres, Shutdown, majors, wait_until};

const SLOT_MARKER: &[u8] = b"PGREEL-EXECUTABLE-SLOT:";

/// Read before the first server starts: the build directory may be out of reach after that.
static LIBRARY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let path = std::env::current_exe().unwrap().with_file_name("libpgreel_module.so");
    fs::read(path).expect("Cargo builds the module beside its tests")
});

/// Runs `test` on every major at once, since most of its time goes to the archiver's pauses between retries.
fn on_each_major(test: impl Fn(&mut Rig) + Sync) {
    LazyLock::force(&LIBRARY);
    let (majors, test) = (majors(), &test);
    std::thread::scope(|scope| {
        for postgres in &majors {
            scope.spawn(move || test(&mut Rig::new(postgres)));
        }
    });
}

struct Rig {
    cluster: Cluster,
}

impl Rig {
    /// A running server whose module has the fake worker's path in its slot.
    fn new(postgres: &Postgres) -> Self {
        let builder = Cluster::builder(postgres).segment_size_mb(1).set("archive_mode", "on");
        let mut rig = Self { cluster: builder.set("pgreel.stall_timeout", "2s").create() };
        let worker = rig.path("fake-worker");
        fs::write(&worker, include_str!("fake-worker.sh")).unwrap();
        fs::set_permissions(&worker, Permissions::from_mode(0o755)).unwrap();

        let mut library = LIBRARY.clone();
        let marker = library.windows(SLOT_MARKER.len()).position(|window| window == SLOT_MARKER).unwrap();
        let path = worker.to_str().unwrap().as_bytes();
        library[marker + SLOT_MARKER.len()..][..path.len()].copy_from_slice(path);
        fs::write(rig.path("pgreel.so"), library).unwrap();

        rig.cluster.set("archive_library", rig.path("pgreel.so").display());
        rig.set_mode("ok");
        rig.cluster.start();
        rig
    }

    fn path(&self, name: &str) -> PathBuf {
        self.cluster.dir().join(name)
    }

    fn set_mode(&self, mode: &str) {
        fs::write(self.path("next-mode"), format!("{mode}\n")).unwrap();
        fs::rename(self.path("next-mode"), self.path("mode")).unwrap();
    }

    fn lines(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.path(name)).unwrap_or_default().lines().map(String::from).collect()
    }

    /// The process id and arguments of the newest worker.
    fn worker(&self) -> (u32, String) {
        let line = self.lines("starts").pop().expect("a worker has started");
        let (pid, arguments) = line.split_once(' ').unwrap();
        (pid.parse().unwrap(), arguments.into())
    }

    fn finish_segment(&self) -> String {
        self.cluster
            .sql("select pg_create_restore_point('x') \\gset\nselect pg_walfile_name(pg_switch_wal() - 1)")
    }

    fn archive_segment(&self) -> String {
        let name = self.finish_segment();
        self.cluster.wait_until_archived(&name);
        name
    }

    /// Returns once the worker has stopped itself in the middle of a request.
    fn hang(&self) -> (String, u32) {
        self.set_mode("hang");
        let name = self.finish_segment();
        wait_until("the worker hangs", || {
            self.lines("requests").contains(&format!("hang pg_wal/{name}"))
                && status_field(self.worker().0, "State").starts_with('T')
        });
        (name, self.worker().0)
    }

    fn assert_waiting(&self, name: &str) {
        assert!(self.cluster.ready_files().iter().any(|ready| ready == name), "{name} was acknowledged");
    }
}

fn status_field(pid: u32, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap().trim().into()
}

#[test]
fn one_isolated_worker_archives_until_its_settings_change() {
    on_each_major(|rig| {
        let names = [rig.archive_segment(), rig.archive_segment()];
        assert_eq!(rig.lines("requests"), names.map(|name| format!("ok pg_wal/{name}")));
        assert_eq!(rig.lines("starts").len(), 1);
        let (first, arguments) = rig.worker();
        assert_eq!(arguments, "wal worker");

        // The C library keeps two signals above 31 to itself, and lets nobody reset them.
        for mask in ["SigBlk", "SigIgn"] {
            assert_eq!(
                u64::from_str_radix(&status_field(first, mask), 16).unwrap() & 0x7FFF_FFFF,
                0,
                "{mask}"
            );
        }
        for entry in fs::read_dir(format!("/proc/{first}/fd")).unwrap().map(Result::unwrap) {
            let is_standard = ["0", "1", "2"].iter().any(|&fd| entry.file_name() == fd);
            let target = fs::read_link(entry.path()).unwrap();
            assert!(is_standard || target == rig.path("fake-worker"), "the worker inherited {target:?}");
        }

        let shown = rig.cluster.sql(format!(
            "load '{}'; alter system set pgreel.repo = '/a repo'; alter system set pgreel.config = 'c.toml';
             show pgreel.executable; show pgreel.stall_timeout",
            rig.path("pgreel.so").display()
        ));
        assert_eq!(shown, format!("{}\n2s", rig.path("fake-worker").display()));
        rig.cluster.reload();
        rig.archive_segment();
        let (second, arguments) = rig.worker();
        assert_eq!(arguments, "--repo /a repo --config c.toml wal worker");

        // Together these take longer than the stall timeout, which must count from the last success.
        rig.set_mode("slow");
        let backlog = "select pg_create_restore_point('x'); select pg_switch_wal();".repeat(10);
        rig.cluster.sql(backlog + "create table last ()");
        rig.cluster.stop();
        assert_eq!(rig.cluster.ready_files(), [""; 0]);
        assert!(rig.lines("requests").len() >= 14);
        assert_eq!(rig.lines("clean-exits"), [first.to_string(), second.to_string()]);
        rig.cluster.assert_clean_log(&[]);
    });
}

#[test]
fn a_failing_worker_costs_a_warning_and_archiving_catches_up() {
    let failures = [
        ("error", "the disk is 100%s full", true),
        ("die", "the worker ended with exit status: 7", false),
        (
            "wrong-name",
            "the worker was killed for the garbled reply \"ok 000000010000000000000000\\n\"",
            false,
        ),
        ("two-lines", "the worker was killed for the garbled reply", false),
        ("endless", "the worker was killed for the garbled reply", false),
    ];
    on_each_major(|rig| {
        for (mode, warning, survives) in failures {
            rig.archive_segment();
            let (pid, _) = rig.worker();
            rig.set_mode(mode);
            let name = rig.finish_segment();
            rig.cluster.wait_for_log(&format!("WARNING:  pgreel could not archive {name}: {warning}"));
            rig.assert_waiting(&name);
            assert_eq!(fs::exists(format!("/proc/{pid}")).unwrap(), survives, "{mode}");
            rig.set_mode("ok");
        }
        rig.archive_segment();
        assert!(rig.cluster.log().contains("last words"));

        let (pid, _) = rig.worker();
        signal(pid, Signal::SIGKILL);
        wait_until("the idle worker is dead", || !is_running(pid));
        let name = rig.archive_segment();
        assert!(!rig.cluster.log().contains(&format!("could not archive {name}")));
        rig.cluster.assert_clean_log(&["pgreel could not archive", "pgreel is restarting", "too many times"]);
    });
}

#[test]
fn a_missing_executable_is_named_and_does_not_block_shutdown() {
    on_each_major(|rig| {
        rig.cluster.set("pgreel.executable", rig.path("absent").display());
        rig.cluster.reload();
        let name = rig.finish_segment();
        rig.cluster.wait_for_log(&format!("could not start {}: No such file", rig.path("absent").display()));
        rig.cluster.stop();
        rig.assert_waiting(&name);
        rig.cluster.assert_clean_log(&["pgreel could not archive", "too many times"]);
    });
}

#[test]
fn a_hung_worker_blocks_neither_drop_database_nor_a_reload() {
    on_each_major(|rig| {
        rig.cluster.sql("create database doomed strategy file_copy");
        rig.archive_segment();
        let (name, pid) = rig.hang();
        rig.cluster.sql("set statement_timeout = '60s'; drop database doomed");

        // A reload that changes nothing leaves the worker to finish the file.
        rig.cluster.reload();
        rig.cluster.wait_for_log("pausing to reload");
        rig.set_mode("ok");
        signal(pid, Signal::SIGCONT);
        rig.archive_segment();
        assert_eq!(rig.worker().0, pid);
        assert_eq!(rig.lines("requests").iter().filter(|request| request.ends_with(&name)).count(), 1);

        rig.hang();
        rig.set_mode("ok");
        rig.cluster.set("pgreel.repo", "elsewhere");
        rig.cluster.reload();
        rig.archive_segment();
        assert!(!is_running(pid));
        rig.cluster.assert_clean_log(&["pausing to reload"]);
    });
}

#[test]
fn a_hung_worker_blocks_no_shutdown_and_outlives_none() {
    on_each_major(|rig| {
        for mode in [Shutdown::Fast, Shutdown::Immediate] {
            let (name, pid) = rig.hang();
            rig.cluster.shut_down(mode);
            wait_until("the worker is gone", || !is_running(pid));
            rig.assert_waiting(&name);
            rig.set_mode("ok");
            rig.cluster.start();
            rig.archive_segment();
        }
        rig.cluster.wait_for_log("the server is shutting down, and the worker has archived nothing for 2s");
        rig.cluster.assert_clean_log(&["the server is shutting down", "too many times"]);

        let (name, pid) = rig.hang();
        let archiver = status_field(pid, "PPid").parse().unwrap();
        signal(rig.cluster.pid(), Signal::SIGKILL);
        rig.cluster.wait_for_exit();
        wait_until("the archiver and its worker are gone", || !is_running(archiver) && !is_running(pid));
        rig.assert_waiting(&name);

        // Starting again also frees the shared memory that the killed postmaster left behind.
        rig.set_mode("ok");
        wait_until("the server starts again", || rig.cluster.try_start());
        rig.cluster.wait_until_archived(&name);
    });
}

#[test]
fn a_hung_worker_is_logged_and_replaced_by_one_with_more_time() {
    on_each_major(|rig| {
        rig.archive_segment();
        let (first, _) = rig.worker();
        rig.cluster.set("pgreel.worker_timeout", "200ms");
        rig.cluster.reload();
        rig.set_mode("sleep");
        let name = rig.finish_segment();
        let warning = format!("WARNING:  pgreel could not archive {name}: the worker gave no answer for");
        rig.cluster.wait_for_log(&format!("{warning} 400ms"));
        assert!(rig.cluster.log().contains(&format!("{warning} 200ms")) && !is_running(first));
        rig.assert_waiting(&name);

        // This takes longer than the setting allows. A new segment wakes an archiver that has given up for a while.
        rig.set_mode("slow");
        wait_until("the file is archived", || {
            rig.finish_segment();
            std::thread::sleep(std::time::Duration::from_millis(100));
            !rig.cluster.ready_files().contains(&name)
        });
        rig.cluster.assert_clean_log(&["gave no answer", "too many times"]);
    });
}
