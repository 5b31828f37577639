//! Asking a running server about itself.

use anyhow::{Context, Result};
use pgreel_client::Connection;
use pgreel_repo::{Identity, SystemId};
use pgreel_wal::SegmentSize;

/// The value of a setting as the configuration gives it. `SHOW` has only "(disabled)" for `archive_command` while
/// archiving is off.
pub(crate) fn setting(session: &mut Connection, name: &str) -> Result<String> {
    let sql =
        "select coalesce((select reset_val from pg_settings where name = $1), current_setting($1, true))";
    Ok(session.query_value(sql, &[name])?.unwrap_or_default())
}

pub(crate) fn identify(session: &mut Connection) -> Result<Identity> {
    // The server shows the identifier as a signed number.
    let id =
        session.query_value("select system_identifier from pg_control_system()", &[])?.unwrap_or_default();
    let size = setting(session, "wal_segment_size")?.parse().ok().and_then(SegmentSize::new);
    Ok(Identity {
        system_id: SystemId(
            id.parse::<i64>().context("the server gave no system identifier")?.cast_unsigned(),
        ),
        major: session.major(),
        segment_size: size.context("the server gave no segment size")?,
    })
}
