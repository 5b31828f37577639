//! Authentication, choosing a server, and queries.

use std::fs;

use pgreel_client::{ConnInfo, Connection, ErrorKind, Replication, quote_literal};
use pgreel_testkit::{Cluster, majors, newest};

use crate::{fails, info, write_with_mode};

const HBA: &str = "local all postgres trust
    host all clear 127.0.0.1/32 password
    host all hashed 127.0.0.1/32 md5
    host all,replication scram 127.0.0.1/32 scram-sha-256
    host replication clear 127.0.0.1/32 password\n";

#[test]
fn every_password_method_logs_in_and_refusals_explain_themselves() {
    for postgres in majors() {
        let mut cluster = Cluster::builder(&postgres).tcp().create();
        fs::write(cluster.data_dir().join("pg_hba.conf"), HBA).unwrap();
        cluster.start();
        cluster.sql(
            r"create user clear password 'p:\ä'; create user scram replication password 'p:\ä';
              set password_encryption = md5; create user hashed password 'p:\ä'",
        );
        let tcp =
            |rest: &str| info(&format!("host=127.0.0.1 port={} dbname=postgres {rest}", cluster.port()));
        let with_password = |rest: &str| {
            let mut info = tcp(rest);
            info.set_password(r"p:\ä").unwrap();
            info
        };

        for (user, method) in [("clear", "password"), ("hashed", "md5"), ("scram", "scram-sha-256")] {
            let mut session =
                Connection::connect(&with_password(&format!("user={user} require_auth={method}"))).unwrap();
            assert_eq!(session.query_value("select current_user", &[]).unwrap().as_deref(), Some(user));
            assert_eq!(u32::from(session.major()), postgres.major());

            let error =
                fails(Connection::connect(&tcp(&format!("user={user} password=wrong"))), "hint: check");
            assert_eq!((error.kind(), error.sqlstate()), (ErrorKind::Rejected, Some("28P01")));
            fails(
                Connection::connect(&with_password(&format!("user={user} require_auth=!{method}"))),
                "forbids",
            );
        }
        fails(Connection::connect(&tcp("user=scram")), "none is set");
        fails(
            Connection::connect(&with_password("user=scram channel_binding=require")),
            "without channel binding",
        );
        fails(Connection::connect(&with_password("user=scram sslmode=require")), "does not offer TLS");
        fails(Connection::connect(&with_password("user=scram dbname=absent")), "hint: name a database");
        fails(Replication::connect(&with_password("user=hashed")), "hint: add \"host replication hashed");
        fails(Replication::connect(&with_password("user=clear")), "hint: ALTER ROLE \"clear\" REPLICATION");
        fails(
            Connection::connect(&info(&format!("{} requirepeer=stranger", cluster.conninfo()))),
            "not run by",
        );

        let port = cluster.port();
        let lines = format!(
            "# a comment\n127.0.0.1:1:*:scram:wrong\n127.0.0.1:{port}:replication:scram:p\\:\\\\ä\n\
             *:*:postgres:clear:p\\:\\\\ä\n*:*:*:*:wrong\n"
        );
        let from_home = |user: &str| {
            let conninfo = format!("host=127.0.0.1 port={port} dbname=postgres user={user}");
            let home = |name: &str| (name == "HOME").then(|| cluster.dir().display().to_string());
            ConnInfo::resolve_with(Some(&conninfo), home).unwrap()
        };
        write_with_mode(&cluster.dir().join(".pgpass"), &lines, 0o600);
        Replication::connect(&from_home("scram")).unwrap();
        Connection::connect(&from_home("clear")).unwrap();
        fails(Connection::connect(&from_home("scram")), "password authentication failed");
        write_with_mode(&cluster.dir().join(".pgpass"), &lines, 0o640);
        fails(Connection::connect(&from_home("clear")), "its mode must be 0600");
    }
}

