//! Clusters whose settings lie outside the data directory, laid out as `pg_createcluster` does it.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use pgreel_testkit::{Cluster, Pgreel, Postgres, Run, file_names, newest_with};
use serde_json::Value;

use crate::support::{Repo, files_under, mark, marks};

const RULES: &str = "local all postgres trust\nlocal replication all trust\nlocal all @apps trust\n";
const FIRST_RULES: &str = "# As installed.\nlocal all postgres peer\nlocal all all peer\n\
    host all all 127.0.0.1/32 scram-sha-256\nhost all all ::1/128 scram-sha-256\nlocal replication all peer\n\
    host replication all 127.0.0.1/32 scram-sha-256\nhost replication all ::1/128 scram-sha-256\n";

struct Host {
    repo: Repo,
    postgres: Postgres,
    /// Stands for `/etc/postgresql/MAJOR/main`.
    etc: PathBuf,
    data: String,
}

impl Host {
    /// With a running server, to which `shop` may log in and `guest` may not.
    fn new() -> (Host, Cluster) {
        let (mut repo, postgres) =
            (Repo::new(), newest_with("pg_amcheck").expect("a major with its client programs"));
        repo.pgreel = repo.pgreel.env("PG_CLUSTER_CONF_ROOT", repo.path("etc"));
        let mut server = repo.archiving(&postgres).set("max_connections", 120).create();
        let etc = PathBuf::from(repo.path(&format!("etc/{}/main", postgres.major())));
        let data = server.data_dir().to_str().unwrap().to_owned();
        let host = Host { repo, postgres, etc, data };

        server.set("data_directory", &host.data);
        server.set("hba_file", host.etc.join("pg_hba.conf").display());
        server.set("ident_file", host.etc.join("pg_ident.conf").display());
        server.set("external_pid_file", host.repo.path("main.pid"));
        server.set("cluster_name", format!("{}/main", host.postgres.major()));
        server.set("ssl_ca_file", host.etc.join("root.crt").display());
        server.set("ssl_cert_file", host.etc.join("server.pem").display());
        server.set("include_dir", "conf.d");
        server.set("include_dir", "empty.d");
        server.set("include", "../../site.conf");
        fs::create_dir_all(host.etc.join("conf.d")).unwrap();
        fs::create_dir(host.etc.join("empty.d")).unwrap();
        for name in ["postgresql.conf", "pg_hba.conf", "pg_ident.conf"] {
            fs::rename(server.data_dir().join(name), host.etc.join(name)).unwrap();
        }
        for (name, content) in [
            ("pg_hba.conf", RULES),
            ("apps", "# Those that may.\nshop, \"back up\"\n"),
            ("conf.d/memory.conf", "work_mem = 7MB"),
            ("../../site.conf", "temp_buffers = 3MB\n"),
            // No client that asks for UTF-8 can be shown this one.
            ("conf.d/latin1.conf", "event_source = 'caf\\351'\n"),
            ("start.conf", "auto\n"),
            (
                "environment",
                "# AWS_SECRET_ACCESS_KEY = 'hunter1'\nTZ = 'UTC'\nPGREEL_PASSPHRASE = 'hunter2'\nLANGUAGE_KEY = 'hunter4'\n",
            ),
            ("root.crt", "-----BEGIN CERTIFICATE-----\n"),
            ("server.pem", "-----BEGIN PRIVATE KEY-----\nhunter3\n"),
        ] {
            fs::write(host.etc.join(name), content).unwrap();
        }
        for (name, mode) in [("postgresql.conf", 0o644), ("pg_hba.conf", 0o640), ("conf.d", 0o750)] {
            fs::set_permissions(host.etc.join(name), Permissions::from_mode(mode)).unwrap();
        }
        server.override_setting("config_file", host.etc.join("postgresql.conf").display());
        server.start();
        server.sql("create role shop login; create role guest login");
        mark(&server, 1);
        (host, server)
    }

    fn pgreel(&self) -> &Pgreel {
        &self.repo.pgreel
    }

    fn restore(&self, args: &[&str]) -> Value {
        self.pgreel().json([&["restore", &self.data, "--archive"], args].concat())
    }

    fn append(&self, name: &str, lines: &str) {
        let path = self.etc.join(name);
        fs::write(&path, fs::read_to_string(&path).unwrap() + lines).unwrap();
    }

