use crate::{Recording, Workload};

/// Whatever makes, moves, cuts or removes files: databases by both strategies, tablespaces, mapped catalogs,
/// unlogged relations and truncations, each with work just before and after it.
pub const DATABASES: Workload = Workload {
    name: "databases",
    sources: &[include_str!("databases.rs"), SCRIPT],
    prepare: |run| run.script(halves().0),
    load,
};

const SCRIPT: &str = include_str!("databases.sql");

fn halves() -> (&'static str, &'static str) {
    SCRIPT.split_once("\n-- backup\n").expect("the script has two halves")
}

fn load(run: &mut Recording) {
    for name in ["kept", "gone"] {
        std::fs::create_dir_all(run.out.join("spaces").join(name)).expect("create a tablespace's directory");
    }
    run.script(halves().1);
}
