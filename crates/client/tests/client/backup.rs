//! Base backups.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;

use pgreel_testkit::{Cluster, majors, newest, scratch};

use crate::{fails, replication};

#[test]
fn a_backup_with_a_tablespace_recovers_to_the_same_rows() {
    for postgres in majors() {
        let cluster = Cluster::builder(&postgres).segment_size_mb(1).plain_archive().start();
        let (space, copy) = (cluster.dir().join("space"), scratch());
        fs::create_dir(&space).unwrap();
        let oid = cluster.sql(format!(
            "create tablespace space location '{}';
             create table t tablespace space as select generate_series(1, 20000) n;
             select oid from pg_tablespace where spcname = 'space'",
            space.display()
        ));

        let mut session = replication(&cluster);
        let mut backup = session.base_backup(r"it's a \ label").unwrap();
        let start = backup.start_position();
        let listed: Vec<_> =
            backup.tablespaces().iter().map(|space| (space.oid, space.location.clone())).collect();
        assert_eq!(listed, [(oid.parse().ok(), Some(space)), (None, None)]);
        assert!(backup.tablespaces()[0].size > 500_000);
        while let Some(archive) = backup.next_archive().unwrap() {
            let name = if archive.tablespace().oid.is_some() { "space" } else { "data" };
            tar::Archive::new(archive).unpack(copy.path().join(name)).unwrap();
        }
        let end = backup.finish().unwrap();
        assert!(start.lsn < end.lsn && end.lsn <= session.identify_system().unwrap().flushed);

        let data = copy.path().join("data");
        let label = fs::read_to_string(data.join("backup_label")).unwrap();
        let labelled =
            label.strip_prefix("START WAL LOCATION: ").and_then(|rest| rest.split(' ').next()?.parse().ok());
        assert_eq!(labelled, Some(start.lsn), "{label}");
        assert!(label.contains("LABEL: it's a \\ label\n"), "{label}");
        assert_eq!(data.join("pg_tblspc").join(&oid).is_symlink(), postgres.major() == 15);

        cluster.archive_now();
        fs::write(data.join("tablespace_map"), format!("{oid} {}\n", copy.path().join("space").display()))
            .unwrap();
        fs::write(data.join("recovery.signal"), "").unwrap();
        fs::set_permissions(&data, fs::Permissions::from_mode(0o700)).unwrap();
        let restore_command = format!("cp '{}/%f' %p", cluster.archive_dir().display());
        let mut restored = Cluster::builder(&postgres).set("restore_command", restore_command).open(data);
        restored.recover();
        assert_eq!(restored.sql("select sum(n) from t"), "200010000");
        cluster.assert_clean_log(&[]);
    }
}

#[test]
fn a_backup_that_goes_wrong_never_looks_whole() {
    let cluster = Cluster::builder(&newest()).segment_size_mb(1).start();
    let mut session = replication(&cluster);
    let mut backup = session.base_backup("test").unwrap();
    let mut archive = backup.next_archive().unwrap().unwrap();
    archive.read_exact(&mut [0; 512]).unwrap();
    cluster.sql("select pg_terminate_backend(pid) from pg_stat_replication");
    io::copy(&mut archive, &mut io::sink()).unwrap_err();
    archive.read(&mut [0]).unwrap_err();
    backup.finish().unwrap_err();

    let mut session = replication(&cluster);
    fails(session.base_backup("test").unwrap().finish(), "before all its archives were read");
    fails(session.identify_system(), "unusable");
}
