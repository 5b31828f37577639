//! The client's half of SCRAM-SHA-256 (RFC 5802 and 7677), without any I/O.
//!
//! `postgres-protocol` has one too, but it refuses a `scram_iterations` above 100,000.

use std::num::NonZeroU32;

use aws_lc_rs::{digest, hmac, pbkdf2, rand};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::{Error, Result};

/// The server names the count before it has proven anything, so it must not be able to keep us busy for long.
const MOST_ITERATIONS: u32 = 50_000_000;

pub(crate) enum ChannelBinding {
    Unsupported,
    /// We could bind, but the server did not offer it.
    NotOffered,
    /// The hash of the server's certificate.
    EndPoint(Vec<u8>),
}

pub(crate) struct Scram {
    password: String,
    binding: ChannelBinding,
    nonce: String,
}

/// What the server must sign, and the key that only the password gives.
pub(crate) struct Challenge {
    server_key: hmac::Key,
    conversation: String,
}

impl Scram {
    pub(crate) fn new(password: &str, binding: ChannelBinding) -> Result<Scram> {
        let mut nonce = [0; 18];
        rand::fill(&mut nonce).map_err(|_| Error::protocol("this host gives no random numbers"))?;
        // PostgreSQL takes a password as it is if SASLprep forbids it.
        let password = stringprep::saslprep(password).map_or_else(|_| password.into(), String::from);
        Ok(Scram { password, binding, nonce: BASE64_STANDARD.encode(nonce) })
    }

    fn header(&self) -> (&str, &[u8]) {
        match &self.binding {
            ChannelBinding::Unsupported => ("n,,", &[]),
            ChannelBinding::NotOffered => ("y,,", &[]),
            ChannelBinding::EndPoint(hash) => ("p=tls-server-end-point,,", hash),
        }
    }

    /// The user's name is left empty, since the server has it from the startup message.
    fn greeting(&self) -> String {
        format!("n=,r={}", self.nonce)
    }

    pub(crate) fn first_message(&self) -> String {
        self.header().0.to_owned() + &self.greeting()
    }

    /// Answers the server's first message with our proof.
    pub(crate) fn prove(&self, message: &[u8]) -> Result<(String, Challenge)> {
        let malformed = || Error::protocol("the server's SCRAM message is malformed");
        let message = str::from_utf8(message).map_err(|_| malformed())?;
        let mut attributes = message.split(',');
        let mut next = |name| attributes.next().and_then(|it| it.strip_prefix(name)).ok_or_else(malformed);
        let (nonce, salt, iterations) = (next("r=")?, next("s=")?, next("i=")?);
        let salt = BASE64_STANDARD.decode(salt).map_err(|_| malformed())?;
        let iterations: NonZeroU32 = iterations.parse().map_err(|_| malformed())?;
        if !nonce.starts_with(&self.nonce) {
            return Err(malformed());
        }
        if iterations.get() > MOST_ITERATIONS {
            return Err(Error::rejected(format!(
                "the server asks for {iterations} rounds of SCRAM, and the most that are done is {MOST_ITERATIONS}"
            ))
            .with_hint("set this role's password again, with a lower scram_iterations"));
        }

        let mut salted = [0; digest::SHA256_OUTPUT_LEN];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, &salt, self.password.as_bytes(), &mut salted);
        let client_key = hmac::sign(&key(&salted), b"Client Key");
        let stored_key = digest::digest(&digest::SHA256, client_key.as_ref());
        let server_key = key(hmac::sign(&key(&salted), b"Server Key").as_ref());

        let (header, certificate) = self.header();
        let reply =
            format!("c={},r={nonce}", BASE64_STANDARD.encode([header.as_bytes(), certificate].concat()));
        let conversation = format!("{},{message},{reply}", self.greeting());
        let signature = hmac::sign(&key(stored_key.as_ref()), conversation.as_bytes());
        let proof: Vec<u8> = client_key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b).collect();
        Ok((format!("{reply},p={}", BASE64_STANDARD.encode(proof)), Challenge { server_key, conversation }))
    }
}

impl Challenge {
    /// Checks the server's last message.
    pub(crate) fn verify(&self, message: &[u8]) -> Result<()> {
        let signature = message.strip_prefix(b"v=").and_then(|text| BASE64_STANDARD.decode(text).ok());
        signature
            .and_then(|it| hmac::verify(&self.server_key, self.conversation.as_bytes(), &it).ok())
            .ok_or_else(|| Error::rejected("the server did not prove that it knows the password"))
    }
}

fn key(bytes: &[u8]) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_must_echo_the_nonce_ask_for_bounded_work_and_sign() {
        let scram = Scram::new("secret", ChannelBinding::Unsupported).unwrap();
        let prove =
            |nonce: &str, rounds: &str| scram.prove(format!("r={nonce}x,s=c2FsdA==,i={rounds}").as_bytes());
        let refusal = |nonce, rounds| prove(nonce, rounds).err().unwrap().to_string();
        assert!(refusal("another", "1").contains("malformed"));
        assert!(refusal(&scram.nonce, "0").contains("malformed"));
        assert!(refusal(&scram.nonce, "2147483647").contains("2147483647 rounds"));

        let (_, challenge) = prove(&scram.nonce, "1").unwrap();
        let signed = |text: &str| {
            format!("v={}", BASE64_STANDARD.encode(hmac::sign(&challenge.server_key, text.as_bytes())))
        };
        challenge.verify(signed(&challenge.conversation).as_bytes()).unwrap();
        for wrong in [&signed("another conversation"), "v=", "e=other-error", ""] {
            assert!(challenge.verify(wrong.as_bytes()).is_err(), "{wrong}");
        }
    }
}
