//! Reads the write-ahead log of PostgreSQL 15 to 18.
