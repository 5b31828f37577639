//! The flags that `diff` and `undo` have in common.

use anyhow::Result;
use pgreel_history::{ClusterHistory, FullXid};
use pgreel_ops::changes::Request;
use pgreel_wal::Timeline;

use super::host_flags::HostFlags;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct TransactionFlags {
    /// The transaction, as `pgreel wal events` lists it
    #[arg(long)]
    xid: FullXid,
    /// Only the rows of this table and its partitions; may be repeated
    #[arg(long, value_name = "NAME")]
    table: Vec<String>,
    /// Follow this timeline [default: the latest]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    timeline: Option<u32>,
    #[command(flatten)]
    host: HostFlags,
}

impl TransactionFlags {
    pub fn request(self, settings: &Settings) -> Result<(ClusterHistory, Request)> {
        let cluster = settings.cluster()?;
        let request = Request {
            xid: self.xid,
            timeline: self.timeline.map(Timeline),
            tables: self.table,
            host: self.host.request(settings)?,
        };
        Ok((ClusterHistory::take(&cluster)?, request))
    }
}
