//! `pgreel.so`, the archive module: the only part of pgreel that runs inside PostgreSQL.
//!
//! A crash in the archiver can take the server down, so the module does no archiving. It starts
//! `EXECUTABLE [--repo R] [--config C] wal worker` in the data directory, writes it one path per line, and reads
//! one line for each: `ok NAME` once the file is durable, or `error MESSAGE`. The worker exits when its input ends.
//!
//! | Setting | Meaning |
//! |---|---|
//! | `pgreel.repo`, `pgreel.config` | Passed to the worker, if set. |
//! | `pgreel.executable` | The worker's program. By default the binary that installed the module. |
//! | `pgreel.stall_timeout` | How long a worker that archives nothing may hold up a shutdown or a reload. |
//!
//! One build serves PostgreSQL 15 to 19, so it imports only symbols that all of them export.

#[cfg(not(all(
    target_os = "linux",
    not(any(target_arch = "mips", target_arch = "mips64", target_arch = "sparc64"))
)))]
compile_error!("the archive module needs Linux with its generic signal numbers");

mod abi;
mod archiver;
#[allow(unsafe_code)]
mod entry;
#[allow(unsafe_code)]
mod os;
#[allow(unsafe_code)]
mod postgres;
#[allow(unsafe_code)]
mod settings;
mod worker;
