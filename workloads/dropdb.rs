use crate::{Recording, Workload};

/// Databases of 500 partitions over 5 tablespaces, created, filled and dropped. PostgreSQL's replay of
/// each drop scans all of `shared_buffers`, so replay this one with a large setting.
///
/// Every replay uses the tablespace locations inside the corpus, so only one can run at a time.
pub const DROPDB: Workload =
    Workload { name: "dropdb", sources: &[include_str!("dropdb.rs")], prepare: |_| (), load };

const FILL: &str = r"
create table part (id int, note text) partition by hash (id);
select format('create table part%s partition of part for values with (modulus 500, remainder %s) tablespace space%s',
              g, g, 1 + g % 5) from generate_series(0, 499) g \gexec
insert into part select g, md5(g::text) from generate_series(1, 200000) g;";

const DROP_TABLES: &str = r"select format('drop table part%s', g) from generate_series(0, 499) g \gexec";

fn load(run: &mut Recording) {
    for space in 1..=5 {
        let location = run.out.join(format!("spaces/{space}"));
        std::fs::create_dir_all(&location).expect("create a tablespace's directory");
        run.sql(format!("create tablespace space{space} location '{}'", location.display()));
    }
    for round in 1..=run.scaled(10) {
        let tenant = format!("tenant{round}");
        run.sql(format!("create database {tenant}"));
        run.sql_in(&tenant, FILL);
        if round % 2 == 1 {
            run.sql_in(&tenant, DROP_TABLES);
        }
        run.sql(format!("drop database {tenant}"));
    }
    for space in 1..=5 {
        run.sql(format!("drop tablespace space{space}"));
    }
    run.sql("create table survivor as select g from generate_series(1, 1000) g");
}
