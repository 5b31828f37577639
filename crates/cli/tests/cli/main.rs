//! The `pgreel` binary against real servers.

mod archiver;
mod backups;
mod crafted;
mod fetching;
mod merging;
mod native;
mod pushing;
mod restoring;
mod round_trip;
mod settings;
mod status;
mod support;
mod targets;
mod timelines;
