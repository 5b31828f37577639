//! PostgreSQL's regression suite, from Debian's source packages.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Missing;
use super::install::{Slot, output, run};

/// A `src/test/regress` directory that suits a server of `major`.
///
/// Only the WAL that the suite writes matters, not whether its tests pass, so that of 15 serves 16 and 17
/// too, and that of 18 serves 19. A suite that is newer than the server can hang or crash it.
pub fn regression_suite(major: u32) -> Result<PathBuf, Missing> {
    if let Some(dir) = std::env::var_os("PGREEL_TEST_REGRESS") {
        return Ok(dir.into());
    }
    let (source, release) = if major < 18 { (15, "bookworm") } else { (18, "sid") };
    let slot = Slot::new(
        &format!("regress-{source}"),
        "unpack PostgreSQL's source where all can read it, and set PGREEL_TEST_REGRESS to its src/test/regress",
    );
    slot.obtain(|| slot.path("regress"), &[&|dir| download(source, release, dir)])
}

/// Uses the machine's own Debian mirror, with a private state so that apt's stays as it is.
fn download(major: u32, release: &str, dir: &Path) -> Result<(), String> {
    let indexes = output(Command::new("apt-get").args(["update", "--print-uris"]))?;
    let mirror = indexes
        .lines()
        .find_map(|line| Some(line.strip_prefix('\'')?.split_once("/debian/dists/")?.0))
        .ok_or("apt has no Debian mirror")?;

    let state = dir.join("apt");
    ["lists/partial", "cache", "parts"]
        .into_iter()
        .try_for_each(|name| fs::create_dir_all(state.join(name)))
        .and_then(|()| fs::write(state.join("list"), format!("deb-src {mirror}/debian {release} main\n")))
        .map_err(|error| error.to_string())?;
    let apt_get = |args: &[&str]| {
        let mut command = Command::new("apt-get");
        for (option, name) in [
            ("Etc::sourcelist", "list"),
            ("Etc::sourceparts", "parts"),
            ("State::lists", "lists"),
            ("Cache", "cache"),
        ] {
            command.arg("-o").arg(format!("Dir::{option}={}", state.join(name).display()));
        }
        run(command.arg("-qq").args(args).current_dir(&state))
    };
    apt_get(&["update"])?;
    apt_get(&["source", "--download-only", &format!("postgresql-{major}")])?;

    let archive = crate::file_names(&state)
        .into_iter()
        .find(|name| name.contains(".orig.tar.") && !name.ends_with(".asc"))
        .ok_or("the source package has no upstream archive")?;
    let unpack = ["--no-same-owner", "--strip-components=3", "--wildcards", "*/src/test/regress"];
    run(Command::new("tar").arg("-xf").arg(state.join(archive)).args(unpack).current_dir(dir))?;
    fs::remove_dir_all(state).map_err(|error| error.to_string())
}
