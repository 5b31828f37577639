//! The `pgreel` binary against real servers.

mod archiver;
mod backups;
mod crafted;
mod faults;
mod fetching;
mod frozen;
mod guide;
mod incrementals;
mod inspecting;
mod merging;
mod native;
mod pushing;
mod receive;
mod restoring;
mod retention;
mod round_trip;
mod settings;
mod status;
mod storage;
mod support;
mod tail;
mod targets;
mod timelines;
mod verifying;
