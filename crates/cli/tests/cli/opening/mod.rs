//! `open`: a server on the past.

mod endings;
mod failures;
mod index;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use pgreel_bench::oracle::pasts;
use pgreel_testkit::{Cluster, Opened, Pgreel, Postgres, Run, newest, newest_with, test_each_major};

use crate::support::{Repo, binary, files_under};

const TOTAL: &str = "select count(*), sum(amount) from orders";

/// A repository whose table `orders` was filled, backed up, half changed, and then dropped.
struct Shop {
    repo: Repo,
    postgres: Postgres,
    server: Cluster,
    /// Its scratch directories are made in [`Shop::temporary`].
    pgreel: Pgreel,
    /// The transaction that dropped the table.
    dropper: String,
}

impl Shop {
    /// What [`TOTAL`] gives just before the drop.
    const LAST_TOTAL: &str = "20000|30000";

    fn new() -> Shop {
        Shop::on(newest())
    }

    fn on(postgres: Postgres) -> Shop {
        let repo = Repo::new();
        let server = repo.archiving(&postgres).checksums(false).set("timezone", "Asia/Tokyo").start();
        let server = Shop::fill(server, &repo.pgreel);
        let dropper = server.sql("begin; drop table orders; select pg_current_xact_id(); commit");
        server.archive_now();
        fs::create_dir(repo.path("t")).unwrap();
        let pgreel = repo.pgreel.env("PGREEL_BINDIR", postgres.bindir()).env("TMPDIR", repo.path("t"));
        Shop { repo, postgres, server, pgreel, dropper }
    }

    fn fill(server: Cluster, pgreel: &Pgreel) -> Cluster {
        server.sql(
            "create table orders (id int primary key, amount int, note text) with (autovacuum_enabled = off);
             insert into orders select n, 1, repeat(md5(n::text), 8) from generate_series(1, 20000) n",
        );
        pgreel.server(&server).run(["backup"]).success();
        server.sql("update orders set amount = 2 where id > 10000");
        server
    }

    fn target(&self) -> [&str; 3] {
        ["--xid", &self.dropper, "--exclusive"]
    }

    fn serve(&self, more: &[&str]) -> Opened {
        Opened::start(&self.pgreel, &self.postgres, &[&self.target(), more].concat())
    }

    /// `pgreel open` just before the drop, with some more words.
    fn open(&self, more: &[&str]) -> std::process::Command {
        let mut command = self.pgreel.command();
        command.arg("open").args(self.target()).args(more);
        command
    }

    fn total(&self) -> pgreel_testkit::Outcome {
        self.open(&["--", "psql", "-AtXc", TOTAL]).outcome()
    }

    /// The repository's objects in a folder of the cluster, in the order of their names.
    fn objects(&self, folder: &str) -> Vec<PathBuf> {
        let mut found = files_under(&self.repo.root());
        found.retain(|path| {
            path.strip_prefix(self.repo.root()).unwrap().iter().nth(2) == Some(folder.as_ref())
        });
        found.sort();
        found
    }

    fn temporary(&self) -> Vec<String> {
        pgreel_testkit::file_names(self.repo.path("t").as_ref())
    }
}

test_each_major!(every_page_equals_that_of_a_sealed_restore);

fn every_page_equals_that_of_a_sealed_restore(postgres: &Postgres) {
    let corpus = [pasts::corpora(postgres.major()).swap_remove(postgres.major() as usize % 5)];
    let tally = pasts::check(&binary(), postgres, &corpus, 2, postgres.major().into());
    let tally = tally.unwrap_or_else(|error| panic!("{error:#}"));
    assert!(tally.targets == 2 && tally.pages > 4000 && tally.indexes > 0, "{tally:?}");
}

#[test]
fn it_runs_psql_or_a_command_and_exits_with_its_status() {
    let Some(shop) = newest_with("pg_dump").map(Shop::on) else { return };
    let psql = shop.open(&[]).input(format!("\\t\n\\a\n{TOTAL}; show timezone")).succeed();
    assert!(psql.ends_with(&format!("{}\nAsia/Tokyo", Shop::LAST_TOTAL)), "{psql}");
    shop.pgreel.run(["open", "--", "psql", "-c", TOTAL]).code(1).stderr_has("\"orders\" does not exist");

    // The way to the live server must not reach the command.
    let mut shell = shop.open(&["--", "sh", "-c", "pg_dump -t orders | grep -c '^[0-9]'; exit 7"]);
    shell.envs(shop.server.client_env()).env("PGTARGETSESSIONATTRS", "read-write");
    shell.outcome().code(7).stdout_has("20000");
    shop.open(&["--backup", "latest", "--", "psql", "-Atc", TOTAL]).outcome().stdout_has(Shop::LAST_TOTAL);
    shop.open(&["--", "sh", "-c", "kill -9 $$"]).outcome().code(137);

    shop.open(&["--", "psql -c 'table orders'"]).outcome().code(1).stderr_has("argument of its own");
    shop.open(&["--database", "shop"]).outcome().code(1).stderr_has("There are: postgres, template1.");
    shop.open(&["--set", "work_mem=lots"]).outcome().code(1).stderr_has("\"work_mem\": \"lots\"");
    assert_eq!((shop.temporary(), shop.objects("leases")), (vec![], vec![]));
}

