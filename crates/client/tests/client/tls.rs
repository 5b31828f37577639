//! TLS, with `psql` as the judge of what each set of options should achieve.

use std::fs;
use std::io::Read;
use std::path::Path;

use pgreel_client::{Connection, Replication};
use pgreel_testkit::{Cluster, Outcome, Run, command, majors, newest};

use crate::{fails, info, write_with_mode};

const HBA: &str = "local all postgres trust
    host all,replication postgres 127.0.0.1/32 trust
    hostssl all only_tls 127.0.0.1/32 trust
    hostnossl all only_plain 127.0.0.1/32 trust
    hostssl all scram 127.0.0.1/32 scram-sha-256
    hostssl all holder 127.0.0.1/32 cert\n";

const OPENSSL_CONF: &str = "[req]\ndistinguished_name = empty\n[empty]
    [authority]\nbasicConstraints = critical, CA:true
    [server]\nsubjectAltName = DNS:db.test, DNS:*.wild.test, IP:127.0.0.1
    [client]\nextendedKeyUsage = clientAuth
    [ca]\ndefault_ca = lists\n[lists]\ndatabase = index\ncrlnumber = number\ndefault_md = sha256\ndefault_crl_days = 2\n";

const ELLIPTIC: &str = "ec -pkeyopt ec_paramgen_curve:P-256";

/// Makes keys and certificates in a directory.
struct Pki<'a>(&'a Path);

impl<'a> Pki<'a> {
    /// Starts with the authority `ca`.
    fn new(dir: &'a Path) -> Self {
        for (name, content) in [("openssl.cnf", OPENSSL_CONF), ("index", ""), ("number", "01\n")] {
            fs::write(dir.join(name), content).unwrap();
        }
        Self(dir).self_signed("ca", "ca", ELLIPTIC);
        Self(dir)
    }

    fn openssl(&self, args: &str) -> Outcome {
        let mut openssl = command("openssl");
        openssl.current_dir(self.0).env("OPENSSL_CONF", "openssl.cnf").args(args.split_whitespace()).outcome()
    }

    fn self_signed(&self, file: &str, name: &str, key: &str) {
        let files = format!("-keyout {file}.key -out {file}.crt");
        self.openssl(&format!(
            "req -x509 -nodes -newkey {key} -subj /CN={name} -extensions authority {files}"
        ))
        .success();
    }

    /// Without a section of extensions, the certificate is of version 1.
    fn issue(&self, file: &str, name: &str, issuer: &str, extensions: Option<&str>) {
        self.openssl(&format!(
            "req -new -nodes -newkey {ELLIPTIC} -subj /CN={name} -keyout {file}.key -out csr"
        ))
        .success();
        let common = format!("-in csr -sha384 -CA {issuer}.crt -CAkey {issuer}.key -out {file}.crt");
        if let Some(section) = extensions {
            self.openssl(&format!("x509 -req {common} -extfile openssl.cnf -extensions {section}")).success();
            return;
        }
        // OpenSSL 3.2 added this flag, when it stopped making such certificates by default.
        if !self.openssl(&format!("req -x509v1 {common}")).status.success() {
            self.openssl(&format!("x509 -req {common}")).success();
        }
        self.openssl(&format!("x509 -text -in {file}.crt")).stdout_has("Version: 1");
    }

    /// Writes `before.crl`, revokes the certificate, and writes `after.crl`.
    fn revoke(&self, file: &str) {
        for action in ["-gencrl -out before.crl", &format!("-revoke {file}.crt"), "-gencrl -out after.crl"] {
            self.openssl(&format!("ca -cert ca.crt -keyfile ca.key {action}")).success();
        }
    }
}

/// Starts or restarts the server with the certificate `file`.
fn serve(cluster: &mut Cluster, file: &str) {
    fs::write(cluster.data_dir().join("pg_hba.conf"), HBA).unwrap();
    cluster.set("ssl", "on");
    cluster.set("ssl_ca_file", "../ca.crt");
    cluster.set("ssl_cert_file", format!("../{file}.crt"));
    cluster.set("ssl_key_file", format!("../{file}.key"));
    if cluster.is_running() {
        cluster.restart();
    } else {
        cluster.start();
        cluster.sql("create user only_tls; create user only_plain; create user holder; create user scram password 'p'");
    }
}

