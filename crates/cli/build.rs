//! Compiles the archive module into `$OUT_DIR/pgreel.so`, for the binary to carry.
//!
//! Stable Cargo cannot depend on another crate's shared library, so this calls rustc itself.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const SOURCES: &str = "../module/src";
const SLOT_MARKER: &[u8] = b"PGREEL-EXECUTABLE-SLOT:";

fn main() {
    println!("cargo::rerun-if-changed={SOURCES}");
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("Cargo sets {name}"));
    let library = PathBuf::from(variable("OUT_DIR")).join("pgreel.so");

    // RUSTFLAGS are left out: a sanitizer, coverage or `panic=abort` does not belong inside a server.
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["--crate-name=pgreel_module", "--crate-type=cdylib", "--edition=2024"]);
    rustc.args(["-Copt-level=s", "-Ccodegen-units=1", "-Cstrip=symbols", "-Cpanic=unwind"]);
    // musl targets link statically unless told otherwise, and then cannot make a shared library.
    rustc.arg("-Ctarget-feature=-crt-static").arg("--target").arg(variable("TARGET"));
    if let Some(linker) = env::var_os("RUSTC_LINKER") {
        rustc.arg(OsString::from_iter(["-Clinker=".into(), linker]));
    }
    let status = rustc.arg(format!("{SOURCES}/lib.rs")).arg("-o").arg(&library).status().expect("run rustc");
    assert!(status.success(), "the archive module did not compile");

    let bytes = fs::read(&library).expect("read the archive module");
    let slots = bytes.windows(SLOT_MARKER.len()).filter(|&window| window == SLOT_MARKER).count();
    assert_eq!(slots, 1, "`module install` needs exactly one slot for the executable's path");
}
