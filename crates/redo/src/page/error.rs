//! The two ways in which page redo gives up.

/// A record that is not fully understood. It is found before any page is touched, so PostgreSQL can take over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsupported {
    #[error("its kind is unknown")]
    Kind,
    #[error("it has unknown or contradictory flags")]
    Flags,
    #[error("it does not reference the expected blocks")]
    Blocks,
    #[error("its data does not have the expected length")]
    Length,
}

/// A page that a record cannot be applied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PageError {
    #[error("the record is not understood: {0}")]
    Record(#[from] Unsupported),
    #[error("the page image cannot be restored")]
    Image,
    #[error("the page is missing or was never initialised")]
    Uninitialised,
    #[error("the page's header, special area or contents are not laid out as expected")]
    Layout,
    #[error("item {0} is missing, damaged or not what the record expects")]
    Item(u16),
    #[error("the page has no room for the change")]
    Full,
    #[error("the GIN page has the format of PostgreSQL 9.3 or older")]
    OldGinFormat,
}
