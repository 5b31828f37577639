//! Noticing that nobody uses the server any more.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pgreel_client::Connection;

use super::Past;

/// Null while another client is connected. Sessions that have come and gone between two looks show in the number.
const USE: &str =
    "select case when sum(numbackends) = 1 then sum(sessions) end from pg_catalog.pg_stat_database";

impl Past {
    /// Returns when no client has been connected for so long. Fails if the server stops, or does not answer for as long.
    pub fn wait_until_idle(&self, limit: Duration) -> Result<()> {
        let (mut own, mut sessions) = (None, None);
        let (mut last_use, mut last_answer) = (Instant::now(), Instant::now());
        loop {
            std::thread::sleep((limit / 4).min(Duration::from_secs(1)));
            ensure!(self.login.is_running(), "the server has stopped");
            match self.look(&mut own) {
                Ok(now) => {
                    last_answer = Instant::now();
                    if now.is_none() || now != sessions {
                        (last_use, sessions) = (last_answer, now);
                    } else if last_use.elapsed() >= limit {
                        return Ok(());
                    }
                }
                Err(error) if last_answer.elapsed() >= limit => {
                    return Err(error.context("cannot tell whether the server is still used"));
                }
                // The store may be out of reach for a moment, or a user may have ended this session.
                Err(error) => tracing::debug!("cannot count the clients: {error}"),
            }
        }
    }

    /// Keeps its session for the next look, unless this one fails.
    fn look(&self, own: &mut Option<Connection>) -> Result<Option<String>> {
        let mut session = own.take().map_or_else(|| self.connect(self.any_database()), Ok)?;
        let sessions = session.query_value(USE, &[])?;
        *own = Some(session);
        Ok(sessions)
    }
}