/// Always the loopback address: `host` only gives the name to verify. `@` stands for the cluster's directory.
fn conninfo(cluster: &Cluster, options: &str) -> String {
    let options = options.replace('@', &format!("{}/", cluster.dir().display()));
    format!("hostaddr=127.0.0.1 port={} host=db.test dbname=postgres user=postgres {options}", cluster.port())
}

const PLAIN: Result<&str, &str> = Ok("f");
const ENCRYPTED: Result<&str, &str> = Ok("t");

/// Checks that each set of options gives a plain session, an encrypted one or an error, and that libpq agrees.
#[track_caller]
fn check(cluster: &Cluster, cases: &[(&str, Result<&str, &str>)]) {
    const QUERY: &str = "select ssl from pg_stat_ssl where pid = pg_backend_pid()";
    for &(options, expected) in cases {
        let conninfo = conninfo(cluster, options);
        let ours =
            Connection::connect(&info(&conninfo)).and_then(|mut session| session.query_value(QUERY, &[]));
        match (expected, &ours) {
            (Ok(expected), Ok(Some(found))) if found == expected => {}
            (Err(text), Err(error)) if error.to_string().contains(text) => {}
            _ => panic!("with {options}: expected {expected:?}, found {ours:?}"),
        }
        let psql = cluster.psql("postgres").args(["-w", "-d", &conninfo, "-c", QUERY]).outcome();
        assert_eq!(psql.stdout.trim(), expected.unwrap_or_default(), "with {options}: {psql}");
    }
}

#[test]
fn every_sslmode_behaves_as_in_libpq() {
    let mut cluster = Cluster::builder(&newest()).tcp().create();
    let dir = cluster.dir().to_owned();
    let pki = Pki::new(&dir);
    pki.self_signed("impostor", "ca", ELLIPTIC);
    pki.self_signed("stranger", "stranger", ELLIPTIC);
    pki.issue("server", "common.test", "ca", Some("server"));
    pki.issue("holder", "holder", "ca", Some("client"));
    pki.issue("old-holder", "holder", "ca", None);
    pki.issue("forger", "holder", "stranger", Some("client"));
    pki.revoke("server");
    write_with_mode(&dir.join("open.key"), &fs::read_to_string(dir.join("holder.key")).unwrap(), 0o644);
    fs::create_dir(dir.join("crls")).unwrap();
    fs::copy(dir.join("after.crl"), dir.join("crls/after.crl")).unwrap();
    pki.openssl("rehash crls").success();
    serve(&mut cluster, "server");

    check(
        &cluster,
        &[
            ("sslmode=disable", PLAIN),
            ("sslmode=disable user=only_tls", Err("pg_hba.conf")),
            ("sslmode=allow", PLAIN),
            ("sslmode=allow user=only_tls", ENCRYPTED),
            ("", ENCRYPTED),
            ("user=only_plain", PLAIN),
            ("sslrootcert=@stranger.crt", PLAIN),
            ("user=scram password=wrong", Err("password authentication failed")),
            ("sslmode=require", ENCRYPTED),
            ("sslmode=require user=only_plain", Err("pg_hba.conf")),
            ("sslmode=require sslrootcert=@stranger.crt", Err("not signed by a trusted authority")),
            ("sslmode=verify-ca sslrootcert=@absent", Err("does not exist")),
            ("sslmode=verify-ca sslrootcert=@ca.crt host=other.test", ENCRYPTED),
            ("sslmode=verify-ca sslrootcert=@stranger.crt host=other.test", Err("not signed by a trusted")),
            ("sslmode=verify-ca sslrootcert=@impostor.crt host=other.test", Err("BadSignature")),
            ("sslmode=verify-full sslrootcert=@ca.crt", ENCRYPTED),
            ("sslmode=verify-full sslrootcert=@ca.crt ssl_max_protocol_version=TLSv1.2", ENCRYPTED),
            ("sslmode=verify-full sslrootcert=@ca.crt host=127.0.0.1", ENCRYPTED),
            ("sslmode=verify-full sslrootcert=@ca.crt host=a.wild.test", ENCRYPTED),
            ("sslmode=verify-full sslrootcert=@ca.crt host=a.b.wild.test", Err("not for \"a.b.wild.test\"")),
            ("sslmode=verify-full sslrootcert=@ca.crt host=common.test", Err("not for \"common.test\"")),
            ("sslmode=verify-ca sslrootcert=@ca.crt sslcrl=@before.crl", ENCRYPTED),
            ("sslmode=verify-ca sslrootcert=@ca.crt sslcrl=@after.crl host=other.test", Err("revoked")),
            ("sslmode=verify-ca sslrootcert=@ca.crt sslcrldir=@crls", Err("revoked")),
            ("user=holder sslcert=@holder.crt sslkey=@holder.key", ENCRYPTED),
            ("user=holder sslcert=@old-holder.crt sslkey=@old-holder.key", ENCRYPTED),
            ("user=holder", Err("requires a valid client certificate")),
            ("user=holder sslcert=@forger.crt sslkey=@forger.key", Err("refused our certificate")),
            ("user=holder sslcert=@holder.crt sslkey=@forger.key", Err("is not the key of")),
            ("user=holder sslcert=@holder.crt sslkey=@open.key", Err("others have access")),
        ],
    );
    fails(Connection::connect(&info(&conninfo(&cluster, "sslrootcert=system"))), "certificate");

    let mut session = Replication::connect(&info(&conninfo(&cluster, "sslmode=require"))).unwrap();
    let mut backup = session.base_backup("test").unwrap();
    let mut archive = tar::Archive::new(backup.next_archive().unwrap().unwrap());
    let mut compared = 0;
    for mut entry in archive.entries().unwrap().map(Result::unwrap) {
        // Nothing writes to template0.
        if entry.path_bytes().starts_with(b"base/4/") && entry.size() > 0 {
            let mut content = Vec::new();
            compared += entry.read_to_end(&mut content).unwrap();
            assert!(content == fs::read(cluster.data_dir().join(entry.path().unwrap())).unwrap());
        }
    }
    assert!(compared > 1 << 20);
}

