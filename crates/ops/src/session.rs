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

/// The server's cluster, which must be the `wanted` one.
pub(crate) fn identify(session: &mut Connection, wanted: Option<SystemId>) -> Result<Identity> {
    // The server shows the identifier as a signed number.
    let id =
        session.query_value("select system_identifier from pg_control_system()", &[])?.unwrap_or_default();
    let system_id =
        SystemId(id.parse::<i64>().context("the server gave no system identifier")?.cast_unsigned());
    if let Some(wanted) = wanted.filter(|&wanted| wanted != system_id) {
        return Err(crate::clusters::contradiction("the server", system_id, wanted).into());
    }
    let size = setting(session, "wal_segment_size")?.parse().ok().and_then(SegmentSize::new);
    Ok(Identity {
        system_id,
        major: session.major(),
        segment_size: size.context("the server gave no segment size")?,
    })
}

/// A file of the data directory, if it is there. This needs a superuser.
pub(crate) fn read_file(session: &mut Connection, path: &str) -> Result<Option<Vec<u8>>> {
    let sql = "select encode(pg_read_binary_file($1, 0, (pg_stat_file($1, true)).size, true), 'hex')";
    Ok(session.query_value(sql, &[path])?.map(hex::decode).transpose()?)
}

/// For a restored copy that is now treated as the real thing.
pub(crate) fn warn_if_inert(session: &mut Connection) -> Result<()> {
    if !setting(session, "pgreel_restore.inert")?.is_empty() {
        let warning =
            pgreel_base::refused!("this server is an inert copy: it runs no subscription or scheduled job");
        tracing::warn!("{}", warning.with_hint("run `pgreel restore DATADIR --activate`, then restart it."));
    }
    Ok(())
}
