//! Object stores on loopback, with static credentials.

mod azurite;
mod gcs;
mod http;
mod listing;
mod minio;
mod mock;
mod proxy;
mod sshd;

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

pub use azurite::Azurite;
pub use gcs::Gcs;
pub use minio::Minio;
pub use mock::Mock;
pub use proxy::{Fault, FaultyProxy, Request};
pub use sshd::Sshd;

use crate::process::Background;
use crate::wait_until;

/// Starts a server that logs into `dir`, and waits until it is `ready`.
#[track_caller]
fn start_server(command: &mut Command, dir: &Path, ready: impl Fn() -> bool) -> Background {
    let path = dir.join("server.log");
    let log = File::create(&path).expect("create the log");
    command.stdout(log.try_clone().expect("share the log")).stderr(log);
    let program = command.get_program().display().to_string();
    let mut server =
        Background(command.spawn().unwrap_or_else(|error| panic!("cannot run {program}: {error}")));
    wait_until(&format!("{program} is ready"), || {
        let running = matches!(server.0.try_wait(), Ok(None));
        assert!(running, "{program} exited:\n{}", fs::read_to_string(&path).unwrap_or_default());
        ready()
    });
    server
}
