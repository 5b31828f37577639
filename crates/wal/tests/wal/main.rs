//! The reader and the writer, against each other and against PostgreSQL.

mod boundaries;
mod craft;
mod damage;
mod postgres;
mod round_trip;
