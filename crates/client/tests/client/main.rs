//! The client against real servers.

mod backup;
mod conninfo;
mod login;
mod misbehaving;
mod streaming;
mod tls;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use pgreel_client::{ConnInfo, Error, Replication, Result};
use pgreel_testkit::Cluster;

/// Settings from `conninfo` alone, whatever the developer's environment holds.
fn info(conninfo: &str) -> ConnInfo {
    ConnInfo::resolve_with(Some(conninfo), |_| None).unwrap()
}

fn replication(cluster: &Cluster) -> Replication {
    Replication::connect(&info(&cluster.conninfo())).unwrap()
}

/// Checks that `result` is an error that says `text`.
#[track_caller]
fn fails<T>(result: Result<T>, text: &str) -> Error {
    let Err(error) = result else { panic!("expected an error about {text:?}") };
    assert!(error.to_string().contains(text), "expected {text:?} in: {error}");
    error
}

fn write_with_mode(path: &Path, content: &str, mode: u32) {
    fs::write(path, content).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}
