//! Kills a primary and its synchronous receiver under load, and proves that no confirmed commit is lost.
//!
//! Every round ends with the primary's disk deleted, so only the repository can bring its commits back. The restored
//! server is the primary of the next round, on a new timeline.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use crate::process::Background;
use crate::{Cluster, Pgreel, Postgres, Receiver, TempDir, file_names, scratch};

const CLIENTS: usize = 4;
/// Rows of very different sizes, so that a fraction of a second fills segments.
const SCRIPT: &str = "\\set width random_exponential(1, 40000, 8)\n\
    insert into ledger values (:round, :client_id, repeat('x', :width));\n";
/// Keeps the WAL that each restore replays short.
const ROUNDS_PER_BACKUP: u32 = 8;

/// What is killed at a random moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    Primary,
    /// And the primary right after it, which could otherwise send the WAL again.
    Receiver,
    /// A second receiver takes over, and then the primary is killed.
    ReceiverThenPrimary,
}

impl Crash {
    pub const ALL: [Self; 3] = [Self::Primary, Self::Receiver, Self::ReceiverThenPrimary];
}

#[derive(Debug)]
pub struct Crashes {
    pgreel: Pgreel,
    server: Cluster,
    random: fastrand::Rng,
    /// For each round, how many commits each client saw confirmed.
    confirmed: Vec<[u64; CLIENTS]>,
    dir: TempDir,
}

impl Crashes {
    /// `pgreel` must have an empty repository. Nothing but the receiver archives into it.
    #[track_caller]
    pub fn new(pgreel: &Pgreel, postgres: &Postgres, seed: u64) -> Self {
        let mut server = Cluster::builder(postgres).segment_size_mb(1).start();
        server.sql("create table ledger (round int, client int, pad text); alter table ledger alter pad set storage external");
        server.override_setting("synchronous_standby_names", Receiver::NAME);
        server.restart();
        let random = fastrand::Rng::with_seed(seed);
        Self { pgreel: pgreel.clone(), server, random, confirmed: Vec::new(), dir: scratch() }
    }

    /// Panics if a commit of this or an earlier round is lost. Returns how many were confirmed in this one.
    #[track_caller]
    pub fn round(&mut self, crash: Crash) -> u64 {
        let round = self.confirmed.len() as u32;
        let receiver = Receiver::attach(&self.pgreel, &self.server);
        if round.is_multiple_of(ROUNDS_PER_BACKUP) {
            self.pgreel.server(&self.server).run(["backup"]).success();
        }
        let logs = scratch();
        let mut clients = self.start_clients(round, &logs);
        self.wait_a_while(round);
        match crash {
            Crash::Primary => {
                self.server.kill();
                receiver.kill();
            }
            Crash::Receiver => {
                receiver.kill();
                self.server.kill();
            }
            Crash::ReceiverThenPrimary => {
                receiver.kill();
                let second = Receiver::attach(&self.pgreel, &self.server);
                self.wait_a_while(round);
                self.server.kill();
                second.kill();
            }
        }
        clients.0.wait().expect("wait for pgbench");
        self.confirmed.push(count_commits(&logs));
        self.restore(round);
        self.check();
        self.confirmed[round as usize].iter().sum()
    }

    fn start_clients(&self, round: u32, logs: &TempDir) -> Background {
        let script = self.dir.path().join("script.sql");
        fs::write(&script, SCRIPT).expect("write the script");
        let mut pgbench = self.server.command("pgbench");
        pgbench.args(["--no-vacuum", "--time=600", "--log", "--file"]).arg(script).current_dir(logs.path());
        pgbench.args([format!("--client={CLIENTS}"), format!("--define=round={round}")]);
        Background(pgbench.stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("start pgbench"))
    }

    /// Until the clients have been confirmed some more commits, and for a random time after that.
    fn wait_a_while(&mut self, round: u32) {
        let count = format!("(select count(*) from ledger where round = {round})");
        let before = self.server.sql(format!("select {count}"));
        self.server.wait_until(&format!("{count} > {before} + 2 * {CLIENTS}"));
        std::thread::sleep(Duration::from_micros(self.random.u64(..300_000)));
    }

    fn restore(&mut self, round: u32) {
        fs::remove_dir_all(self.server.data_dir()).expect("delete the primary's disk");
        let data = self.dir.path().join(format!("data{round}"));
        self.pgreel.run(["restore".as_ref(), data.as_os_str()]).success();
        self.server = Cluster::builder(self.server.postgres()).open(data);
        self.server.override_setting("synchronous_standby_names", Receiver::NAME);
        self.server.recover();
    }

    /// A client waits for each commit before its next, so it has at most one more than it saw.
    fn check(&self) {
        let rows = self.server.sql("select round, client, count(*) from ledger group by 1, 2");
        for (round, clients) in self.confirmed.iter().enumerate() {
            for (client, &confirmed) in clients.iter().enumerate() {
                let count = rows.lines().find_map(|row| row.strip_prefix(&format!("{round}|{client}|")));
                let restored: u64 = count.map_or(0, |count| count.parse().expect("a count"));
                assert!(
                    (confirmed..=confirmed + 1).contains(&restored),
                    "client {client} saw {confirmed} commits in round {round}, and {restored} are restored"
                );
            }
        }
    }
}

/// pgbench logs a line for each commit that it is told of, beginning with the client's number.
fn count_commits(logs: &TempDir) -> [u64; CLIENTS] {
    let mut commits = [0; CLIENTS];
    for name in file_names(logs.path()) {
        for line in fs::read_to_string(logs.path().join(name)).expect("read pgbench's log").lines() {
            let client = line.split(' ').next().and_then(|client| client.parse::<usize>().ok());
            commits[client.expect("a client's number")] += 1;
        }
    }
    assert!(commits.iter().any(|&count| count > 0), "pgbench logged no commit");
    commits
}
