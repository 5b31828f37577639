//! From settings to a session: trying each host and address, with and without TLS.

use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Instant;

use bytes::{BufMut, BytesMut};
use pgreel_wal::Major;
use postgres_protocol::message::frontend;

use crate::conninfo::{Host, Role, SslMode};
use crate::session::Session;
use crate::socket::Socket;
use crate::tls::Tls;
use crate::wire::Wire;
use crate::{ConnInfo, Error, ErrorKind, Result, auth, quote_identifier};

/// Logs in to the first server that is up and in the wanted role.
pub(crate) fn connect(info: &ConnInfo, replication: bool) -> Result<(Session, Major)> {
    let roles = match info.role {
        Role::PreferStandby => vec![Role::Standby, Role::Any],
        role => vec![role],
    };
    let mut failures = Vec::new();
    for role in roles {
        failures.clear();
        for host in &info.hosts {
            match (Attempt { info, host, replication }).run(role) {
                Ok(connected) => return Ok(connected),
                Err(error) => {
                    let error = error.context(format_args!("could not connect to {host}"));
                    // As in libpq, a server that turns us away ends the search.
                    if error.kind() != ErrorKind::Unavailable {
                        return Err(error);
                    }
                    failures.push(error);
                }
            }
        }
    }
    let merged = failures.into_iter().reduce(|first, next| first.with_detail(next.message()));
    Err(merged.unwrap_or_else(no_address))
}

enum Address {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

struct Attempt<'a> {
    info: &'a ConnInfo,
    host: &'a Host,
    replication: bool,
}

impl Attempt<'_> {
    fn run(&self, role: Role) -> Result<(Session, Major)> {
        let mut failure = no_address();
        for address in self.addresses()? {
            match self.negotiate(&address) {
                Ok(session) => {
                    let major = major(&session)?;
                    check_role(&session, role)?;
                    return Ok((session, major));
                }
                Err(error) if error.kind() == ErrorKind::Unavailable => failure = error,
                Err(error) => return Err(self.advise(error)),
            }
        }
        Err(failure)
    }

    fn addresses(&self) -> Result<Vec<Address>> {
        let Host { address, port, .. } = *self.host;
        if let Some(directory) = self.host.socket_directory() {
            return Ok(vec![Address::Unix(self.host.socket_in(directory))]);
        }
        if let Some(address) = address {
            return Ok(vec![Address::Tcp((address, port).into())]);
        }
        let found = (self.host.known_as(), port).to_socket_addrs();
        Ok(found.map_err(|error| Error::unavailable(error.to_string()))?.map(Address::Tcp).collect())
    }

    /// Logs in at one address. Under `allow` and `prefer`, a refusal is followed by a try the other way.
    fn negotiate(&self, address: &Address) -> Result<Session> {
        let deadline = self.info.connect_timeout.map(|timeout| Instant::now() + timeout);
        let mode = if matches!(address, Address::Unix(_)) { SslMode::Disable } else { self.info.tls.mode };

        let socket = self.open(address)?;
        let encrypt = mode >= SslMode::Prefer && request_tls(&socket, deadline)?;
        if mode >= SslMode::Require && !encrypt {
            return Err(Error::rejected("the server does not offer TLS, which sslmode requires")
                .with_hint("set ssl = on in the server's configuration"));
        }
        let first = match self.log_in(socket, encrypt, deadline) {
            Err(error) if matches!(error.kind(), ErrorKind::Rejected | ErrorKind::Settings) => error,
            outcome => return outcome,
        };
        if !matches!((mode, encrypt), (SslMode::Allow, false) | (SslMode::Prefer, true)) {
            return Err(first);
        }

        let socket = self.open(address)?;
        if !encrypt && !request_tls(&socket, deadline)? {
            return Err(first);
        }
        self.log_in(socket, !encrypt, deadline).map_err(|second| {
            // The way that pg_hba.conf does not list at all is the less telling failure.
            let (main, other) = if lacks_hba_entry(&first) { (second, first) } else { (first, second) };
            if main.message() == other.message() { main } else { main.with_detail(other.message()) }
        })
    }

    fn open(&self, address: &Address) -> Result<Socket> {
        let unreachable = |error: io::Error| {
            let hint = match (address, error.kind()) {
                (Address::Unix(_), io::ErrorKind::PermissionDenied) => {
                    "run as a user who may use this socket"
                }
                (Address::Unix(_), _) => {
                    "is the server running? If it is elsewhere, set PGHOST and PGPORT, or pass -d"
                }
                (Address::Tcp(_), _) => {
                    "is the server running, and do listen_addresses and the firewall let us in?"
                }
            };
            Error::unavailable(error.to_string()).with_hint(hint)
        };
        match address {
            Address::Tcp(address) => {
                Socket::tcp(*address, &self.info.tcp, self.info.connect_timeout).map_err(unreachable)
            }
            Address::Unix(path) => {
                let socket = Socket::unix(path).map_err(unreachable)?;
                if let Some(wanted) = self.info.option("requirepeer") {
                    let peer = uzers::get_user_by_uid(socket.peer_uid().map_err(Error::lost)?);
                    if peer.is_none_or(|peer| peer.name() != wanted) {
                        return Err(Error::rejected(format!(
                            "the server is not run by \"{wanted}\", as requirepeer asks"
                        )));
                    }
                }
                Ok(socket)
            }
        }
    }

    fn log_in(&self, socket: Socket, encrypt: bool, deadline: Option<Instant>) -> Result<Session> {
        let info = self.info;
        let tls = encrypt
            .then(|| Tls::handshake(&socket, &info.tls, &self.host.known_as(), deadline))
            .transpose()?;
        let mut session = Session::new(Wire::new(socket, tls), deadline);

        let mut parameters =
            vec![("user", info.user().as_bytes()), ("application_name", info.application_name().as_bytes())];
        if self.replication {
            parameters.push(("replication", b"true"));
        } else {
            parameters.extend([("database", info.database()), ("client_encoding", b"UTF8")]);
        }
        parameters.extend(info.option("options").map(|options| ("options", options.as_bytes())));
        match session.wire.send(|out| startup_message(&parameters, out)) {
            // Under TLS 1.3 a server refuses our certificate after the handshake: its reason may be waiting.
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                return Err(session.next().err().unwrap_or(error));
            }
            outcome => outcome?,
        }

        auth::authenticate(&mut session, info, self.host, self.replication)?;
        session.rows_until_idle()?;
        session.deadline = None;
        Ok(session)
    }

    /// Guesses the mistake behind a refused login.
    fn advise(&self, error: Error) -> Error {
        let user = self.info.user();
        let hint = match error.sqlstate() {
            Some("28000") if lacks_hba_entry(&error) && self.replication => {
                let (kind, rest) = match self.host.socket_directory() {
                    Some(_) => ("local", "peer"),
                    None => ("host", "ADDRESS scram-sha-256"),
                };
                format!(
                    "add \"{kind} replication {user} {rest}\" to pg_hba.conf and reload; \
                     the database \"all\" does not cover replication"
                )
            }
            Some("28000") if lacks_hba_entry(&error) => {
                format!("let \"{user}\" in through pg_hba.conf and reload")
            }
            Some("28000") if error.message().contains("certificate") => {
                "sslcert and sslkey must name a certificate that was issued to this user".into()
            }
            Some("28000") => {
                "run as the server's own user (usually postgres), or name a role with PGUSER or -d".into()
            }
            Some("28P01") => "check the user's name, and the password in ~/.pgpass or PGPASSWORD".into(),
            Some("3D000") => "name a database with -d or PGDATABASE, such as postgres".into(),
            Some("42501") if self.replication => format!("ALTER ROLE {} REPLICATION", quote_identifier(user)),
            _ => return error,
        };
        error.with_hint(hint)
    }
}