#[test]
fn the_server_is_private_inert_and_stays_within_its_cache() {
    let shop = Shop::new();
    let stored = files_under(&shop.repo.root()).len();
    let opened = shop.serve(&["--cache=1MB", "--memory=32MB", "--set", "listen_addresses=127.0.0.1"]);
    assert_eq!(fs::metadata(opened.socket_directory()).unwrap().mode() & 0o777, 0o700);
    assert_eq!(opened.sql("show listen_addresses; show archive_mode; show max_worker_processes"), "\noff\n0");
    for (statement, error) in [
        ("delete from orders", "read-only transaction"),
        ("select pg_promote()", "could not create file"),
        ("select pg_read_binary_file(pg_relation_filepath('orders'))", "Permission denied"),
    ] {
        opened.psql().input(statement).outcome().code(3).stderr_has(error);
    }

    // Without checksums a scan sets hint bits, which must not fill the placeholders.
    assert_eq!(opened.sql(&format!("{TOTAL}; checkpoint; {TOTAL}")), [Shop::LAST_TOTAL; 2].join("\n"));
    let file =
        opened.sql("select current_setting('data_directory') || '/' || pg_relation_filepath('orders')");
    let placeholder = fs::metadata(file).unwrap();
    assert!(placeholder.len() > 8 << 20 && placeholder.blocks() == 0, "{placeholder:?}");
    let descriptors = fs::read_dir(format!("/proc/{}/fd", opened.pid())).unwrap();
    let files = descriptors.filter_map(|entry| fs::metadata(entry.ok()?.path()).ok());
    assert_eq!(files.filter(|file| file.nlink() == 0).map(|file| file.len()).max(), Some(1 << 20));
    opened.close();
    assert_eq!(files_under(&shop.repo.root()).len(), stored);
}

#[test]
fn no_rule_of_the_original_keeps_the_user_out() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).checksums(true).start();
    let space = repo.path("space");
    fs::create_dir(&space).unwrap();
    server
        .sql(format!("create tablespace far location '{space}'; create database \"läden 1\" tablespace far"));
    server.sql_in("läden 1", "create table t as select 41 as n");
    repo.backup(&server, &[]);
    server.sql_in("läden 1", "update t set n = 42");
    let first = server.sql("select current_user");
    // A locale that this host lacks, as after a move to another.
    fs::write(server.data_dir().join("postgresql.auto.conf"), "lc_time = 'xx_XX'\ndatestyle = 'German'")
        .unwrap();
    repo.backup(&server, &[]);
    server.sql(format!(
        "create role \"o'brien\" superuser login; alter database \"läden 1\" set statement_timeout = 1;
         alter database \"läden 1\" allow_connections false; alter role {first} nologin;
         select pg_create_restore_point('closed'); drop database \"läden 1\"; alter role {first} login"
    ));
    server.archive_now();

    let query = "select current_user, n, date '2026-03-14' from t, pg_sleep(0.01)";
    let open = ["open", "--name=closed", "--database=läden 1", "--", "psql", "-AtXc", query];
    let pgreel = repo.pgreel.env("PGREEL_BINDIR", postgres.bindir()).env("TMPDIR", repo.path(""));
    assert_eq!(pgreel.command().args(open).succeed(), "o'brien|42|14.03.2026");
    assert!(files_under(Path::new(&space)).is_empty());
}

#[test]
fn the_commands_of_the_page_work() {
    const PAGE: &str = include_str!("../../../../../docs/open.md");
    let Some(shop) = newest_with("pg_dump").map(Shop::on) else { return };
    let path = [shop.pgreel.path().parent().unwrap(), "/usr/bin".as_ref(), "/bin".as_ref()];
    let blocks = PAGE.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let lines: Vec<&str> = blocks.flat_map(str::lines).collect();
    assert!(lines.len() >= 3);
    for line in lines {
        let mut shell = pgreel_testkit::command("/bin/sh");
        shell.envs(shop.pgreel.command().get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell.env("PATH", std::env::join_paths(path).unwrap()).current_dir(shop.repo.path(""));
        shell.args(["-c", &line.replace("7421", &shop.dropper).replace("--idle 8h", "--idle 1s")]).succeed();
    }
    assert!(fs::read_to_string(shop.repo.path("orders.sql")).unwrap().contains("\n20000\t2\t"));
}
