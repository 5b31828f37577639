//! Whether to believe a server's certificate.
//!
//! Chains are checked by webpki. It turns down two kinds of certificate that libpq takes and that the recipes in
//! PostgreSQL's manual produce: a self-signed one that is its own root, and one of X.509 version 1. Both are
//! accepted here when a certificate in the root file vouches for them directly.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, ServerName, SignatureVerificationAlgorithm,
    SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::{CertificateError, DigitallySignedStruct, OtherError, RootCertStore, SignatureScheme};
use x509_cert::crl::CertificateList;
use x509_cert::der::asn1::BitString;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::{BasicConstraints, NameConstraints};
use x509_cert::{Certificate, Version};

use super::name;
use crate::Error;

type Verdict<T> = Result<T, rustls::Error>;
type Algorithms = [&'static dyn SignatureVerificationAlgorithm];

#[derive(Debug)]
pub(super) struct Verifier {
    /// Without it, any certificate will do.
    pub trust: Option<Trust>,
    /// The name that the certificate must bear, under `verify-full`.
    pub host: Option<String>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

/// Root certificates and revocation lists.
#[derive(Debug)]
pub(super) struct Trust {
    chains: Arc<WebPkiServerVerifier>,
    roots: Vec<Certificate>,
    crls: Vec<CertificateRevocationListDer<'static>>,
}

impl Trust {
    pub fn new(
        roots: Vec<CertificateDer<'static>>,
        crls: Vec<CertificateRevocationListDer<'static>>,
        provider: &Arc<CryptoProvider>,
    ) -> crate::Result<Self> {
        let (ders, roots): (Vec<_>, Vec<_>) =
            roots.into_iter().filter_map(|der| parse(&der).ok().map(|root| (der, root))).unzip();
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(ders);
        let chains = WebPkiServerVerifier::builder_with_provider(store.into(), provider.clone())
            .with_crls(crls.clone())
            .enforce_revocation_expiration()
            .build()
            .map_err(|error| {
                Error::settings(format!("cannot use the root certificates or revocation lists: {error}"))
            })?;
        Ok(Self { chains, roots, crls })
    }

    /// Checks a certificate that is a root itself, or has no extensions and is signed by one.
    fn check_direct(&self, leaf: &Certificate, now: UnixTime, algorithms: &Algorithms) -> Verdict<()> {
        let fields = leaf.tbs_certificate();
        let issuer = if self.is_own_root(leaf) {
            leaf
        } else {
            let vouches = |root: &&Certificate| {
                root.tbs_certificate().subject() == fields.issuer()
                    && is_authority(root)
                    && !is_constrained(root)
                    && has_signed(root, fields, leaf.signature(), algorithms)
            };
            self.roots.iter().find(vouches).ok_or(CertificateError::UnknownIssuer)?
        };
        check_dates(leaf, now)?;
        check_dates(issuer, now)?;
        if self.crls.is_empty() {
            return Ok(());
        }

        let lists: Vec<CertificateList> = (self.crls.iter())
            .filter_map(|der| CertificateList::from_der(der).ok())
            .filter(|list: &CertificateList| {
                let content = &list.tbs_cert_list;
                content.issuer == *fields.issuer()
                    && content
                        .next_update
                        .is_none_or(|next| now.as_secs() < next.to_unix_duration().as_secs())
                    && has_signed(issuer, content, &list.signature, algorithms)
            })
            .collect();
        let mut revoked =
            lists.iter().flat_map(|list| list.tbs_cert_list.revoked_certificates.iter().flatten());
        if lists.is_empty() {
            Err(CertificateError::UnknownRevocationStatus.into())
        } else if revoked.any(|entry| entry.serial_number == *fields.serial_number()) {
            Err(CertificateError::Revoked.into())
        } else {
            Ok(())
        }
    }

    fn is_own_root(&self, leaf: &Certificate) -> bool {
        is_self_issued(leaf) && self.roots.contains(leaf)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        announced: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };

        let leaf = parse(der)?;
        if leaf.tbs_certificate().version() == Version::V1 || trust.is_own_root(&leaf) {
            trust.check_direct(&leaf, now, self.algorithms.all)?;
        } else {
            match trust.chains.verify_server_cert(der, intermediates, announced, ocsp, now) {
                // rustls looks at the name last, once the chain has passed.
                Ok(_)
                | Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) => {
                }
                Err(_) if is_self_issued(&leaf) => return Err(CertificateError::UnknownIssuer.into()),
                Err(error) => return Err(error),
            }
        }
        if let Some(host) = &self.host {
            let constrained = trust.roots.iter().any(is_constrained)
                || intermediates.iter().any(|der| parse(der).map_or(true, |issuer| is_constrained(&issuer)));
            name::check(&leaf, host, constrained)
                .map_err(|error| CertificateError::Other(OtherError(Arc::new(error))))?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        let key = public_key(der)?;
        let mut schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        if schemes.any(|(_, algorithms)| verifies(&key, message, signed.signature(), algorithms)) {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        verify_tls13_signature_with_raw_key(message, &public_key(der)?, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse(der: &[u8]) -> Verdict<Certificate> {
    Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding.into())
}

pub(super) fn public_key(der: &[u8]) -> Verdict<SubjectPublicKeyInfoDer<'static>> {
    key_of(&parse(der)?).ok_or(CertificateError::BadEncoding.into())
}

fn key_of(certificate: &Certificate) -> Option<SubjectPublicKeyInfoDer<'static>> {
    certificate.tbs_certificate().subject_public_key_info().to_der().ok().map(Into::into)
}

fn has_signed(
    issuer: &Certificate,
    content: &impl Encode,
    signature: &BitString,
    algorithms: &Algorithms,
) -> bool {
    match (key_of(issuer), content.to_der(), signature.as_bytes()) {
        (Some(key), Ok(content), Some(signature)) => verifies(&key, &content, signature, algorithms),
        _ => false,
    }
}

fn verifies(
    key: &SubjectPublicKeyInfoDer<'_>,
    message: &[u8],
    signature: &[u8],
    algorithms: &Algorithms,
) -> bool {
    webpki::RawPublicKeyEntity::try_from(key).is_ok_and(|key| {
        algorithms.iter().any(|&algorithm| key.verify_signature(algorithm, message, signature).is_ok())
    })
}

fn is_self_issued(certificate: &Certificate) -> bool {
    certificate.tbs_certificate().subject() == certificate.tbs_certificate().issuer()
}

fn is_authority(certificate: &Certificate) -> bool {
    match certificate.tbs_certificate().get_extension::<BasicConstraints>() {
        Ok(Some((_, constraints))) => constraints.ca,
        Ok(None) => certificate.tbs_certificate().version() == Version::V1 && is_self_issued(certificate),
        Err(_) => false,
    }
}

fn is_constrained(certificate: &Certificate) -> bool {
    !matches!(certificate.tbs_certificate().get_extension::<NameConstraints>(), Ok(None))
}

fn check_dates(certificate: &Certificate, now: UnixTime) -> Verdict<()> {
    let validity = certificate.tbs_certificate().validity();
    let [not_before, not_after] = [validity.not_before, validity.not_after]
        .map(|time| UnixTime::since_unix_epoch(time.to_unix_duration()));
    if now < not_before {
        Err(CertificateError::NotValidYetContext { time: now, not_before }.into())
    } else if now > not_after {
        Err(CertificateError::ExpiredContext { time: now, not_after }.into())
    } else {
        Ok(())
    }
}
