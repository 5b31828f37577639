//! Whether a certificate was issued for a host, by libpq's rules.
//!
//! They are wider than a browser's: the common name counts when no alternative name of the host's kind is there.

use std::net::IpAddr;

use x509_cert::Certificate;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use crate::{Error, Result};

/// `constrained` says that an authority may only vouch for certain names. Those limits are enforced on
/// alternative names of the right kind alone, so then nothing else counts.
pub(super) fn check(certificate: &Certificate, host: &str, constrained: bool) -> Result<()> {
    let certificate = certificate.tbs_certificate();
    let alternatives = certificate
        .get_extension::<SubjectAltName>()
        .map_err(|error| {
            Error::rejected(format!("the names in the server's certificate are malformed: {error}"))
        })?
        .map_or_else(Vec::new, |(_, names)| names.0);

    let address = host.parse::<IpAddr>().ok();
    let (mut names, mut addresses) = (Vec::new(), Vec::new());
    for alternative in &alternatives {
        match alternative {
            GeneralName::DnsName(name) => names.push(name.to_string()),
            GeneralName::IpAddress(octets) => addresses.extend(ip_address(octets.as_bytes())),
            _ => {}
        }
    }
    let has_own_kind = if address.is_some() { !addresses.is_empty() } else { !names.is_empty() };
    if !has_own_kind && !constrained {
        names
            .extend(certificate.subject().common_name().ok().flatten().map(|name| name.value().into_owned()));
    }
    let by_address = address.is_some_and(|address| addresses.contains(&address));
    let by_name = !(constrained && address.is_some()) && names.iter().any(|name| matches(name, host));
    if by_address || by_name {
        return Ok(());
    }
    names.extend(addresses.iter().map(IpAddr::to_string));
    Err(Error::rejected(format!("the server's certificate is for {names:?}, not for \"{host}\""))
        .with_hint("set host to one of its names; hostaddr can still give the address"))
}

fn ip_address(octets: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(octets)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from))
        .ok()
}

/// A leading `*` stands for exactly one label.
fn matches(pattern: &str, host: &str) -> bool {
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => {
            !label.is_empty() && !rest.is_empty() && domain.eq_ignore_ascii_case(rest)
        }
        _ => pattern.eq_ignore_ascii_case(host),
    }
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_wildcard_covers_exactly_one_label() {
        assert!(matches("*.example.com", "DB.Example.com"));
        assert!(!matches("*.example.com", "a.db.example.com"));
        assert!(!matches("*.example.com", "example.com"));
        assert!(!matches("*.example.com", ".example.com"));
        assert!(!matches("d*.example.com", "db.example.com"));
    }
}
