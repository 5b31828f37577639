//! A backup as people name it.

use std::str::FromStr;

use pgreel_base::Result;
use pgreel_history::ClusterHistory;
use pgreel_repo::Cluster;
use pgreel_repo::backup::BackupId;
use pgreel_wal::Timeline;

#[derive(Clone, Debug)]
pub enum BackupName {
    Id(BackupId),
    Latest,
}

impl FromStr for BackupName {
    type Err = String;

    fn from_str(text: &str) -> Result<BackupName, String> {
        if text.eq_ignore_ascii_case("latest") {
            Ok(BackupName::Latest)
        } else {
            text.parse().map(BackupName::Id)
        }
    }
}

impl BackupName {
    pub fn id_in(&self, cluster: &Cluster, timeline: Option<u32>) -> Result<BackupId> {
        match self {
            BackupName::Id(id) => Ok(id.clone()),
            BackupName::Latest => {
                Ok(ClusterHistory::take(cluster)?.latest_backup(timeline.map(Timeline))?.id.clone())
            }
        }
    }
}
