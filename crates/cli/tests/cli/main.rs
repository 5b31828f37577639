//! The `pgreel` binary against real servers. Tests that guard against a known way of losing data say so in a comment.

mod round_trip;
mod support;
