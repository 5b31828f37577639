//! The exchange that proves who we are and, with SCRAM, who the server is.

use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256, SCRAM_SHA_256_PLUS};
use postgres_protocol::message::frontend;

use crate::conninfo::{AuthSettings, Binding, Host};
use crate::scram::{ChannelBinding, Scram};
use crate::session::Session;
use crate::wire::{Fields, tag};
use crate::{ConnInfo, Error, Result};

const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

/// Answers the server's request, up to and including AuthenticationOk.
pub(crate) fn authenticate(
    session: &mut Session,
    info: &ConnInfo,
    host: &Host,
    replication: bool,
) -> Result<()> {
    let password = || info.password(host, replication);
    match request(session)? {
        OK => return permit(&info.auth, "none", false),
        CLEARTEXT => {
            permit(&info.auth, "password", false)?;
            let password = password()?;
            session.wire.send(|out| frontend::password_message(password.as_bytes(), out))?;
        }
        MD5 => {
            permit(&info.auth, "md5", false)?;
            let salt = Fields(session.wire.body()).array()?;
            let hash = md5_hash(info.user().as_bytes(), password()?.as_bytes(), salt);
            session.wire.send(|out| frontend::password_message(hash.as_bytes(), out))?;
        }
        SASL => scram(session, &info.auth, password)?,
        _ => return Err(unsupported()),
    }
    expect(session, OK)
}

fn scram(
    session: &mut Session,
    settings: &AuthSettings,
    password: impl Fn() -> Result<String>,
) -> Result<()> {
    let offered =
        |name: &str| session.wire.body().split(|&byte| byte == 0).any(|offer| offer == name.as_bytes());
    let tls = session.wire.tls().filter(|_| settings.channel_binding != Binding::Disable);
    let (mechanism, binding) = match tls.and_then(|tls| tls.end_point_hash()) {
        Some(hash) if offered(SCRAM_SHA_256_PLUS) => (SCRAM_SHA_256_PLUS, ChannelBinding::EndPoint(hash)),
        _ if !offered(SCRAM_SHA_256) => return Err(unsupported()),
        // Saying that we could have bound lets the server notice that its offer was removed on the way.
        Some(_) => (SCRAM_SHA_256, ChannelBinding::NotOffered),
        None => (SCRAM_SHA_256, ChannelBinding::Unsupported),
    };
    permit(settings, "scram-sha-256", mechanism == SCRAM_SHA_256_PLUS)?;

    let scram = Scram::new(&password()?, binding)?;
    session
        .wire
        .send(|out| frontend::sasl_initial_response(mechanism, scram.first_message().as_bytes(), out))?;
    expect(session, SASL_CONTINUE)?;
    let (proof, challenge) = scram.prove(session.wire.body())?;
    session.wire.send(|out| frontend::sasl_response(proof.as_bytes(), out))?;
    expect(session, SASL_FINAL)?;
    challenge.verify(session.wire.body())
}

/// Checks the server's choice before any secret is sent.
fn permit(settings: &AuthSettings, method: &str, bound: bool) -> Result<()> {
    if !settings.methods.contains(&method) {
        return Err(Error::rejected(format!(
            "the server chose authentication \"{method}\", which require_auth forbids"
        )));
    }
    if settings.channel_binding == Binding::Require && !bound {
        return Err(Error::rejected(format!(
            "the server chose authentication \"{method}\" without channel binding"
        ))
        .with_hint("channel_binding=require needs TLS, and scram-sha-256 in pg_hba.conf"));
    }
    Ok(())
}

/// The code of the next authentication message, whose payload is left as the current body.
fn request(session: &mut Session) -> Result<u32> {
    match session.next()? {
        tag::AUTHENTICATION => {
            let code = Fields(session.wire.body()).u32()?;
            session.wire.consume(size_of_val(&code));
            Ok(code)
        }
        other => Err(Error::unexpected(other, "authentication")),
    }
}

fn expect(session: &mut Session, code: u32) -> Result<()> {
    if request(session)? == code {
        Ok(())
    } else {
        Err(Error::protocol("the server broke off authentication"))
    }
}

fn unsupported() -> Error {
    Error::rejected(
        "the server asks for an authentication method that is not supported (GSSAPI, SSPI or OAuth)",
    )
    .with_hint("give this user scram-sha-256, cert or peer in pg_hba.conf")
}
