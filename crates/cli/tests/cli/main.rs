//! The `pgreel` binary against real servers.

mod archiver;
mod backups;
mod crafted;
mod fetching;
mod guide;
mod inspecting;
mod merging;
mod native;
mod pushing;
mod receive;
mod restoring;
mod round_trip;
mod settings;
mod status;
mod support;
mod tail;
mod targets;
mod timelines;
