//! What records do to single pages.
