use std::fs::File;

use crate::{Recording, Run, Workload};

/// Takes transaction ids, multixact ids and member offsets past 2³², truncates their SLRUs, and goes on.
pub const WRAPAROUND: Workload =
    Workload { name: "wraparound", sources: &[include_str!("wraparound.rs")], prepare, load };

/// Each turn of the loop makes a subtransaction, and a multixact of it and its parent.
const MULTIXACTS: &str = "
do $$ begin
  perform from shared for key share;
  for i in 1..3000 loop
    begin
      update shared set hits = hits + 1 where n = i;
    exception when raise_exception then end;
  end loop;
end $$;";

fn prepare(run: &mut Recording) {
    run.sql(
        "alter database template0 allow_connections true;
         create table shared (n int primary key, hits int) with (autovacuum_enabled = off);
         insert into shared select generate_series(1, 3000), 0;
         alter system set autovacuum = off",
    );
    // No step may be half the circle, and everything must be frozen before each.
    for next in [1_400_000_000, 2_800_000_000, u32::MAX - 4000] {
        freeze(run);
        run.cluster.stop();
        let mut reset = run.command("pg_resetwal");
        reset.arg(format!("--next-transaction-id={next}")).arg(format!("--multixact-ids={next},{next}"));
        reset.arg(format!("--multixact-offset={next}")).arg(run.data_dir()).succeed();
        for (slru, per_page) in
            [("pg_xact", 32768), ("pg_multixact/offsets", 2048), ("pg_multixact/members", 1636)]
        {
            let page = next / per_page;
            File::create(run.data_dir().join(format!("{slru}/{:04X}", page / 32)))
                .and_then(|file| file.set_len(u64::from(page % 32 + 1) * 8192))
                .expect("create an SLRU's segment");
        }
        run.cluster.start();
    }
    freeze(run);
    run.sql("alter system set track_commit_timestamp = on");
    run.cluster.restart();
}

fn load(run: &mut Recording) {
    for _ in 0..2 {
        run.script(MULTIXACTS);
        run.script(MULTIXACTS);
        freeze(run);
    }
    run.sql("alter database template0 allow_connections false");
    run.script(MULTIXACTS);
    run.sql("begin; update shared set hits = 0 where n = 1; prepare transaction 'in the second epoch'");
}

fn freeze(run: &Recording) {
    run.command("vacuumdb").args(["--all", "--freeze", "--quiet"]).succeed();
}
