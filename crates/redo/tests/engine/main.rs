//! The engine on crafted WAL, for what a healthy server never writes or writes too rarely. That it agrees with
//! PostgreSQL on real WAL is the oracle's business.

mod comparison;
mod effort;
mod fixture;
mod model;
mod promotion;
mod refusals;
