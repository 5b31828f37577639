//! Which majors a test run covers.

use std::io::Write;
use std::sync::OnceLock;

use crate::Postgres;

/// The majors that pgreel supports.
pub const MAJORS: [u32; 4] = [15, 16, 17, 18];

/// The oldest minor of `major` that can be installed.
pub fn oldest_minor(major: u32) -> String {
    // conda-forge's 15.0 needs a libpq that is gone.
    format!("{major}.{}", u32::from(major == 15))
}

pub fn in_ci() -> bool {
    std::env::var("CI").is_ok_and(|value| value == "true")
}

/// The majors in `PGREEL_TEST_MAJORS`, or all, oldest first.
pub fn requested_majors() -> Vec<u32> {
    let Ok(list) = std::env::var("PGREEL_TEST_MAJORS") else { return MAJORS.to_vec() };
    let parse = |word: &str| match word.trim().parse() {
        Ok(major) if MAJORS.contains(&major) => major,
        _ => panic!("PGREEL_TEST_MAJORS holds {word:?}; it takes a list of {MAJORS:?}, such as 15,18"),
    };
    let mut majors: Vec<u32> = list.split(',').map(parse).collect();
    majors.sort_unstable();
    majors.dedup();
    majors
}

/// The installations to test, oldest first and at least one. A missing major is reported, and is a
/// failure in CI.
pub fn majors() -> Vec<Postgres> {
    static FOUND: OnceLock<Vec<Postgres>> = OnceLock::new();
    let find = |major| match Postgres::find(major) {
        Ok(postgres) => Some(postgres),
        Err(missing) if in_ci() => panic!("{missing}"),
        Err(missing) => {
            not_run(&missing.to_string());
            None
        }
    };
    let found = FOUND.get_or_init(|| requested_majors().into_iter().filter_map(find).collect());
    assert!(!found.is_empty(), "no PostgreSQL to test with");
    found.clone()
}

/// The newest installation to test, for behaviour that does not depend on the version.
pub fn newest() -> Postgres {
    majors().pop().expect("there is at least one major")
}

/// Runs `test` if this run covers `major`, and says so if not.
pub fn with_major(major: u32, test: impl FnOnce(&Postgres)) {
    match majors().iter().find(|postgres| postgres.major() == major) {
        Some(postgres) => test(postgres),
        None => not_run(&format!("PostgreSQL {major} is not among the majors of this run")),
    }
}

fn not_run(why: &str) {
    // Unlike `eprintln!`, this gets past the test harness's capture.
    let _ = writeln!(std::io::stderr(), "NOT RUN: {why}");
}

/// Makes the tests `NAME::pg15` to `NAME::pg18` of `fn NAME(postgres: &Postgres)`, so that majors run
/// side by side and fail apart.
#[macro_export]
macro_rules! test_each_major {
    ($name:ident) => {
        $crate::test_each_major!($name: pg15 15, pg16 16, pg17 17, pg18 18);
    };
    ($name:ident: $($test:ident $major:literal),*) => {
        mod $name {
            $(#[test]
            fn $test() {
                $crate::with_major($major, super::$name);
            })*
        }
    };
}
