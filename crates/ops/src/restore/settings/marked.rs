//! The lines that a restore adds to `postgresql.auto.conf`, and taking them out again.
//!
//! `ALTER SYSTEM` drops comments, so a group's lines are listed in a setting of their own, each by its name and a CRC
//! of its value. A line that someone has changed since no longer matches, and stays.

use std::path::Path;

use anyhow::Result;
use pgreel_base::if_there;

use super::inherited::TARGETS;
use crate::conf;
use crate::datadir::replace_file;

pub(super) const PREFIX: &str = "pgreel_restore.";
/// Names what keeps `expire` from the WAL that recovery needs.
pub(super) const HOLD: &str = "pgreel_restore.hold";

/// Later groups outrank earlier ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Group {
    Lasting,
    Recovery,
    Inert,
}

impl Group {
    fn heading(self) -> &'static [u8] {
        match self {
            Group::Lasting => b"# Written by pgreel restore.\n",
            Group::Recovery => b"# Written by pgreel restore, for recovery.\n",
            Group::Inert => b"# These keep the copy inert. `pgreel restore DIR --activate` removes them.\n",
        }
    }

    fn list_name(self) -> Option<&'static str> {
        match self {
            Group::Lasting => None,
            Group::Recovery => Some("pgreel_restore.recovery"),
            Group::Inert => Some("pgreel_restore.inert"),
        }
    }
}

fn label(name: &str, value: &[u8]) -> String {
    format!("{name}:{:08x}", pgreel_wal::crc32c(value))
}

pub(super) fn append(content: &mut Vec<u8>, added: &[(Group, String, Vec<u8>)]) {
    if !content.is_empty() && !content.ends_with(b"\n") {
        content.push(b'\n');
    }
    for group in [Group::Lasting, Group::Recovery, Group::Inert] {
        let members: Vec<_> = added.iter().filter(|(of, ..)| *of == group).collect();
        if members.is_empty() {
            continue;
        }
        content.extend(group.heading());
        content.extend(members.iter().flat_map(|(_, name, value)| conf::line(name, value)));
        if let Some(list_name) = group.list_name() {
            let labels: Vec<String> = members.iter().map(|(_, name, value)| label(name, value)).collect();
            content.extend(conf::line(list_name, labels.join(" ").as_bytes()));
        }
    }
}

/// The content without a group, and the names of the settings that went.
fn without(content: &[u8], group: Group) -> (Vec<u8>, Vec<String>) {
    let list = group.list_name().and_then(|name| conf::value_in(content, name)).unwrap_or_default();
    let mut labels: Vec<String> = String::from_utf8_lossy(&list).split(' ').map(Into::into).collect();
    let (mut kept, mut names) = (Vec::new(), Vec::new());
    // From the end, since an equal line further up is the user's.
    for line in conf::lines(content).rev().filter(|line| *line != group.heading()) {
        let Some((name, value)) = conf::parse_line(line) else {
            kept.push(line);
            continue;
        };
        if let Some(index) = labels.iter().position(|listed| *listed == label(&name, &value)) {
            labels.swap_remove(index);
            names.insert(0, name);
        } else if Some(name.as_str()) != group.list_name() {
            kept.push(line);
        }
    }
    kept.reverse();
    (kept.concat(), names)
}

pub(super) fn without_any_group(content: &[u8]) -> Vec<u8> {
    without(&without(content, Group::Inert).0, Group::Recovery).0
}

/// Removes what `restore` wrote for recovery, once the server in this directory has ended it. Left in place, that would
/// derail every standby that is cloned from the server. Gives the name of the directory's hold on WAL, if it has one.
pub fn forget_recovery(root: &Path) -> Result<Option<String>> {
    let path = root.join(conf::AUTO);
    let content = fs_err::read(&path)?;
    let (rest, _) = without(&content, Group::Recovery);
    // A paused server may have been given another target by hand.
    let is_target = |line: &[u8]| {
        conf::parse_line(line)
            .is_some_and(|(name, value)| TARGETS.contains(&name.as_str()) && !value.is_empty())
    };
    replace_file(&path, &conf::lines(&rest).filter(|line| !is_target(line)).collect::<Vec<_>>().concat())?;
    if_there(fs_err::remove_file(root.join("pg_wal/pgreel-startup")))?;
    Ok(conf::value_in(&content, HOLD).and_then(|name| String::from_utf8(name).ok()))
}

pub(in crate::restore) fn is_inert(root: &Path) -> Result<bool> {
    let content = if_there(fs_err::read(root.join(conf::AUTO)))?.unwrap_or_default();
    Ok(without(&content, Group::Inert).0 != content)
}

/// Removes the settings that keep a copy inert, and gives their names.
pub(in crate::restore) fn end_inertness(root: &Path) -> Result<Vec<String>> {
    let path = root.join(conf::AUTO);
    let (rest, names) = without(&fs_err::read(&path)?, Group::Inert);
    replace_file(&path, &rest)?;
    Ok(names)
}
