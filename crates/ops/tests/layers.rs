//! The structure that `docs/architecture.md` describes.

use std::fs;
use std::path::{Path, PathBuf};

const JOBS: [&str; 16] = [
    "archive", "backup", "check", "drill", "expire", "extract", "fetch", "inspect", "merge", "receive",
    "restore", "setup", "status", "sync", "undo", "verify",
];

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|ending| ending == "sql") => Vec::new(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

/// The modules of this crate that a source file names.
fn imports(source: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let paths = source.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split(';').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.filter_map(|path| path.trim_start().split(|c| !is_word(c)).next()).collect()
}

#[test]
fn no_job_imports_another_but_for_a_drill_which_restores() {
    assert_eq!(imports("use crate::{a, b::c}; crate::d::e()"), ["a", "b", "d"]);
    for job in JOBS {
        for path in sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(job)) {
            for other in imports(&fs::read_to_string(&path).unwrap()) {
                let is_allowed =
                    other == job || !JOBS.contains(&other) || (job, other) == ("drill", "restore");
                assert!(is_allowed, "{} imports {other}", path.display());
            }
        }
    }
}