#[test]
fn queries_take_parameters_and_survive_errors() {
    let cluster = Cluster::builder(&newest()).start();
    let mut session = Connection::connect(&info(&cluster.conninfo())).unwrap();

    let rows =
        session.query("select $1::text, nullif(n, $2::int) from generate_series(1, 2) n", &["it's", "2"]);
    assert_eq!(rows.unwrap(), [[Some("it's".into()), Some("1".into())], [Some("it's".into()), None]]);
    assert_eq!(fails(session.query("select 1 / 0", &[]), "division by zero").sqlstate(), Some("22012"));
    let raise = "do $$ begin raise notice 'n'; raise 'fact' using detail = 'Detail.', hint = 'try'; end $$";
    fails(session.batch(raise), "fact\n  Detail.\n  hint: try");
    fails(session.query("select '\0'", &[]), "cannot send");
    session.query("alter system set work_mem = '5MB'", &[]).unwrap();

    let larger_than_the_buffer = "0123456789".repeat(200_000);
    assert!(
        session.query_value("select $1::text", &[&larger_than_the_buffer]).unwrap()
            == Some(larger_than_the_buffer)
    );

    for conforming in ["on", "off"] {
        // From 19 on it cannot be turned off.
        if let Err(error) = session.batch(&format!("set standard_conforming_strings = {conforming}")) {
            assert_eq!((conforming, error.sqlstate()), ("off", Some("0A000")));
        }
        let awkward = r"a\'; select '\\";
        assert_eq!(
            session.batch(&format!("select {}", quote_literal(awkward))).unwrap(),
            [[Some(awkward.into())]]
        );
    }

    let ended =
        fails(session.query("select pg_terminate_backend(pg_backend_pid())", &[]), "administrator command");
    assert_eq!(ended.kind(), ErrorKind::Unavailable);
    fails(session.query("select 1", &[]), "unusable");
}

#[test]
fn the_first_server_in_the_wanted_role_is_chosen() {
    let primary = Cluster::builder(&newest()).segment_size_mb(1).start();
    let mut standby = primary.standby();
    let (first, second) = (standby.dir().display().to_string(), primary.dir().display().to_string());
    let is_standby = |hosts: &str, role: &str| {
        let info = info(&format!("host={hosts} user=postgres target_session_attrs={role}"));
        Replication::connect(&info).map(|session| session.is_standby())
    };

    let (both, reversed) = (format!("{first}/absent,{first},{second}"), format!("{second},{first}"));
    for (hosts, role, expected) in [
        (&both, "any", true),
        (&both, "primary", false),
        (&both, "read-write", false),
        (&reversed, "any", false),
        (&reversed, "standby", true),
        (&reversed, "read-only", true),
        (&reversed, "prefer-standby", true),
    ] {
        assert_eq!(is_standby(hosts, role).unwrap(), expected, "{role}");
    }

    standby.stop();
    assert!(!is_standby(&both, "prefer-standby").unwrap());
    let error = fails(is_standby(&both, "standby"), "hint: is the server running?");
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.details()[1].contains("the server is a primary"), "{error}");
}

#[test]
fn scram_takes_many_iterations_and_passwords_that_need_normalising() {
    let postgres = newest();
    let mut cluster = Cluster::builder(&postgres).tcp().create();
    fs::write(cluster.data_dir().join("pg_hba.conf"), HBA).unwrap();
    cluster.start();
    // PostgreSQL 15 has no such setting.
    let rounds = if postgres.major() > 15 { "set scram_iterations = 100001;" } else { "" };
    cluster.sql("create user scram");
    // SASLprep changes the second, and forbids the third.
    for (setting, password) in [(rounds, "plain"), ("", "\u{2168}\u{a0}a\u{308}"), ("", "\u{2168}\u{7}")] {
        cluster.sql(format!("{setting} alter user scram password '{password}'"));
        let mut info = info(&format!("host=127.0.0.1 port={} dbname=postgres user=scram", cluster.port()));
        info.set_password(password).unwrap();
        Connection::connect(&info).unwrap();
    }
}
