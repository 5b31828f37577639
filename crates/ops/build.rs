//! Compiles the shim into `$OUT_DIR/shim.so`, for `past` to carry.
//!
//! Stable Cargo cannot depend on another crate's shared library, so this calls rustc itself.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

const SOURCES: &str = "../shim/src";

fn main() {
    println!("cargo::rerun-if-changed={SOURCES}");
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("Cargo sets {name}"));
    let library = PathBuf::from(variable("OUT_DIR")).join("shim.so");

    // RUSTFLAGS are left out: a sanitizer or coverage does not belong inside a server.
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["--crate-name=pgreel_shim", "--crate-type=cdylib", "--edition=2024"]);
    rustc.args(["-Copt-level=s", "-Ccodegen-units=1", "-Cstrip=symbols", "-Cpanic=abort"]);
    // musl targets link statically unless told otherwise, and then cannot make a shared library.
    rustc.arg("-Ctarget-feature=-crt-static").arg("--target").arg(variable("TARGET"));
    if let Some(linker) = env::var_os("RUSTC_LINKER") {
        rustc.arg(OsString::from_iter(["-Clinker=".into(), linker]));
    }
    let status = rustc.arg(format!("{SOURCES}/lib.rs")).arg("-o").arg(&library).status().expect("run rustc");
    assert!(status.success(), "the shim did not compile");
}
