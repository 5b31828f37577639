//! What differs between the majors' interfaces for modules.
//!
//! The module is compiled alone, with no other crate, so it cannot share the table of the WAL's formats.

use std::ffi::c_int;

use crate::postgres;

#[derive(Clone, Copy)]
pub struct Abi {
    pub major: c_int,
    /// `Pg_magic_struct` ends with the module's name and version.
    pub magic_has_name: bool,
    /// The archive callbacks take a pointer to their state.
    pub callbacks_have_state: bool,
    /// `GUC_UNIT_MS`.
    pub unit_ms: c_int,
}

const KNOWN: [Abi; 5] = [
    Abi { major: 15, magic_has_name: false, callbacks_have_state: false, unit_ms: 0x1_0000 },
    Abi { major: 16, magic_has_name: false, callbacks_have_state: true, unit_ms: 0x1000_0000 },
    Abi { major: 17, magic_has_name: false, callbacks_have_state: true, unit_ms: 0x1000_0000 },
    Abi { major: 18, magic_has_name: true, callbacks_have_state: true, unit_ms: 0x1000_0000 },
    Abi { major: 19, magic_has_name: true, callbacks_have_state: true, unit_ms: 0x1000_0000 },
];

/// The interface of the running server or, if its major is unknown, the nearest known one.
pub fn of_server() -> Abi {
    let major = postgres::major();
    KNOWN.into_iter().rfind(|abi| abi.major <= major).unwrap_or(KNOWN[0])
}
