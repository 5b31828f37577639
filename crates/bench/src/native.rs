//! PostgreSQL's own C routines, as peers.
//!
//! They come from the static libraries of an installation, which are linked into a shared object at run time.
//! So the workspace builds without them, and they are compiled just as that server is.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::path::PathBuf;

use anyhow::{Context, Result};
use libloading::Library;
use pgreel_pglz::Strategy;
use pgreel_testkit::{Postgres, Run, command, scratch, tools};

/// Loads `symbols` from one of the server's static libraries, for the rest of the process's life. This drops root.
fn load<const N: usize>(postgres: &Postgres, name: &str, symbols: [&str; N]) -> Result<[*const c_void; N]> {
    let file = format!("{name}_shlib.a");
    let archive = ["--libdir", "--pkglibdir"]
        .into_iter()
        .map(|option| PathBuf::from(postgres.config(option)).join(&file))
        .find(|path| path.exists())
        .with_context(|| {
            format!("PostgreSQL {postgres} has no {file}\n  hint: install its development package")
        })?;
    let (cc, dir) = (tools::system_program("cc", "gcc")?, scratch());
    let object = dir.path().join(format!("{name}.so"));
    let wanted = symbols.map(|symbol| format!("-Wl,-u,{symbol}"));
    command(cc).args(["-shared", "-o"]).arg(&object).args(wanted).arg(archive).succeed();

    // SAFETY: the object holds a few pure functions and no initialisers.
    let library = Box::leak(Box::new(unsafe { Library::new(&object) }?));
    let mut addresses = [std::ptr::null(); N];
    for (address, symbol) in addresses.iter_mut().zip(symbols) {
        // SAFETY: any symbol can be taken as an address.
        *address =
            *unsafe { library.get(symbol.as_bytes()) }.with_context(|| format!("{file} lacks {symbol}"))?;
    }
    Ok(addresses)
}

type Compress = unsafe extern "C" fn(*const u8, i32, *mut u8, *const c_void) -> i32;
type Decompress = unsafe extern "C" fn(*const u8, i32, *mut u8, i32, bool) -> i32;
type Checksum = unsafe extern "C" fn(u32, *const u8, usize) -> u32;

/// The server's pglz. Its compressor has global state, and the raw pointers keep this on one thread.
pub struct Pglz {
    compress: Compress,
    decompress: Decompress,
    default: *const c_void,
    always: *const c_void,
}

impl Pglz {
    /// How far past the input's length the compressor may write.
    pub const SLACK: usize = 4;

    pub fn load(postgres: &Postgres) -> Result<Self> {
        let symbols = ["pglz_compress", "pglz_decompress", "PGLZ_strategy_default", "PGLZ_strategy_always"];
        let [compress, decompress, default, always] = load(postgres, "libpgcommon", symbols)?;
        // SAFETY: these are the types in `pg_lzcompress.h`, where the strategies are pointer variables.
        Ok(unsafe {
            Self {
                compress: std::mem::transmute::<*const c_void, Compress>(compress),
                decompress: std::mem::transmute::<*const c_void, Decompress>(decompress),
                default: *default.cast(),
                always: *always.cast(),
            }
        })
    }

    pub fn compress(&self, strategy: Strategy, input: &[u8], out: &mut [u8]) -> Option<usize> {
        assert!(out.len() >= input.len() + Self::SLACK);
        let strategy = if strategy == Strategy::Always { self.always } else { self.default };
        // SAFETY: `out` has the room that the function asks for.
        unsafe { (self.compress)(input.as_ptr(), length(input), out.as_mut_ptr(), strategy) }.try_into().ok()
    }

    pub fn decompress(&self, input: &[u8], out: &mut [u8]) -> bool {
        // SAFETY: the lengths are those of the slices, and the callers pass only whole streams.
        unsafe { (self.decompress)(input.as_ptr(), length(input), out.as_mut_ptr(), length(out), true) >= 0 }
    }
}

fn length(bytes: &[u8]) -> i32 {
    bytes.len().try_into().expect("less than 2 GB")
}

/// The server's slice-by-8 CRC-32C.
pub struct SliceBy8(Checksum);

impl SliceBy8 {
    pub fn load(postgres: &Postgres) -> Result<Self> {
        let [update] = load(postgres, "libpgport", ["pg_comp_crc32c_sb8"])?;
        // SAFETY: this is the type in `pg_crc32c.h`.
        Ok(Self(unsafe { std::mem::transmute::<*const c_void, Checksum>(update) }))
    }

    pub fn update(&self, state: u32, bytes: &[u8]) -> u32 {
        // SAFETY: the length is that of the slice.
        unsafe { self.0(state, bytes.as_ptr(), bytes.len()) }
    }
}
