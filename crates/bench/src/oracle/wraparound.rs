//! A workload that needs pgreel's own formats, to do what `pg_resetwal` does for servers that come without it.

use std::fs::{self, File};

use anyhow::Result;
use pgreel_datadir::{ControlFile, PAGE_SIZE};
use pgreel_testkit::{Cluster, Recording, Run, Workload, file_names, is_segment_name};
use pgreel_wal::typed::xlog;
use pgreel_wal::write::{Identity, NewRecord, Writer};
use pgreel_wal::{Rmgr, Segment};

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
        set_counters(run, next).expect("set the counters");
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

/// Starts the WAL of a stopped cluster anew, with a checkpoint in which `next` is the next transaction, multixact and
/// member offset.
fn set_counters(cluster: &Cluster, next: u32) -> Result<()> {
    let control_path = cluster.data_dir().join(ControlFile::PATH);
    let mut control = ControlFile::parse(&fs::read(&control_path)?)?;
    let (major, segment_size) = (control.major(), control.segment_size());
    let identity = Identity { segment_size, ..Identity::new(major, control.system_id()) };
    let number = segment_size.number_of(control.checkpoint_lsn()) + 2;
    let mut writer = Writer::new(Vec::new(), identity, number);

    let mut checkpoint = *control.checkpoint();
    checkpoint.redo.set(writer.next_lsn().0);
    checkpoint.next_xid.set(next.into());
    checkpoint.next_multi.set(next);
    checkpoint.oldest_multi.set(next);
    checkpoint.next_multi_offset.set(next.into());
    writer.append(
        &NewRecord::new(Rmgr::XLOG, xlog::CHECKPOINT_SHUTDOWN).main_data(&checkpoint.to_bytes(major)),
    )?;
    control.set_shutdown(&checkpoint);

    for name in file_names(&cluster.wal_dir()).iter().filter(|name| is_segment_name(name)) {
        fs::remove_file(cluster.wal_dir().join(name))?;
    }
    let name = Segment { timeline: identity.timeline, number }.name(segment_size);
    fs::write(cluster.wal_dir().join(name.to_string()), writer.finish()?)?;
    fs::write(control_path, control.to_bytes())?;

    let (offsets_per_page, member_digits) =
        if major.has_full_multixact_offsets() { (1024, 15) } else { (2048, 4) };
    for (slru, per_page, digits) in [
        ("pg_xact", 32768, 4),
        ("pg_multixact/offsets", offsets_per_page, 4),
        ("pg_multixact/members", 1636, member_digits),
    ] {
        let page = next / per_page;
        let file = File::create(cluster.data_dir().join(format!("{slru}/{:0digits$X}", page / 32)))?;
        file.set_len(u64::from(page % 32 + 1) * PAGE_SIZE as u64)?;
    }
    Ok(())
}
