use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pgreel_base::refused;
use pgreel_client::Connection;
use serde_json::json;

use crate::output;
use crate::settings::{Settings, executable};

const MODULE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pgreel.so"));
/// The module has a slot that begins with this, for the path of the program that it starts.
const SLOT_MARKER: &[u8] = b"PGREEL-EXECUTABLE-SLOT:";
const SLOT_LEN: usize = 4096;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write pgreel.so, which serves PostgreSQL 15 to 19
    Install {
        /// Where to write it [default: the library directory of the server, or else of pg_config]
        #[arg(value_name = "DIR")]
        directory: Option<PathBuf>,
        /// The pgreel that the module starts [default: this one]
        #[arg(long, value_name = "PATH")]
        executable: Option<PathBuf>,
    },
}

pub fn run(settings: &Settings, Command::Install { directory, executable: program }: Command) -> Result<()> {
    let own_choice = directory.is_some();
    let directory = std::path::absolute(directory.map_or_else(|| library_directory(settings), Ok)?)?;
    let path = directory.join("pgreel.so");
    write(
        &directory,
        &path,
        &module_for(&program.map_or_else(executable, |path| Ok(std::path::absolute(path)?))?)?,
    )
    .map_err(|error| {
        let hint = if error.kind() == std::io::ErrorKind::PermissionDenied {
            "\n  hint: run this with sudo, or name a directory of your own."
        } else {
            ""
        };
        anyhow::anyhow!("cannot write {}: {error}{hint}", path.display())
    })?;
    output::report(settings.json(), &json!({ "path": path.to_string_lossy() }), |_| {
        let flag = if own_choice {
            format!(" --module {}", pgreel_ops::shell_text(&path.to_string_lossy()))
        } else {
            String::new()
        };
        format!("Wrote {}.\nNext: `pgreel setup{flag}`.", path.display())
    })
}

fn module_for(executable: &Path) -> Result<Vec<u8>> {
    let (mut module, path) = (MODULE.to_vec(), executable.as_os_str().as_bytes());
    ensure!(SLOT_MARKER.len() + path.len() < SLOT_LEN, "the path of pgreel is too long");
    let slot = module
        .windows(SLOT_MARKER.len())
        .position(|window| window == SLOT_MARKER)
        .context("the module has no slot")?;
    module[slot + SLOT_MARKER.len()..][..path.len()].copy_from_slice(path);
    Ok(module)
}

/// By rename: writing into a library that a server has mapped would crash it.
fn write(directory: &Path, path: &Path, module: &[u8]) -> std::io::Result<()> {
    fs::create_dir_all(directory)?;
    let mut staged = tempfile::NamedTempFile::new_in(directory)?;
    staged.write_all(module)?;
    staged.as_file().set_permissions(Permissions::from_mode(0o755))?;
    staged.as_file().sync_all()?;
    staged.persist(path)?;
    pgreel_base::sync_folder(directory)
}

/// Under sudo the server usually refuses the connection, and `pg_config` has to do.
fn library_directory(settings: &Settings) -> Result<PathBuf> {
    let of_server = || {
        Connection::connect(&settings.server().ok()?)
            .ok()?
            .query_value("select setting from pg_config where name = 'PKGLIBDIR'", &[])
            .ok()?
    };
    let of_pg_config = || {
        String::from_utf8(std::process::Command::new("pg_config").arg("--pkglibdir").output().ok()?.stdout)
            .ok()
    };
    let found = of_server()
        .or_else(of_pg_config)
        .map(|path| PathBuf::from(path.trim_end()))
        .filter(|path| path.is_dir());
    Ok(found.ok_or_else(|| {
        refused!("cannot find PostgreSQL's library directory on this host")
            .with_hint("name it, as in `pgreel module install /usr/lib/postgresql/18/lib`.")
    })?)
}
