//! Names for the numbers in WAL.
//!
//! [`Catalogs`] holds the rows of the few system catalogs that name things. It starts from a backup, or from nothing,
//! and a [`Follower`] keeps it up to date with the WAL. What cannot be known is absent, never guessed.

mod ancestry;
mod catalogs;
mod files;
mod follower;
mod heap;
mod load;
mod logins;
mod row;

pub use ancestry::{TEMPLATE_CATALOG, ancestry_in, ancestry_in_backups};
pub use catalogs::{Catalogs, Name};
pub use files::CatalogFiles;
pub use follower::{Edit, Follower};
pub use logins::LoginCatalog;
pub use row::{Catalog, RelationKind, Row};

/// Lower OIDs and file numbers are the system's own.
pub const FIRST_USER_OID: u32 = 16384;

/// Whether the relation with this oid or file number holds users' data. Of the catalogs, `pg_largeobject` does.
pub fn holds_user_data(number: u32) -> bool {
    const LARGE_OBJECTS: u32 = 2613;
    number >= FIRST_USER_OID || number == LARGE_OBJECTS
}
