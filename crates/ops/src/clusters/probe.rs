//! Asking a server which cluster it is, for a command that can do without the answer.

use std::time::Duration;

use anyhow::Result;
use pgreel_client::{ConnInfo, Connection, ErrorKind, Replication};
use pgreel_repo::SystemId;

use crate::session::identify;

/// The server may be the very thing that has failed, and a restore must not wait for it.
const PATIENCE: Duration = Duration::from_secs(5);

/// The server's cluster, or a line on why it gave none.
pub(super) fn probe(server: &ConnInfo) -> Result<SystemId, String> {
    let (answer, answered) = std::sync::mpsc::channel();
    let asked = server.clone();
    // No timeout of a socket covers the look-up of a name, so a thread that hangs is left behind.
    std::thread::spawn(move || answer.send(ask(&asked)));
    match answered.recv_timeout(PATIENCE) {
        Ok(answer) => answer.map_err(|error| match error.downcast_ref::<pgreel_client::Error>() {
            Some(error) => error.message().to_owned(),
            None => error.to_string(),
        }),
        Err(_) => Err(format!("the server ({server}) did not answer within {} s", PATIENCE.as_secs())),
    }
}

fn ask(server: &ConnInfo) -> Result<SystemId> {
    let failure = match Connection::connect(server) {
        Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error.into()),
        session => match session.map_err(Into::into).and_then(|mut session| identify(&mut session, None)) {
            Ok(identity) => return Ok(identity.system_id),
            Err(error) => error,
        },
    };
    // The role that takes backups may have a replication line in pg_hba.conf and no other.
    let identity = Replication::connect(server).and_then(|mut session| session.identify_system());
    identity.map(|identity| SystemId(identity.system_id)).map_err(|_| failure)
}
