//! The flags for what the server on the past may use of this host.

use std::path::PathBuf;

use anyhow::Result;
use pgreel_ops::past::Request;

use crate::input;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct HostFlags {
    /// Where to make the scratch directory [default: TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// The directory of PostgreSQL's programs [default: PATH, then the usual places]
    #[arg(long, value_name = "DIR", env = "PGREEL_BINDIR")]
    bindir: Option<PathBuf>,
    /// The most disk for pages that were replayed [default: 4GB]
    #[arg(long, value_name = "SIZE", value_parser = input::size)]
    cache: Option<u64>,
    /// Give the server a setting, as in shared_preload_libraries=timescaledb; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = input::setting)]
    set: Vec<(String, String)>,
    #[command(flatten)]
    memory: super::Memory,
}

impl HostFlags {
    pub fn request(self, settings: &Settings) -> Result<Request> {
        Ok(Request {
            bindir: settings.bindir(self.bindir),
            scratch: settings.scratch(self.scratch),
            memory: self.memory.bytes(settings),
            cache: self.cache.or(settings.defaults().cache).unwrap_or(4 << 30),
            settings: [settings.defaults().open_set.clone(), self.set].concat(),
            executable: crate::settings::executable()?,
        })
    }
}
