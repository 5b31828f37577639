//! The jobs that pgreel does, one module each.
//!
//! Nothing here prints. A job returns a report, tells a [`Progress`](pgreel_base::Progress) how far it is, and warns
//! through `tracing`. [`describe`] gives a failure's kind, message, detail and hint.
//!
//! A job imports no other, except that those which need a restored copy use [`restore`]. What they share of a
//! cluster's past is in `pgreel-history` and `pgreel-snapshot`.

pub mod archive;
pub mod backup;
pub mod changes;
pub mod check;
pub mod clusters;
pub mod drill;
pub mod expire;
pub mod extract;
pub mod fetch;
pub mod inspect;
pub mod intake;
pub mod merge;
pub mod past;
pub mod receive;
pub mod restore;
pub mod setup;
pub mod status;
pub mod sync;
pub mod timeline;
pub mod undo;
pub mod verify;

mod conf;
mod copies;
mod damage;
mod datadir;
mod debian;
mod failure;
mod mending;
mod outside;
mod releases;
mod replay;
mod scratch;
mod script;
mod seal;
mod session;
mod set_aside;
mod text;
mod typed_name;
mod verbatim;
mod wal_settings;

pub use clusters::choose_cluster;
pub use failure::describe;
pub use scratch::ensure_scratch_had_room;
pub use text::shell_text;
pub use typed_name::spelled_name;
