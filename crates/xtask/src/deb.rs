//! Builds the Debian package.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pgreel_testkit::all_majors;

use crate::cargo;

const DESCRIPTION: &str = "continuous archiving, backup and point-in-time recovery for PostgreSQL\n \
    pgreel reads the write-ahead log of PostgreSQL 15 to 19. It stores it in half\n \
    the space of zstd, and replays it on every core.";

const SCRIPTS: [&str; 3] = ["postinst", "prerm", "postrm"];

/// Returns the path of the package.
pub fn build(out: Option<&Path>) -> Result<PathBuf> {
    let binary = cargo::pgreel("release")?;
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize()?;
    let usual = source.join("target/deb");
    if out.is_none() {
        let _ = fs::remove_dir_all(&usual);
    }
    let out = std::path::absolute(out.unwrap_or(&usual))?;
    fs::create_dir_all(&out)?;
    let staging = tempfile::tempdir_in(&out)?;
    let root = staging.path().join("root");
    let place = |path: &str| {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap_or(&root)).map(|()| path)
    };
    let pgreel = || Command::new(&binary);

    fs::copy(&binary, place("usr/bin/pgreel")?)?;
    output(Command::new("strip").arg(place("usr/bin/pgreel")?))?;
    for major in all_majors() {
        let directory = root.join(format!("usr/lib/postgresql/{major}/lib"));
        output(pgreel().args(["module", "install", "--executable", "/usr/bin/pgreel"]).arg(directory))?;
    }
    let manuals = place("usr/share/man/man1")?;
    output(pgreel().arg("man").arg(&manuals))?;
    output(Command::new("gzip").args(["-9", "--no-name", "--recursive"]).arg(manuals))?;
    for (shell, path) in [
        ("bash", "usr/share/bash-completion/completions/pgreel"),
        ("zsh", "usr/share/zsh/vendor-completions/_pgreel"),
        ("fish", "usr/share/fish/vendor_completions.d/pgreel.fish"),
    ] {
        fs::write(place(path)?, output(pgreel().args(["completions", shell]))?)?;
    }
    for (from, to) in [("packaging/systemd", "lib/systemd/system"), ("docs", "usr/share/doc/pgreel/docs")] {
        fs::create_dir_all(root.join(to))?;
        output(
            Command::new("cp")
                .args(["--recursive", "--no-target-directory"])
                .args([source.join(from), root.join(to)]),
        )?;
    }
    for (from, to) in [
        ("packaging/pgreel.toml", "etc/pgreel/pgreel.toml"),
        ("packaging/alerts.yml", "usr/share/pgreel/alerts.yml"),
        ("README.md", "usr/share/doc/pgreel/README.md"),
        ("CHANGELOG.md", "usr/share/doc/pgreel/CHANGELOG.md"),
        ("LICENSE-MIT", "usr/share/doc/pgreel/copyright"),
    ] {
        fs::copy(source.join(from), place(to)?)?;
    }

    for script in SCRIPTS {
        fs::copy(source.join("packaging/debian").join(script), place(&format!("DEBIAN/{script}"))?)?;
    }

    let version = env!("CARGO_PKG_VERSION");
    let architecture = output(Command::new("dpkg").arg("--print-architecture"))?;
    // The binary runs on the C library that it was built with, or a newer one.
    let libc = output(Command::new("getconf").arg("GNU_LIBC_VERSION"))?.replace("glibc", "");
    // postgresql-common creates the user that the units run as. It installs no server, which a backup host may not want.
    let control = format!(
        "Package: pgreel\nVersion: {version}\nArchitecture: {}\nMaintainer: The pgreel developers\nSection: database\n\
         Priority: optional\nDepends: libc6 (>= {}), libgcc-s1, postgresql-common\n\
         Recommends: ca-certificates, tzdata\nDescription: {DESCRIPTION}\n",
        architecture.trim(),
        libc.trim()
    );
    fs::write(place("DEBIAN/control")?, control)?;
    fs::write(place("DEBIAN/conffiles")?, "/etc/pgreel/pgreel.toml\n")?;
    output(Command::new("chmod").args(["--recursive", "a-x,u=rwX,go=rX"]).arg(&root))?;
    for program in SCRIPTS.map(|script| format!("DEBIAN/{script}")).iter().chain([&"usr/bin/pgreel".into()]) {
        fs::set_permissions(place(program)?, Permissions::from_mode(0o755))?;
    }

    let package = out.join(format!("pgreel_{version}_{}.deb", architecture.trim()));
    output(Command::new("dpkg-deb").args(["--root-owner-group", "--build"]).args([&root, &package]))?;
    Ok(package)
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
