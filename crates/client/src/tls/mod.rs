//! TLS with libpq's rules.

mod config;
mod name;
mod verify;

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use aws_lc_rs::digest;
use rustls::ClientConnection;
use rustls::pki_types::ServerName;
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};

use crate::conninfo::TlsSettings;
use crate::socket::{Socket, Wait, closed};
use crate::wire::READ_SIZE;
use crate::{Error, Result};

/// The encryption of one connection.
pub(crate) struct Tls {
    connection: ClientConnection,
    /// rustls takes a few kilobytes at a time, which would be as many system calls without this buffer.
    ciphertext: Vec<u8>,
    unread: Range<usize>,
}

impl Tls {
    pub fn handshake(
        socket: &Socket,
        settings: &TlsSettings,
        host: &str,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let mut config = config::build(settings, host)?;
        // The verifier has the host's name; this one is only announced, and only if it is a valid DNS name.
        let announced =
            ServerName::try_from(host.to_owned()).unwrap_or(std::net::Ipv4Addr::UNSPECIFIED.into());
        config.enable_sni = settings.send_server_name;
        let mut connection = ClientConnection::new(Arc::new(config), announced).map_err(explain)?;
        connection.set_buffer_limit(None);

        let mut tls = Self { connection, ciphertext: vec![0; READ_SIZE], unread: 0..0 };
        while tls.connection.is_handshaking() {
            tls.flush(socket).map_err(Error::lost)?;
            if tls.unread.is_empty() {
                tls.unread = 0..socket.read_by(&mut tls.ciphertext, deadline).map_err(Error::lost)?;
            }
            tls.decrypt(socket)?;
        }
        tls.flush(socket).map_err(Error::lost)?;
        Ok(tls)
    }

    /// Like [`Socket::read`]. It returns zero only when nothing is left to decrypt.
    pub fn read(&mut self, socket: &Socket, out: &mut [u8], wait: Wait) -> io::Result<usize> {
        let mut filled = 0;
        while filled < out.len() {
            match self.connection.reader().read(&mut out[filled..]) {
                Ok(0) if filled == 0 => return Err(closed()),
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if !self.unread.is_empty() => self.decrypt(socket)?,
                Err(_) if filled > 0 => break,
                Err(_) => {
                    self.unread = 0..socket.read(&mut self.ciphertext, wait)?;
                    if self.unread.is_empty() {
                        break;
                    }
                }
            }
        }
        Ok(filled)
    }

    pub fn write_all(&mut self, socket: &Socket, bytes: &[u8]) -> io::Result<()> {
        self.connection.writer().write_all(bytes)?;
        self.flush(socket)
    }

    fn decrypt(&mut self, socket: &Socket) -> Result<()> {
        match self.connection.read_tls(&mut &self.ciphertext[self.unread.clone()]).map_err(Error::lost)? {
            0 => return Err(Error::lost(closed())),
            count => self.unread.start += count,
        }
        self.connection.process_new_packets().map(drop).map_err(|error| {
            // The alert tells the server's log why we leave, if the server still listens.
            let _ = self.flush(socket);
            explain(error)
        })
    }

    fn flush(&mut self, mut socket: &Socket) -> io::Result<()> {
        while self.connection.wants_write() {
            match self.connection.write_tls(&mut socket) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// The `tls-server-end-point` channel binding of RFC 5929: the server's certificate, hashed as its signature
    /// is, but with at least SHA-256. `None` if the signature names no hash, as with Ed25519.
    pub fn end_point_hash(&self) -> Option<Vec<u8>> {
        let der = self.connection.peer_certificates()?.first()?;
        let certificate = Certificate::from_der(der).ok()?;
        let signature = certificate.signature_algorithm();
        let algorithm = match signature.oid.to_string().as_str() {
            // RSA with MD5, SHA-1 or SHA-256, and ECDSA with SHA-1 or SHA-256.
            "1.2.840.113549.1.1.4" | "1.2.840.113549.1.1.5" | "1.2.840.113549.1.1.11" => &digest::SHA256,
            "1.2.840.10045.4.1" | "1.2.840.10045.4.3.2" => &digest::SHA256,
            "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" => &digest::SHA384,
            "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" => &digest::SHA512,
            _ => pss_hash(&signature.to_der().ok()?)?,
        };
        Some(digest::digest(algorithm, der).as_ref().to_vec())
    }
}

/// RSA-PSS names its hash in the parameters of the encoded algorithm.
fn pss_hash(algorithm: &[u8]) -> Option<&'static digest::Algorithm> {
    use rustls::pki_types::alg_id::{RSA_PSS_SHA256, RSA_PSS_SHA384, RSA_PSS_SHA512};
    [(RSA_PSS_SHA256, &digest::SHA256), (RSA_PSS_SHA384, &digest::SHA384), (RSA_PSS_SHA512, &digest::SHA512)]
        .into_iter()
        .find_map(|(id, hash)| algorithm.ends_with(&id).then_some(hash))
}

fn explain(error: rustls::Error) -> Error {
    use rustls::AlertDescription::*;
    use rustls::CertificateError::{Other, Revoked, UnknownIssuer};
    match error {
        rustls::Error::InvalidCertificate(UnknownIssuer) => {
            Error::rejected("the server's certificate is not signed by a trusted authority")
                .with_hint("sslrootcert must hold the certificate of the authority that signed it")
        }
        rustls::Error::InvalidCertificate(Revoked) => {
            Error::rejected("the server's certificate has been revoked")
        }
        rustls::Error::InvalidCertificate(Other(cause)) => match cause.0.downcast_ref::<Error>() {
            Some(error) => error.clone(),
            None => Error::rejected(format!("the server's certificate is not valid: {cause}")),
        },
        rustls::Error::InvalidCertificate(cause) => {
            Error::rejected(format!("the server's certificate is not valid: {cause}"))
        }
        rustls::Error::AlertReceived(
            alert @ (UnknownCA | BadCertificate | CertificateExpired | CertificateRevoked),
        ) => Error::rejected(format!("the server refused our certificate ({alert:?})"))
            .with_hint("sslcert must be current, and signed by an authority in the server's ssl_ca_file"),
        rustls::Error::DecryptError => Error::lost("data was damaged on the way"),
        other => Error::rejected(format!("TLS failed: {other}")),
    }
}
