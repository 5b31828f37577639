//! Resolving settings, without a server.

use pgreel_client::{ConnInfo, Result};
use pgreel_testkit::scratch;

use crate::{fails, info};

fn resolve(conninfo: &str, env: &[(&str, &str)]) -> Result<ConnInfo> {
    ConnInfo::resolve_with(Some(conninfo), |name| {
        env.iter().find(|(variable, _)| *variable == name).map(|(_, value)| value.to_string())
    })
}

#[test]
fn strings_uris_and_bare_names_are_understood() {
    for (conninfo, shown, dbname) in [
        (
            r"host = a,/run/b port=1,2 user='o\'x y' dbname=d\ b",
            "o'x y at a port 1 or socket /run/b/.s.PGSQL.2",
            "d b",
        ),
        ("host=a,b port=7 user=u dbname=x dbname=y", "u at a port 7 or b port 7", "y"),
        ("postgres://u%40x:pw@[::1]:6,b/d%20b?sslmode=require", "u@x at ::1 port 6 or b port 5432", "d b"),
        ("postgresql://u@%2Frun%2Fpg/d?port=9", "u at socket /run/pg/.s.PGSQL.9", "d"),
        ("postgresql:///d?user=a@b&hostaddr=127.0.0.1", "a@b at 127.0.0.1 port 5432", "d"),
    ] {
        assert_eq!((info(conninfo).to_string().as_str(), info(conninfo).dbname()), (shown, Some(dbname)));
    }
    assert_eq!(resolve("shop", &[("PGDATABASE", "other")]).unwrap().dbname(), Some("shop"));
}

#[test]
fn the_string_beats_the_service_which_beats_the_environment() {
    let home = scratch();
    let services =
        "[other]\nport=1\n\n[main]\n# a comment\nhost=service\nport=2\nport=3\n[last]\nuser=wrong\n";
    std::fs::write(home.path().join(".pg_service.conf"), services).unwrap();
    let env =
        [("HOME", home.path().to_str().unwrap()), ("PGSERVICE", "main"), ("PGPORT", "4"), ("PGUSER", "env")];

    assert_eq!(resolve("", &env).unwrap().to_string(), "env at service port 2");
    assert_eq!(resolve("host=given", &env).unwrap().to_string(), "env at given port 2");
    assert_eq!(resolve("host=given service=other", &env).unwrap().to_string(), "env at given port 1");
    fails(resolve("service=absent", &env), "service \"absent\" is not defined");
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for (conninfo, message) in [
        ("hots=a", "unknown connection option \"hots\""),
        ("sslpassword=x", "\"sslpassword\" is not supported"),
        ("sslnegotiation=direct", "sslnegotiation=direct is not supported"),
        ("sslmode=verify", "invalid sslmode"),
        ("sslrootcert=system sslmode=require", "needs sslmode=verify-full"),
        ("host=a,b,c port=1,2", "2 ports to 3 hosts"),
        ("port=65536", "\"port\" must be"),
        ("connect_timeout=soon", "\"connect_timeout\" must be an integer"),
        ("require_auth=md5,!none", "cannot mix"),
    ] {
        fails(resolve(conninfo, &[]), message);
    }
    fails(resolve("", &[("PGGSSENCMODE", "require")]), "gssencmode=require is not supported");
}

#[test]
fn a_password_is_never_shown() {
    for conninfo in [
        "password=hunter2",
        "postgres://u:hunter2@h",
        "postgres://u:a@hunter2@h",
        "postgres://h?password=hunter2",
    ] {
        let info = info(conninfo);
        assert!(info.has_inline_password());
        assert!(!format!("{info} {info:?} {}", info.to_primary_conninfo()).contains("hunter2"));
    }
    assert!(!resolve("", &[("PGPASSWORD", "hunter2")]).unwrap().has_inline_password());

    for mistyped in [
        "password=a hunter2",
        "password=a hunter2=b",
        "password='hunter2",
        "postgres://u:hunter2/x@h/d",
        "postgres://u:hunter2",
        "postgres://u:hunter2%zz@h",
        "postgres://h?password=a&hunter2",
        "postgress://u:hunter2@h/d",
        "postgress://u:hunter2@h/d?sslmode=require",
    ] {
        let error = resolve(mistyped, &[]).unwrap_err();
        assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
    }
}

#[test]
fn primary_conninfo_stands_without_the_environment() {
    let env = [("PGHOST", "db"), ("PGUSER", "o'x y"), ("PGPASSWORD", "secret"), ("PGSSLROOTCERT", "ca.crt")];
    let text = resolve("dbname=shop sslmode=verify-ca", &env).unwrap().to_primary_conninfo();
    assert!(text.starts_with(r"user='o\'x y' host=db sslmode=verify-ca sslrootcert="), "{text}");
    assert!(text.contains("/ca.crt"), "{text}");
    assert_eq!(info(&text).to_primary_conninfo(), text);
}