    fn settings_files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let files = files_under(self.repo.path("etc").as_ref()).into_iter();
        files.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
    }

    fn lose(&self, server: &mut Cluster) {
        server.stop();
        fs::remove_dir_all(&self.data).unwrap();
        fs::remove_dir_all(self.repo.path("etc")).unwrap();
        fs::create_dir(self.repo.path("etc")).unwrap();
    }
}

#[track_caller]
fn assert_is_as_the_original(server: &Cluster) {
    let lets_in = |role| server.command("psql").args(["-X", "-U", role, "-c", ""]).outcome().status.success();
    assert_eq!([lets_in("shop"), lets_in("guest")], [true, false]);
    let shown =
        ["work_mem", "temp_buffers", "max_connections"].map(|name| server.sql(format!("show {name}")));
    assert_eq!((shown, marks(server)), (["7MB", "3MB", "120"].map(String::from), "1".into()));
}

fn overrides_limit(data: impl AsRef<Path>) -> bool {
    fs::read_to_string(data.as_ref().join("postgresql.auto.conf")).unwrap().contains("max_connections")
}

#[test]
fn a_cluster_that_lost_its_host_is_back_with_its_logins_and_without_secrets() {
    let (host, mut server) = Host::new();
    let mode = |name: &str| fs::metadata(host.etc.join(name)).unwrap().permissions().mode() & 0o777;
    let backup = host.pgreel().server(&server).run(["backup"]).success();
    backup.stderr_has("server.pem: it holds a private key");
    // The backup that is restored is made from this one, and is older than the server's limits.
    host.append("postgresql.conf", "max_wal_senders = 15\n");
    server.sql("checkpoint");
    server.archive_now();
    host.pgreel().run(["merge"]).success();
    host.pgreel().run(["verify"]).success();
    host.pgreel().run(["drill", "--bindir", host.postgres.bindir().to_str().unwrap()]).success();
    server.restart();
    host.lose(&mut server);

    let planned = host.restore(&["--dry-run"]);
    assert_eq!(host.settings_files(), BTreeMap::new());
    let report = host.restore(&[]);
    assert_eq!(report["changes"], planned["changes"]);
    assert_eq!(report["start_command"], format!("pg_ctlcluster {} main start", host.postgres.major()));
    assert!(report["warnings"].to_string().contains("set PGREEL_PASSPHRASE, LANGUAGE_KEY again"), "{report}");
    let names =
        "apps conf.d empty.d environment pg_hba.conf pg_ident.conf postgresql.conf root.crt start.conf";
    assert_eq!(file_names(&host.etc).join(" "), names);
    assert_eq!(["postgresql.conf", "pg_hba.conf", "conf.d"].map(mode), [0o644, 0o640, 0o750]);
    assert_eq!(fs::read_to_string(host.etc.join("pg_hba.conf")).unwrap(), RULES);
    assert!(
        !host.settings_files().values().any(|content| String::from_utf8_lossy(content).contains("hunter"))
    );
    server.recover();
    assert_is_as_the_original(&server);
    let sql = "select setting, sourcefile from pg_settings where name = 'max_wal_senders'";
    assert_eq!(server.sql(sql), format!("15|{}/postgresql.conf", host.etc.display()));
    assert_eq!(server.sql("show external_pid_file"), host.repo.path("main.pid"));
    // With such a file, a clone of the directory would find `data_directory`, and start on the original's files.
    assert!(!server.data_dir().join("postgresql.conf").exists());

    // A backup of that server has the same settings, for another directory.
    host.repo.backup(&server, &["--pgdata", &host.data]);
    host.lose(&mut server);
    let (mut moved, _) = host.repo.restore(&host.postgres, &["--archive"]);
    moved.override_setting("config_file", host.etc.join("postgresql.conf").display());
    moved.recover();
    assert_is_as_the_original(&moved);
    assert_eq!(moved.sql("show data_directory"), moved.data_dir().to_str().unwrap());
}

#[test]
fn a_copy_beside_the_original_has_the_settings_in_its_own_directory() {
    let (host, mut server) = Host::new();
    host.repo.backup(&server, &[]);
    server.stop();
    host.append("pg_hba.conf", "local all guest trust\n");
    let before = host.settings_files();
    for args in [&[][..], &["--archive"]] {
        let (mut copy, report) = host.repo.restore(&host.postgres, args);
        assert!(report["start_command"].as_str().unwrap().contains("pg_ctl start -D"), "{report}");
        copy.recover();
        assert_is_as_the_original(&copy);
        let sql = "select count(*) from pg_file_settings where sourcefile ~ '/etc/'";
        assert_eq!([copy.sql(sql), copy.sql("show external_pid_file")], ["0", ""]);
    }
    assert!(host.settings_files() == before);

    fs::remove_dir_all(&host.data).unwrap();
    fs::remove_dir_all(&host.etc).unwrap();
    host.restore(&["--outside-settings", "keep"]);
    assert!(!host.etc.exists());
}

