//! PostgreSQL's programs, of the major that a cluster needs.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use pgreel_base::{Result, refused};
use pgreel_wal::Major;

#[derive(Clone)]
pub(crate) struct Programs {
    directory: PathBuf,
    pub major: Major,
    pub minor: u32,
}

impl Programs {
    /// Looks in `chosen`, or else on the `PATH` and in the usual places.
    pub(crate) fn find(major: Major, chosen: Option<&Path>) -> Result<Programs> {
        if rustix::process::geteuid().is_root() {
            return Err(refused!("PostgreSQL does not run as root")
                .with_hint("run this as its user, as in `sudo -u postgres pgreel …`."));
        }
        Programs::locate(major, chosen)
    }

    /// Likewise, for a caller that starts no server.
    pub(crate) fn locate(major: Major, chosen: Option<&Path>) -> Result<Programs> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let usual = [
            format!("/usr/lib/postgresql/{major}/bin"),
            format!("/usr/pgsql-{major}/bin"),
            "/usr/local/pgsql/bin".into(),
        ];
        let candidates = match chosen {
            Some(directory) => vec![directory.to_owned()],
            None => std::env::split_paths(&path).chain(usual.map(PathBuf::from)).collect(),
        };
        candidates.iter().find_map(|directory| Programs::probe(directory, major)).ok_or_else(|| {
            refused!("cannot find the server of PostgreSQL {major}")
                .with_hint("--bindir names the directory that holds `postgres`.")
        })
    }

    fn probe(directory: &Path, major: Major) -> Option<Programs> {
        // The other programs lie beside the real server, not beside a link to it.
        let directory = fs::canonicalize(directory.join("postgres")).ok()?.parent()?.to_owned();
        let output = Command::new(directory.join("postgres")).arg("--version").output().ok()?;
        let version = String::from_utf8(output.stdout).ok()?.split_whitespace().nth(2)?.to_owned();
        let mut numbers =
            version.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
        let is_wanted = numbers.next() == Some(u32::from(major));
        is_wanted.then(|| Programs { directory, major, minor: numbers.next().unwrap_or(0) })
    }

    pub(crate) fn directory(&self) -> &Path {
        &self.directory
    }

    /// What the server calls `$libdir`. `pg_config` would tell, but few hosts have it.
    pub(crate) fn library_folder(&self) -> Option<PathBuf> {
        let prefix = self.directory.parent()?;
        let usual = ["lib", "lib/postgresql", "lib/pgsql", "lib64", "lib64/postgresql", "lib64/pgsql"];
        let mut folders =
            usual.into_iter().map(|name| prefix.join(name)).filter(|it| it.join("plpgsql.so").is_file());
        folders.next().filter(|_| folders.next().is_none())
    }

    /// A program as the user must type it. Debian has most of them on no `PATH`.
    pub(crate) fn typed(&self, program: &str) -> String {
        let (own, path) = (self.directory.join(program), std::env::var_os("PATH").unwrap_or_default());
        let first =
            std::env::split_paths(&path).find_map(|folder| fs::canonicalize(folder.join(program)).ok());
        if first.as_ref() == Some(&own) { program.into() } else { crate::shell_text(&own.to_string_lossy()) }
    }

    /// Fails unless the program is installed, so that this is known before hours of work.
    pub(crate) fn require(&self, program: &str) -> Result<()> {
        if self.directory.join(program).is_file() {
            return Ok(());
        }
        Err(refused!("there is no {program} in {}", self.directory.display())
            .with_hint(format!("install the client and contrib packages of PostgreSQL {}.", self.major)))
    }

    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.directory.join(program));
        forget_libpq(&mut command, &[]);
        // The server would report to the service manager as if it were this process.
        command.env_remove("NOTIFY_SOCKET").stdin(Stdio::null());
        command
    }

    /// Any program, which finds these first on its path. It keeps the variables that only say how values read.
    pub(crate) fn users_command(&self, program: &OsStr) -> Result<Command> {
        let inherited = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        let path = std::env::join_paths(
            [self.directory.clone()].into_iter().chain(std::env::split_paths(&inherited)),
        )
        .map_err(|error| refused!("{} cannot be put on the PATH: {error}", self.directory.display()))?;
        let mut command = Command::new(program);
        forget_libpq(
            &mut command,
            &["PGAPPNAME", "PGCLIENTENCODING", "PGDATESTYLE", "PGTZ", "PG_COLOR", "PG_COLORS"],
        );
        command.env("PATH", path);
        Ok(command)
    }
}

/// The user's variables describe the way to the production server.
fn forget_libpq(command: &mut Command, kept: &[&str]) {
    let is_libpq =
        |name: &str| name.starts_with("PG") && !name.starts_with("PGREEL_") && !kept.contains(&name);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_libpq)) {
        command.env_remove(name);
    }
}
