use crate::{Recording, Workload};

/// Ten equal databases, `tenant0` to `tenant9`, each of which changes a little after the backup.
pub const TENANTS: Workload =
    Workload { name: "tenants", sources: &[include_str!("tenants.rs")], prepare, load };

fn prepare(run: &mut Recording) {
    run.sql("create database tenant0");
    run.sql_in(
        "tenant0",
        format!(
            "create table visit as
               select n, now() - n * interval '1 s' as at, gen_random_uuid() as visitor, md5(n::text) as page
               from generate_series(1, {}) n;
             alter table visit add primary key (n);
             vacuum freeze visit",
            run.scaled(2_000_000)
        ),
    );
    for tenant in 1..10 {
        run.sql(format!("create database tenant{tenant} template tenant0 strategy file_copy"));
    }
}

fn load(run: &mut Recording) {
    for tenant in 0..10 {
        let update = format!("update visit set page = md5(page) where n <= {}", run.scaled(40_000));
        run.sql_in(&format!("tenant{tenant}"), update);
    }
}
