//! Connection service files (`pg_service.conf`).

use std::fs;
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::path::{Path, PathBuf};

use super::Env;
use super::options::Options;
use crate::{Error, Result};

/// Where Debian's and Red Hat's builds of libpq keep the system-wide file.
const SYSTEM_DIRECTORIES: [&str; 2] = ["/etc/postgresql-common", "/etc/sysconfig/pgsql"];

/// The options of service `name`, from the first file that defines it.
pub(super) fn lookup(name: &str, home: Option<&Path>, env: Env) -> Result<Options> {
    let explicit = env("PGSERVICEFILE").map(PathBuf::from);
    let user = explicit.clone().or_else(|| Some(home?.join(".pg_service.conf")));
    let system =
        env("PGSYSCONFDIR").map_or_else(|| SYSTEM_DIRECTORIES.map(String::from).into(), |dir| vec![dir]);
    let files: Vec<_> =
        user.into_iter().chain(system.iter().map(|dir| Path::new(dir).join("pg_service.conf"))).collect();

    for path in &files {
        let text = match fs::read_to_string(path) {
            Ok(text) => text,
            Err(error)
                if matches!(error.kind(), NotFound | PermissionDenied) && explicit.as_ref() != Some(path) =>
            {
                continue;
            }
            Err(error) => {
                return Err(Error::settings(format!(
                    "could not read service file {}: {error}",
                    path.display()
                )));
            }
        };
        if let Some(options) = section(&text, name).map_err(|error| error.context(path.display()))? {
            return Ok(options);
        }
    }
    let files: Vec<_> = files.iter().map(|path| path.display().to_string()).collect();
    Err(Error::settings(format!("service \"{name}\" is not defined"))
        .with_detail(format!("Looked in {}.", files.join(", "))))
}

fn section(text: &str, name: &str) -> Result<Option<Options>> {
    let header = format!("[{name}]");
    let mut lines = text.lines().map(str::trim).zip(1..);
    if !lines.any(|(line, _)| line.starts_with(&header)) {
        return Ok(None);
    }
    let mut options = Options::default();
    for (line, number) in lines.take_while(|(line, _)| !line.starts_with('[')) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        // libpq keeps the first value of a repeated key.
        let mut entry = Options::default();
        match line.split_once('=') {
            Some(("service", _)) => Err(Error::settings("a service cannot name another service")),
            Some((key, value)) => entry.set(key, value),
            None => Err(Error::settings("expected key=value")),
        }
        .map_err(|error| error.context(format_args!("line {number}")))?;
        options.fill_from(entry);
    }
    Ok(Some(options))
}