#[test]
fn a_restore_in_place_leaves_this_hosts_settings_in_charge() {
    let (host, mut server) = Host::new();
    host.repo.backup(&server, &[]);
    host.append("postgresql.conf", "max_connections = 40\n");
    let before = host.settings_files();
    let rounds: [&[&str]; 4] = [&["--delta"], &[], &["--delta", "--immediate"], &["--immediate"]];
    for args in rounds {
        server.stop();
        if !args.contains(&"--delta") {
            fs::remove_dir_all(&host.data).unwrap();
        }
        let said = host.pgreel().run([&["restore", &host.data, "--archive"], args].concat()).success();
        said.stdout_has(&format!("Next: pg_ctlcluster {} main start", host.postgres.major()))
            .stdout_has("The backup has another postgresql.conf");
        server.recover();
        server.restart();
        assert!(!overrides_limit(&host.data) && server.sql("show max_connections") == "40", "{args:?}");
    }
    assert!(host.settings_files() == before);
}

#[test]
fn the_settings_of_a_new_installation_are_replaced_only_on_request() {
    let (host, mut server) = Host::new();
    host.repo.backup(&server, &[]);
    host.lose(&mut server);
    fs::create_dir_all(&host.etc).unwrap();
    fs::write(host.etc.join("postgresql.conf"), format!("data_directory = '{}'\n", host.data)).unwrap();
    fs::write(host.etc.join("pg_hba.conf"), FIRST_RULES).unwrap();
    let before = host.settings_files();

    let stranger = Cluster::builder(&host.postgres).checksums(false).create();
    let refusal = host.pgreel().run(["restore", stranger.data_dir().to_str().unwrap(), "--archive"]).code(1);
    assert!(!refusal.stderr_has("holds another cluster").stderr.contains("--delta"));
    let refusal = host.pgreel().run(["restore", &host.data, "--archive"]).code(1);
    refusal.stderr_has("only the rules of a new cluster").stderr_has("--outside-settings replace");
    assert!(!Path::new(&host.data).exists());
    host.restore(&["--outside-settings", "keep"]);
    assert!(host.settings_files() == before);
    assert_eq!(fs::read_to_string(format!("{}/pgreel-settings/pg_hba.conf", host.data)).unwrap(), RULES);

    host.restore(&["--delta", "--outside-settings", "replace"]);
    let mut kept = host.settings_files();
    kept.retain(|path, _| path.to_str().unwrap().contains(".before-restore-"));
    assert!(kept.values().eq(before.values()), "{:?}", kept.keys());
    server.recover();
    assert_is_as_the_original(&server);
    assert!(!overrides_limit(&host.data));
    host.repo.backup(&server, &[]);
}

#[test]
fn from_another_host_a_superuser_gets_the_settings_and_any_other_role_is_told() {
    let (host, mut server) = Host::new();
    server.sql(r#"create role "back up" login replication"#);
    let backup = |role: &str| {
        // The directory's path now leads each process to its own working directory, so only the server finds its files.
        let away = format!("{}.away", host.data);
        fs::rename(&host.data, &away).unwrap();
        symlink("/proc/self/cwd", &host.data).unwrap();
        let outcome = host.pgreel().server(&server).run(["backup", "-U", role]);
        fs::remove_file(&host.data).unwrap();
        fs::rename(&away, &host.data).unwrap();
        outcome.success()
    };
    backup("back up").stderr_has("lacks the settings files").stderr_has("pg_read_all_settings");
    server.sql(r#"grant pg_read_all_settings to "back up""#);
    backup("back up").stderr_has("pg_hba.conf: pgreel cannot read the server's files here");
    backup("postgres");
    host.lose(&mut server);
    host.restore(&[]);
    assert_eq!(
        fs::metadata(host.etc.join("conf.d/memory.conf")).unwrap().permissions().mode() & 0o777,
        0o640
    );
    server.recover();
    assert_is_as_the_original(&server);
}
