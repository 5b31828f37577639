//! From the files that the settings name to a rustls configuration.

use std::fmt::Display;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use rustls::ClientConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};

use super::verify::{Trust, Verifier};
use crate::conninfo::{Roots, SslMode, TlsSettings, TlsVersion};
use crate::{Error, Result};

pub(super) fn build(settings: &TlsSettings, host: &str) -> Result<ClientConfig> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let trust = roots(settings)?.map(|roots| Trust::new(roots, crls(settings)?, &provider)).transpose()?;
    let verifier = Verifier {
        trust,
        host: (settings.mode == SslMode::VerifyFull).then(|| host.to_owned()),
        algorithms: provider.signature_verification_algorithms,
    };
    let identity = identity(settings, &provider)?;
    let versions: Vec<_> = [(TlsVersion::V1_3, &TLS13), (TlsVersion::V1_2, &TLS12)]
        .into_iter()
        .filter_map(|(version, protocol)| settings.versions.contains(&version).then_some(protocol))
        .collect();

    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&versions)
        .map_err(|error| Error::settings(format!("cannot set up TLS: {error}")))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(config)
}

/// As in libpq, a root file that exists is used in every mode, and only the verifying modes insist on one.
fn roots(settings: &TlsSettings) -> Result<Option<Vec<CertificateDer<'static>>>> {
    match &settings.roots {
        Roots::System => Ok(Some(rustls_native_certs::load_native_certs().certs)),
        Roots::File(Some(path)) if path.exists() => read_pem(path, "root certificate").map(Some),
        Roots::File(_) if settings.mode < SslMode::VerifyCa => Ok(None),
        Roots::File(path) => Err(Error::settings(match path {
            Some(path) => format!("root certificate file {} does not exist", path.display()),
            None => "there is no root certificate file".into(),
        })
        .with_hint("name one with sslrootcert, or use sslrootcert=system for a public authority")),
    }
}

fn crls(settings: &TlsSettings) -> Result<Vec<CertificateRevocationListDer<'static>>> {
    let mut files: Vec<_> = settings.crl.iter().filter(|path| path.exists()).cloned().collect();
    if let Some(directory) = &settings.crl_directory {
        let failed = |error| unreadable("revocation list directory", directory, error);
        for entry in fs::read_dir(directory).map_err(failed)? {
            // `openssl rehash` names the lists HASH.r0, HASH.r1 and so on.
            let path = entry.map_err(failed)?.path();
            let number = path.extension().and_then(|extension| extension.to_str()?.strip_prefix('r'));
            if number.is_some_and(|number| number.parse::<u32>().is_ok()) {
                files.push(path);
            }
        }
        if files.is_empty() {
            return Err(Error::settings(format!("{} holds no revocation list", directory.display()))
                .with_hint("run \"openssl rehash\" on it"));
        }
    }
    let lists = files.iter().map(|path| read_pem(path, "revocation list")).collect::<Result<Vec<_>>>()?;
    Ok(lists.concat())
}

/// The client's certificate and key, if there is a certificate.
fn identity(settings: &TlsSettings, provider: &CryptoProvider) -> Result<Option<CertifiedKey>> {
    let Some(certificate) = settings.certificate.as_deref().filter(|path| path.exists()) else {
        return Ok(None);
    };
    let chain: Vec<CertificateDer> = read_pem(certificate, "client certificate")?;
    let path = settings.key.as_deref().ok_or_else(|| Error::settings("sslcert is set, but sslkey is not"))?;

    let metadata = fs::metadata(path).map_err(|error| unreadable("private key", path, error))?;
    let forbidden = if metadata.uid() == 0 { 0o037 } else { 0o077 };
    if metadata.mode() & forbidden != 0 {
        return Err(Error::settings(format!("others have access to private key {}", path.display()))
            .with_hint("set its mode to 0600, or to 0640 if root owns it"));
    }
    let bytes = fs::read(path).map_err(|error| unreadable("private key", path, error))?;
    // The parser's own errors can quote the file.
    let key =
        PrivateKeyDer::from_pem_slice(&bytes).ok().or_else(|| bytes.try_into().ok()).ok_or_else(|| {
            Error::settings(format!("{} holds no usable private key", path.display()))
                .with_hint("encrypted keys are not supported; \"openssl pkey\" writes a plain copy")
        })?;
    let key = provider
        .key_provider
        .load_private_key(key)
        .map_err(|error| unreadable("private key", path, error))?;

    // rustls would compare the two itself, but refuses version 1 certificates in doing so.
    if let (Some(own), Ok(certified)) = (key.public_key(), super::verify::public_key(&chain[0]))
        && own != certified
    {
        return Err(Error::settings(format!(
            "{} is not the key of {}",
            path.display(),
            certificate.display()
        )));
    }
    Ok(Some(CertifiedKey::new(chain, key)))
}

/// Reads one or more objects.
fn read_pem<T: PemObject>(path: &Path, what: &str) -> Result<Vec<T>> {
    let bytes = fs::read(path).map_err(|error| unreadable(what, path, error))?;
    let objects = T::pem_slice_iter(&bytes).collect::<std::result::Result<Vec<_>, _>>().ok();
    objects
        .filter(|objects| !objects.is_empty())
        .ok_or_else(|| unreadable(what, path, "it holds none in PEM format"))
}

fn unreadable(what: &str, path: &Path, cause: impl Display) -> Error {
    Error::settings(format!("could not read {what} {}: {cause}", path.display()))
}
