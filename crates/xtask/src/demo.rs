//! The main job, from an empty directory to rows that are back.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use pgreel_testkit::{Cluster, Pgreel, Postgres, Run, all_majors, command, process, scratch, wait_until};

use crate::cargo;

const CREATE: &str = "create table orders (id serial primary key, amount numeric(6, 2), note text)";
const INSERT: &str =
    "insert into orders (amount, note) select random() * 100, md5(g::text) from generate_series(1, 5000) g";
const LATER: &str = "insert into orders (amount) values (10), (20), (30)";
const SUMMARY: &str = "select count(*), sum(amount), sum(hashtext(note)) from orders";

pub fn run() -> Result<()> {
    let postgres = any_postgres()?;
    let pgreel = Pgreel::new(cargo::pgreel("dev")?);
    let dir = scratch();
    let mut primary = Cluster::builder(&postgres).start();
    let mut shell = Shell::new(&pgreel, &primary, dir.path())?;

    heading(&format!("A scratch PostgreSQL {postgres} is running. Have it archive into a new repository."));
    shell.export("PGREEL_REPO", &dir.path().join("repo").display().to_string());
    shell.run("pgreel init")?;
    // The server's own library directory is not this user's to write to.
    shell.run("pgreel module install lib")?;
    shell.run("pgreel setup --module lib/pgreel.so")?;
    heading("Restart the server, as archive_mode demands, and prove that archiving works.");
    primary.restart();
    shell.run("pgreel check")?;

    heading("Back up, then keep working. The second half of the rows is only in the WAL.");
    shell.sql(CREATE)?;
    shell.sql(INSERT)?;
    shell.run("pgreel backup")?;
    shell.sql(INSERT)?;
    let before = shell.sql(SUMMARY)?;

    heading("The accident: an UPDATE without its WHERE. Three more orders come in before anyone notices.");
    shell.sql("update orders set amount = 0")?;
    shell.sql(LATER)?;
    primary.archive_now();

    heading("Ask the archive what happened, and run the commands that it gives.");
    let events = shell.run("pgreel wal events")?;
    for command in [" diff --xid ", " undo --xid "] {
        let line = events.lines().find(|line| line.contains(command));
        shell.run(line.with_context(|| format!("`wal events` gave no{command}"))?.trim())?;
    }
    heading("The amounts are back, and the three later orders are kept.");
    ensure!(shell.sql(&format!("{SUMMARY} where note is not null"))? == before, "the amounts are not back");
    ensure!(
        shell.sql("select count(*), sum(amount) from orders where note is null")? == "3|60.00",
        "later orders are lost"
    );
    let rows = primary.sql(SUMMARY);

    heading("A worse day: the table is dropped, and then the server is lost.");
    shell.sql("drop table orders")?;
    primary.archive_now();
    shell.run("pgreel status")?;
    primary.stop();

    heading("Ask the archive when it happened, and run the command that it ends with.");
    let events = shell.run("pgreel wal events")?;
    shell.run(events.lines().last().unwrap_or_default().trim())?;
    let _restored = Daemon(&dir.path().join("restored/postmaster.pid"));
    let options = format!("-k {} -c listen_addresses=", primary.dir().display());
    shell.run(&format!("pg_ctl start -D restored -l restored.log -o '{options}'"))?;
    wait_until("the copy is promoted", || {
        primary.try_sql("select pg_is_in_recovery()").is_ok_and(|is| is == "f")
    });
    ensure!(shell.sql(SUMMARY)? == rows, "the restored rows differ from those before the accident");

    heading("The rows are back: the same count and sums as before the accident. Cleaning up.");
    Ok(())
}

/// The newest major that this machine has or can get, with all its programs.
fn any_postgres() -> Result<Postgres> {
    let [older @ .., newest] = all_majors();
    Ok(Postgres::find_packaged(newest).or_else(|missing| {
        older.into_iter().rev().find_map(|major| Postgres::find_packaged(major).ok()).ok_or(missing)
    })?)
}

fn heading(text: &str) {
    println!("\n# {text}");
}

/// Runs the very lines that it prints.
struct Shell<'a> {
    dir: &'a Path,
    env: Vec<(&'static str, std::ffi::OsString)>,
}

impl<'a> Shell<'a> {
    fn new(pgreel: &Pgreel, server: &Cluster, dir: &'a Path) -> Result<Self> {
        let programs = pgreel.path().parent().into_iter().chain([server.postgres().bindir()]);
        let path = std::env::join_paths(programs.chain(["/usr/bin", "/bin"].map(Path::new)))?;
        let mut env = vec![("PATH", path)];
        env.extend(server.client_env().map(|(name, value)| (name, value.into())));
        Ok(Self { dir, env })
    }

    fn export(&mut self, name: &'static str, value: &str) {
        println!("$ export {name}={value}");
        self.env.push((name, value.into()));
    }

    fn run(&self, line: &str) -> Result<String> {
        println!("$ {line}");
        let mut shell = command("/bin/sh");
        shell.arg("-c").arg(format!("{line} 2>&1")).current_dir(self.dir).envs(self.env.iter().cloned());
        let outcome = shell.outcome();
        print!("{}", outcome.stdout);
        ensure!(outcome.status.success(), "`{line}` ended with {}", outcome.status);
        Ok(outcome.stdout.trim_end().to_owned())
    }

    fn sql(&self, statement: &str) -> Result<String> {
        self.run(&format!("psql -AtXc '{statement}'"))
    }
}

/// Stops, on drop, the server that `pg_ctl` started with this `postmaster.pid`.
struct Daemon<'a>(&'a Path);

impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        let file = std::fs::read_to_string(self.0).unwrap_or_default();
        if let Some(pid) = file.lines().next().and_then(|line| line.parse().ok()) {
            process::signal(pid, process::Signal::SIGQUIT);
            wait_until("the restored server exits", || !process::is_running(pid));
        }
    }
}
