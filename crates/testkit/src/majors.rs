//! Which majors a test run covers.

use std::io::Write;
use std::sync::OnceLock;

use crate::Postgres;

#[path = "../../datadir/src/proven.rs"]
mod proven;

use proven::{PROVEN, ProvenMinors};

#[doc(hidden)]
pub const MAJOR_COUNT: usize = PROVEN.len();

/// The majors that pgreel supports, oldest first.
pub fn all_majors() -> [u32; PROVEN.len()] {
    PROVEN.map(|minors| minors.major)
}

fn minors_of(major: u32) -> ProvenMinors {
    let found = PROVEN.into_iter().find(|minors| minors.major == major);
    found.unwrap_or_else(|| panic!("PostgreSQL {major} is not one of {:?}", all_majors()))
}

/// The oldest release of `major` that is tested.
pub fn oldest_minor(major: u32) -> String {
    format!("{major}.{}", minors_of(major).oldest)
}

/// The release that stands for `major` in tests.
pub fn newest_minor(major: u32) -> String {
    format!("{major}.{}", minors_of(major).newest)
}

pub fn in_ci() -> bool {
    std::env::var("CI").is_ok_and(|value| value == "true")
}

/// The majors in `PGREEL_TEST_MAJORS`, or all, oldest first.
pub fn requested_majors() -> Vec<u32> {
    let all = all_majors();
    let Ok(list) = std::env::var("PGREEL_TEST_MAJORS") else { return all.to_vec() };
    let parse = |word: &str| match word.trim().parse() {
        Ok(major) if all.contains(&major) => major,
        _ => panic!("PGREEL_TEST_MAJORS holds {word:?}; it takes a list of {all:?}, such as 15,18"),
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

/// The newest installation that has a client program. If none has, the test is reported as not run.
pub fn newest_with(program: &str) -> Option<Postgres> {
    majors().into_iter().rfind(|postgres| !postgres.lacks(program))
}

/// The newest installation that has a method of `wal_compression`, in any minor. If none has, the test is reported as
/// not run.
pub fn newest_with_compression(method: &str) -> Option<Postgres> {
    let builds = |postgres: Postgres| {
        let others: Vec<_> = Postgres::installed(&postgres.major().to_string()).collect();
        [postgres].into_iter().chain(others)
    };
    let found = majors().into_iter().rev().flat_map(builds).find(|postgres| postgres.has_compression(method));
    if found.is_none() {
        not_run(&format!("no installation of this run has wal_compression = {method}"));
    }
    found
}

/// The oldest and the newest release of the newest major that has more than one.
pub fn minor_upgrade() -> Option<(Postgres, Postgres)> {
    let has_several = |new: &Postgres| oldest_minor(new.major()) != new.to_string();
    let Some(new) = majors().into_iter().rfind(has_several) else {
        not_run("no major of this run has two releases");
        return None;
    };
    Some((oldest_release(&new), new))
}

/// Two installations between which `pg_upgrade`, the second's, works.
///
/// The first is an oldest minor, because the second may borrow its `pg_upgrade` from an earlier release. A release
/// cannot take over from one that came out after it: 15.20 gives each column the option `pg_attver`, which 18.6 refuses.
pub fn major_upgrade() -> Option<(Postgres, Postgres)> {
    let new = newest_with("pg_upgrade")?;
    Some((oldest_release(&majors()[0]), new))
}

fn oldest_release(postgres: &Postgres) -> Postgres {
    Postgres::find(oldest_minor(postgres.major())).unwrap_or_else(|missing| panic!("{missing}"))
}

/// Runs `test` if this run covers `major`, and says so if not.
pub fn with_major(major: u32, test: impl FnOnce(&Postgres)) {
    match majors().iter().find(|postgres| postgres.major() == major) {
        Some(postgres) => test(postgres),
        None => not_run(&format!("PostgreSQL {major} is not among the majors of this run")),
    }
}

pub(crate) fn not_run(why: &str) {
    // Unlike `eprintln!`, this gets past the test harness's capture.
    let _ = writeln!(std::io::stderr(), "NOT RUN: {why}");
}

/// Makes the tests `NAME::pg15` to `NAME::pg19` of `fn NAME(postgres: &Postgres)`, so that majors run
/// side by side and fail apart.
#[macro_export]
macro_rules! test_each_major {
    ($name:ident) => {
        $crate::test_each_major!($name: pg15 15, pg16 16, pg17 17, pg18 18, pg19 19);
    };
    ($name:ident: $($test:ident $major:literal),*) => {
        mod $name {
            const _: () = assert!([$($major),*].len() == $crate::MAJOR_COUNT, "a major has no test");
            $(#[test]
            fn $test() {
                $crate::with_major($major, super::$name);
            })*
        }
    };
}
