//! The symbols that PostgreSQL looks up, in each major's shape. No panic gets past them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, OnceLock, TryLockError};

use crate::archiver::Archiver;
use crate::{abi, postgres, settings};

static ARCHIVER: Mutex<Option<Archiver>> = Mutex::new(None);

/// `Pg_magic_struct`. Before PostgreSQL 18 it ends at `name`.
#[repr(C)]
struct Magic {
    len: c_int,
    version: c_int,
    function_max_args: c_int,
    index_max_keys: c_int,
    name_data_len: c_int,
    float8_by_value: c_int,
    abi_extra: [u8; 32],
    name: Option<&'static u8>,
    module_version: Option<&'static u8>,
}

/// Claims to be built for the server that asks, if its major is known. Any other is told the nearest known one,
/// and refuses the library with both numbers.
#[unsafe(no_mangle)]
extern "C" fn Pg_magic_func() -> &'static Magic {
    static MAGIC: OnceLock<Magic> = OnceLock::new();
    MAGIC.get_or_init(|| {
        let abi = abi::of_server();
        Magic {
            len: if abi.magic_has_name { size_of::<Magic>() } else { std::mem::offset_of!(Magic, name) }
                as c_int,
            version: abi.major * 100,
            function_max_args: 100,
            index_max_keys: 32,
            name_data_len: 64,
            float8_by_value: cfg!(target_pointer_width = "64").into(),
            abi_extra: settings::padded(b"PostgreSQL"),
            name: b"pgreel\0".first(),
            module_version: None,
        }
    })
}

/// Runs in any process that loads the library, such as a session that runs `LOAD`.
#[unsafe(no_mangle)]
extern "C" fn _PG_init() {
    if catch_unwind(settings::define).is_err() {
        postgres::warn("pgreel could not define its settings", None);
    }
}

/// `ArchiveModuleCallbacks` of PostgreSQL 15.
#[repr(C)]
struct StatelessCallbacks {
    check_configured: Option<extern "C" fn() -> bool>,
    archive_file: unsafe extern "C" fn(*const c_char, *const c_char) -> bool,
    shutdown: extern "C" fn(),
}

/// `ArchiveModuleCallbacks` from PostgreSQL 16 on.
#[repr(C)]
struct Callbacks {
    startup: Option<extern "C" fn(*mut c_void)>,
    check_configured: Option<extern "C" fn(*mut c_void) -> bool>,
    archive_file: unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> bool,
    shutdown: extern "C" fn(*mut c_void),
}

/// Runs in the archiver alone. PostgreSQL 15 passes a struct to fill and ignores the result; later majors pass
/// nothing, which leaves `stateless` as garbage, and take the result.
#[unsafe(no_mangle)]
unsafe extern "C" fn _PG_archive_module_init(stateless: *mut StatelessCallbacks) -> &'static Callbacks {
    if !abi::of_server().callbacks_have_state {
        // SAFETY: this major passes a pointer to a struct of this layout.
        unsafe { stateless.write(StatelessCallbacks { check_configured: None, archive_file, shutdown }) };
    }
    // Making the archiver now has it listen for shutdown from the start.
    with_archiver(|_| ());
    &Callbacks {
        startup: None,
        check_configured: None,
        archive_file: archive_file_with_state,
        shutdown: shutdown_with_state,
    }
}

unsafe extern "C" fn archive_file(name: *const c_char, path: *const c_char) -> bool {
    // SAFETY: PostgreSQL passes two C strings that outlive the call.
    let (name, path) = unsafe { (CStr::from_ptr(name), CStr::from_ptr(path)) };
    with_archiver(|archiver| archiver.archive(&name.to_string_lossy(), &path.to_string_lossy()))
        .unwrap_or(false)
}

unsafe extern "C" fn archive_file_with_state(
    _: *mut c_void,
    name: *const c_char,
    path: *const c_char,
) -> bool {
    // SAFETY: the arguments are the same in every major.
    unsafe { archive_file(name, path) }
}

extern "C" fn shutdown() {
    with_archiver(Archiver::stop_worker);
}

extern "C" fn shutdown_with_state(_: *mut c_void) {
    shutdown();
}

fn with_archiver<T>(action: impl FnOnce(&mut Archiver) -> T) -> Option<T> {
    let mut archiver = match ARCHIVER.try_lock() {
        Ok(archiver) => archiver,
        Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
        // The process is exiting from inside one of our calls to the server. Its worker dies with it.
        Err(TryLockError::WouldBlock) => return None,
    };
    let outcome = catch_unwind(AssertUnwindSafe(|| action(archiver.get_or_insert_with(Archiver::new))));
    if outcome.is_err() {
        postgres::warn("pgreel's archive module panicked", Some("This is a bug in pgreel."));
    }
    outcome.ok()
}
