//! The manual's own commands.

use pgreel_testkit::process::{self, Signal};
use pgreel_testkit::{Cluster, Run, command, newest, wait_until};

use crate::support::{Repo, mark};

const GUIDE: &str =
    concat!(include_str!("../../../../docs/setup.md"), include_str!("../../../../docs/backups.md"));

/// Stops the server that `pg_ctl` started in a directory.
struct Started(String);

impl Drop for Started {
    fn drop(&mut self) {
        let file = std::fs::read_to_string(format!("{}/postmaster.pid", self.0)).unwrap_or_default();
        if let Some(pid) = file.lines().next().and_then(|line| line.parse().ok()) {
            process::signal(pid, Signal::SIGQUIT);
            wait_until("the server exits", || !process::is_running(pid));
        }
    }
}

#[test]
fn the_commands_of_the_setup_and_backup_pages_work_in_order() {
    let (repo, postgres) = (Repo::new(), newest());
    let builder = Cluster::builder(&postgres).segment_size_mb(1).set("listen_addresses", "");
    let mut server = builder.set("unix_socket_directories", repo.path("")).start();
    mark(&server, 1);
    let path =
        std::env::join_paths([repo.pgreel.path().parent().unwrap(), postgres.bindir(), "/bin".as_ref()])
            .unwrap();
    let run = |line: &str, server: &Cluster| {
        let mut shell = command("/bin/sh");
        shell
            .envs(server.client_env())
            .env("PATH", &path)
            .env("PGREEL_REPO", repo.path("guide"))
            .env("TMPDIR", repo.path(""));
        shell.current_dir(repo.path("")).args(["-c", line]).succeed()
    };

    let _copy = Started(repo.path("restored"));
    let blocks = GUIDE.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let lines: Vec<&str> = blocks.flat_map(str::lines).collect();
    assert!(lines.len() >= 14);
    for line in lines {
        // The test kit owns this server's process.
        if line.starts_with("pg_ctl restart") { server.restart() } else { drop(run(line, &server)) }
    }
    assert_eq!(run(r#"psql -AtX -h "$PWD" -p 5433 -c "table mark""#, &server).trim(), "1");
}
