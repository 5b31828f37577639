//! Links to what is not the cluster's data.
//!
//! A backup holds no links, since their targets are lost with the host. Settings and certificates are stored in their
//! link's place. Anything else may be a secret that was kept outside on purpose, or be huge.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use pgreel_repo::backup::Node;

use super::intake::Intake;

const LARGEST_FILE: u64 = 16 << 20;

/// Takes in what is worth keeping of the link at `path` in the data directory `root`.
pub(super) fn take(intake: &Intake, root: &Path, path: &[u8]) -> Result<()> {
    let link = root.join(OsStr::from_bytes(path));
    if !link.is_dir() {
        return take_file(intake, &link, path);
    }
    intake.node(path, Node::Directory);
    tracing::info!("{} links to a folder, of which only *.conf is backed up", link.display());
    match fs::read_dir(&link).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
        Ok(entries) => {
            for entry in entries {
                let inner = [path, entry.file_name().as_bytes()].join(&b'/');
                if inner.ends_with(b".conf") && !intake.contents().leaves_out(&inner, false) {
                    take_file(intake, &entry.path(), &inner)?;
                }
            }
        }
        Err(error) => tracing::warn!("cannot list {}, so it is stored empty: {error}", link.display()),
    }
    Ok(())
}

fn take_file(intake: &Intake, link: &Path, path: &[u8]) -> Result<()> {
    match read_if_wanted(link) {
        Ok(Some(content)) => {
            tracing::info!("{} is stored as the file that it links to", link.display());
            return intake.file(path, content.as_slice());
        }
        Ok(None) => tracing::warn!(
            "{} is left out: of linked files, only settings and certificates are backed up, and no private key",
            link.display()
        ),
        Err(error) => {
            tracing::warn!("{} is left out, since its target cannot be read: {error}", link.display())
        }
    }
    Ok(())
}

fn read_if_wanted(link: &Path) -> io::Result<Option<Vec<u8>>> {
    let target = fs::metadata(link)?;
    if !target.is_file() || target.len() > LARGEST_FILE {
        return Ok(None);
    }
    let content = fs::read(link)?;
    let text = String::from_utf8_lossy(&content);
    let is_wanted = link.extension() == Some("conf".as_ref()) || text.contains("-----BEGIN ");
    Ok((is_wanted && !text.contains("PRIVATE KEY")).then_some(content))
}
