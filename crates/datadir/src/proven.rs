//! The releases of PostgreSQL that this build is proven against. The tests and the oracle run exactly these.
//!
//! To add a minor, change its number here and run `cargo xtask oracle`. The test kit includes this file, so it uses
//! nothing else.

/// The oldest and the newest minor of one major.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProvenMinors {
    pub major: u32,
    pub oldest: u32,
    pub newest: u32,
}

/// Oldest major first.
pub const PROVEN: [ProvenMinors; 5] = [
    // No build of 15.0 can be installed any more.
    ProvenMinors { major: 15, oldest: 1, newest: 20 },
    ProvenMinors { major: 16, oldest: 0, newest: 16 },
    ProvenMinors { major: 17, oldest: 0, newest: 12 },
    ProvenMinors { major: 18, oldest: 0, newest: 7 },
    ProvenMinors { major: 19, oldest: 0, newest: 0 },
];