#[test]
fn the_certificates_of_the_manual_are_verified() {
    let mut cluster = Cluster::builder(&newest()).tcp().create();
    let dir = cluster.dir().to_owned();
    let pki = Pki::new(&dir);
    pki.self_signed("impostor", "ca", ELLIPTIC);
    pki.self_signed("own", "db.test", "rsa:2048");
    pki.self_signed("twin", "db.test", ELLIPTIC);
    pki.issue("old", "db.test", "ca", None);
    pki.revoke("old");

    serve(&mut cluster, "own");
    check(
        &cluster,
        &[
            ("sslmode=verify-full sslrootcert=@own.crt", ENCRYPTED),
            ("sslmode=verify-full sslrootcert=@own.crt host=other.test", Err("not for \"other.test\"")),
            ("sslmode=verify-full sslrootcert=@twin.crt", Err("not signed by a trusted")),
            ("user=scram password=p channel_binding=require", ENCRYPTED),
        ],
    );
    serve(&mut cluster, "old");
    check(
        &cluster,
        &[
            ("sslmode=require", ENCRYPTED),
            ("sslmode=verify-full sslrootcert=@ca.crt ssl_max_protocol_version=TLSv1.2", ENCRYPTED),
            ("sslmode=verify-full sslrootcert=@impostor.crt", Err("not signed by a trusted")),
            ("sslmode=verify-full sslrootcert=@ca.crt sslcrl=@before.crl", ENCRYPTED),
            ("sslmode=verify-full sslrootcert=@ca.crt sslcrl=@after.crl", Err("revoked")),
        ],
    );

    pki.openssl("x509 -req -in csr -CA ca.crt -CAkey ca.key -days 0 -out old.crt").success();
    serve(&mut cluster, "old");
    let strict = info(&conninfo(&cluster, "sslmode=verify-ca sslrootcert=@ca.crt"));
    pgreel_testkit::wait_until("the certificate expires", || Connection::connect(&strict).is_err());
    fails(Connection::connect(&strict), "expired");
}

#[test]
fn scram_is_bound_to_the_channel_on_every_major() {
    for postgres in majors() {
        let mut cluster = Cluster::builder(&postgres).tcp().create();
        Pki::new(cluster.dir()).issue("server", "db.test", "ca", Some("server"));
        serve(&mut cluster, "server");
        check(
            &cluster,
            &[
                (
                    "user=scram password=p channel_binding=require sslmode=verify-full sslrootcert=@ca.crt",
                    ENCRYPTED,
                ),
                ("user=scram password=p channel_binding=disable", ENCRYPTED),
                ("channel_binding=require", Err("without channel binding")),
            ],
        );
    }
}
