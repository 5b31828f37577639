//! The Debian package, unpacked into a scratch directory. systemd is played by a script that notes what it is asked.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use pgreel_testkit::{Run, file_names};

/// Lists those of some running units that match its patterns.
const SYSTEMCTL: &str = r#"#!/bin/sh
[ "$1" = list-units ] || { echo "$*" >>"$DPKG_ROOT/asked"; exit; }
for unit in pgreel-backup.timer pgreel-backup@shop.service pgreel-receive.service pgreel-receive@shop.service \
  pgreel-sync@far.service pgreel-sync-once@far.service postgresql.service; do
  for pattern; do
    case $unit in $pattern) echo "$unit loaded active running" ;; esac
  done
done
"#;

fn build(out: &Path) -> PathBuf {
    let xtask = Path::new(env!("CARGO_BIN_EXE_xtask"));
    let mut build = Command::new(xtask);
    // The tests of the whole workspace have built this one. Without it, a release is built.
    let pgreel = Some(xtask.with_file_name("pgreel")).filter(|path| path.exists());
    build.envs(pgreel.map(|path| ("PGREEL_TEST_BINARY", path))).env("DPKG_DEB_COMPRESSOR_TYPE", "none");
    build.arg("deb").arg(out).succeed().into()
}

#[test]
fn the_package_brings_its_user_and_units_and_looks_after_them() {
    let scratch = tempfile::tempdir().unwrap();
    let (package, root) = (build(scratch.path()), scratch.path().join("root"));
    Command::new("dpkg-deb").arg("--raw-extract").args([&package, &root]).succeed();
    let depends = Command::new("dpkg-deb").arg("--field").arg(&package).arg("Depends").succeed();
    assert!(depends.split(", ").any(|name| name == "postgresql-common"), "{depends}");
    assert!(fs::read_to_string(root.join("usr/share/pgreel/alerts.yml")).unwrap().contains("alert:"));

    let folder = root.join("lib/systemd/system");
    let (units, manual) =
        (file_names(&folder), fs::read_to_string(root.join("usr/share/doc/pgreel/docs/debian.md")).unwrap());
    for job in ["backup", "backup@", "drill", "drill@", "expire@", "sync-once@"] {
        assert!(
            ["service", "timer"].iter().all(|kind| units.contains(&format!("pgreel-{job}.{kind}"))),
            "{job}"
        );
    }
    for unit in &units {
        let name = unit.replace('@', "@NAME");
        assert!(manual.contains(&name) || manual.contains(&name.replace(".service", ".timer")), "{unit}");
        let content = fs::read_to_string(folder.join(unit)).unwrap().replace("%i", "shop");
        for command in content.lines().filter_map(|line| line.strip_prefix("ExecStart=/")) {
            let (program, args) = command.split_once(' ').unwrap();
            Command::new(root.join(program)).args(args.split(' ')).arg("--help").succeed();
        }
    }

    let tools = scratch.path().join("tools");
    fs::create_dir(&tools).unwrap();
    for name in ["systemctl", "deb-systemd-invoke"] {
        fs::write(tools.join(name), SYSTEMCTL).unwrap();
        fs::set_permissions(tools.join(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let asked_by = |script: &str, args: &[&str]| {
        fs::write(root.join("asked"), "").unwrap();
        let mut script = Command::new(root.join("DEBIAN").join(script));
        script.args(args).env("DPKG_ROOT", &root).env("PATH", format!("{}:/usr/bin:/bin", tools.display()));
        script.succeed();
        fs::read_to_string(root.join("asked")).unwrap().lines().map(String::from).collect::<Vec<_>>()
    };
    assert_eq!(asked_by("postinst", &["configure", "0.1.0"]), [""; 0], "systemd does not run");
    fs::create_dir_all(root.join("run/systemd/system")).unwrap();
    assert_eq!(asked_by("postinst", &["configure", ""]), ["daemon-reload"]);
    assert_eq!(asked_by("prerm", &["upgrade", "0.2.0"]), [""; 0]);
    assert_eq!(
        asked_by("postinst", &["configure", "0.1.0"]),
        [
            "daemon-reload",
            "try-restart pgreel-receive.service",
            "try-restart pgreel-receive@shop.service",
            "try-restart pgreel-sync@far.service"
        ]
    );
    let stopped = asked_by("prerm", &["remove"]);
    assert!(stopped.len() == 6 && stopped.iter().all(|line| line.starts_with("stop pgreel-")), "{stopped:?}");

    let wants = root.join("etc/systemd/system/timers.target.wants");
    fs::create_dir_all(&wants).unwrap();
    symlink("/lib/systemd/system/pgreel-drill@.timer", wants.join("pgreel-drill@shop.timer")).unwrap();
    symlink("/etc/systemd/system/pgreel-mine.timer", wants.join("pgreel-mine.timer")).unwrap();
    assert_eq!(asked_by("postrm", &["purge"]), ["daemon-reload"]);
    assert_eq!(file_names(&wants), ["pgreel-mine.timer"]);
}