/// The SQLSTATE does not tell this from other refusals, but the file's name survives translation.
fn lacks_hba_entry(error: &Error) -> bool {
    error.message().contains("pg_hba.conf")
}

fn no_address() -> Error {
    Error::unavailable("the host has no address")
}

/// Asks whether the server speaks TLS.
fn request_tls(mut socket: &Socket, deadline: Option<Instant>) -> Result<bool> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).map_err(Error::lost)?;
    // One byte only: anything behind it must go through TLS, or it would pass for encrypted data.
    let mut answer = [0];
    socket.read_by(&mut answer, deadline).map_err(Error::lost)?;
    match &answer {
        b"S" => Ok(true),
        b"N" => Ok(false),
        b"E" => {
            Err(Error::unavailable("the server could not start a session").with_hint("see the server's log"))
        }
        _ => Err(Error::protocol("the answer is not PostgreSQL's").with_hint("check the port")),
    }
}

fn major(session: &Session) -> Result<Major> {
    let version = session.parameter("server_version").unwrap_or_default();
    let digits = version.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
    let major = digits.parse::<u32>().ok().and_then(|number| Major::try_from(number).ok());
    major.ok_or_else(|| {
        let known: Vec<_> = Major::ALL.iter().map(|&major| u32::from(major).to_string()).collect();
        Error::rejected(format!("the server's version \"{version}\" is not supported"))
            .with_detail(format!("The supported major versions are {}.", known.join(", ")))
    })
}

fn check_role(session: &Session, role: Role) -> Result<()> {
    let standby = session.parameter("in_hot_standby") == Some("on");
    let read_only = standby || session.parameter("default_transaction_read_only") == Some("on");
    let found = match role {
        Role::ReadWrite if read_only => "read-only",
        Role::ReadOnly if !read_only => "writable",
        Role::Primary if standby => "a standby",
        Role::Standby if !standby => "a primary",
        _ => return Ok(()),
    };
    Err(Error::unavailable(format!("the server is {found}, which target_session_attrs rules out")))
}

/// `postgres-protocol` takes only UTF-8 here, and the name of a database need not be that.
fn startup_message(parameters: &[(&str, &[u8])], out: &mut BytesMut) -> std::io::Result<()> {
    const VERSION_3_0: u32 = 3 << 16;
    let mut body = VERSION_3_0.to_be_bytes().to_vec();
    for text in parameters.iter().flat_map(|&(name, value)| [name.as_bytes(), value]) {
        if text.contains(&0) {
            return Err(std::io::Error::new(std::io::ErrorKind::InvalidInput, "a setting holds a zero byte"));
        }
        body.extend(text);
        body.push(0);
    }
    body.push(0);
    out.put_u32((size_of::<u32>() + body.len()) as u32);
    out.put_slice(&body);
    Ok(())
}
