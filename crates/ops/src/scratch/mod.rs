//! A throwaway PostgreSQL server on a restored copy, cut off from everything but a private socket.
//!
//! [`Programs`] finds the server's programs. A [`ScratchDirectory`] holds the copies, and goes away with all that runs
//! in it, at the latest when the disk is down to its [`reserve`]. A [`Server`] recovers one copy, and [`Server::let_in`] gives a [`Login`] that no setting, rule or trigger of
//! the original can refuse or cut short.

mod directory;
mod guard;
mod login;
mod programs;
pub(crate) mod reserve;
mod server;

pub(crate) use directory::{Place, ScratchDirectory};
pub use guard::{clear_scratch_for_exit, clear_scratch_once_abandoned};
pub(crate) use login::Login;
pub(crate) use programs::Programs;
pub use reserve::ensure_scratch_had_room;
pub(crate) use server::Server;
