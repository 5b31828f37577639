//! The main job, as an operator does it.

use pgreel_testkit::{Cluster, majors};

use crate::support::Repo;

#[test]
fn a_dropped_table_comes_back_on_every_major() {
    for postgres in majors() {
        let repo = Repo::new();
        let mut server = Cluster::builder(&postgres).segment_size_mb(1).start();
        let pgreel = repo.pgreel.server(&server);
        pgreel.run(["module", "install", &repo.path("lib")]).success();
        let setup = pgreel.json(["setup", "--module", &repo.path("lib")]);
        assert_eq!((&setup["module"], &setup["restart_needed"]), (&true.into(), &true.into()));
        pgreel.run(["check"]).code(1).stderr_has("restart the server");
        server.restart();
        pgreel.run(["check"]).success();
        assert_eq!(server.sql("show archive_timeout"), "1min");
        assert_eq!(pgreel.json(["setup", "--module", &repo.path("lib")])["changed"], serde_json::json!([]));

        repo.backup(&server, &[]);
        server.sql("create table t as select g, md5(g::text) from generate_series(1, 30000) g; create index on t (md5)");
        server.sql("checkpoint; delete from t where g % 3 = 0");
        let (digest, before) = (server.digest(), server.sql("select clock_timestamp()"));
        server.sql("drop table t");
        server.archive_now();

        let (mut copy, report) = repo.restore(&postgres, &["--time", &before]);
        assert!(report["native_wal_bytes"].as_u64().unwrap() > 2 << 20, "{report}");
        copy.recover();
        copy.assert_same_data(&digest);
        assert_eq!(copy.sql("show archive_mode"), "off");
        copy.assert_clean_log(&[]);
        server.assert_clean_log(&[]);
    }
}
