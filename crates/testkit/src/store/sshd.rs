use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};

use crate::process::{self, Background, Signal};
use crate::{Run, TempDir, command, free_port, scratch, tools};

/// An OpenSSH server on loopback that gives this user SFTP and nothing else. It is killed, and its data removed, on drop.
#[derive(Debug)]
pub struct Sshd {
    port: u16,
    server: Background,
    dir: TempDir,
}

impl Sshd {
    #[track_caller]
    pub fn start() -> Self {
        let program = tools::sshd().unwrap_or_else(|missing| panic!("{missing}"));
        let (dir, port) = (scratch(), free_port());
        let root = dir.path().display();
        for name in ["host", "user", "stranger"] {
            command("ssh-keygen")
                .args(["-q", "-t", "ed25519", "-N", "", "-f"])
                .arg(dir.path().join(name))
                .succeed();
        }
        fs::create_dir(dir.path().join("home")).expect("make a home");
        let config = format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {root}/host\nAuthorizedKeysFile {root}/user.pub\nPidFile none\n\
             AuthenticationMethods publickey\nStrictModes no\nDisableForwarding yes\nMaxStartups 100\n\
             Subsystem sftp internal-sftp\nForceCommand internal-sftp -d {root}/home\n"
        );
        fs::write(dir.path().join("sshd_config"), config).expect("write the server's settings");
        let mut sshd = command(program);
        sshd.args(["-D", "-e", "-f"]).arg(dir.path().join("sshd_config"));
        let listens = || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok();
        let this = Self { port, server: super::start_server(&mut sshd, dir.path(), listens), dir };
        this.set_up_client("user", Some("host"));
        this
    }

    /// Makes the client log in with one key, and know another as the host's. There are `user`, `host` and `stranger`.
    /// Its settings ask for no check of the host, which the client must not obey.
    pub fn set_up_client(&self, identity: &str, host_key: Option<&str>) {
        let (dir, root) = (self.dir.path(), self.dir.path().display());
        let line = |name| {
            let key = fs::read_to_string(dir.join(format!("{name}.pub"))).expect("read a key");
            format!("[127.0.0.1]:{} {key}", self.port)
        };
        let config = format!(
            "IdentityFile {root}/{identity}\nIdentitiesOnly yes\nIdentityAgent none\nStrictHostKeyChecking no\n\
             UserKnownHostsFile {root}/known_hosts\nGlobalKnownHostsFile /dev/null\nKexAlgorithms curve25519-sha256\n"
        );
        fs::write(dir.join("known_hosts"), host_key.map(line).unwrap_or_default())
            .and_then(|()| fs::write(dir.join("ssh_config"), config))
            .and_then(|()| fs::write(self.settings_file(), "[storage]\nssh_config_file = 'ssh_config'\n"))
            .expect("write the client's settings");
    }

    /// For `PGREEL_CONFIG`.
    pub fn settings_file(&self) -> PathBuf {
        self.dir.path().join("pgreel.toml")
    }

    /// Where `/~` leads.
    pub fn home(&self) -> PathBuf {
        self.dir.path().join("home")
    }

    /// The location of a repository at this absolute path.
    pub fn url(&self, path: impl AsRef<Path>) -> String {
        format!("sftp://127.0.0.1:{}{}", self.port, path.as_ref().display())
    }

    /// Breaks every connection, and says how many processes served them.
    pub fn hang_up(&self) -> usize {
        let sessions = process::descendants(self.server.0.id());
        sessions.iter().for_each(|&pid| process::signal(pid, Signal::SIGKILL));
        sessions.len()
    }
}
