//! The syntax of connection strings and URIs.
//!
//! A mistyped string can put a password anywhere, so no error here quotes its input.

use super::options::Options;
use crate::{Error, Result};

/// Parses a `key=value` string, a URI or a bare database name.
pub(super) fn parse(text: &str) -> Result<Options> {
    let mut options = Options::default();
    if let Some(rest) = text.strip_prefix("postgresql://").or_else(|| text.strip_prefix("postgres://")) {
        parse_uri(rest, &mut options)?;
    } else if text.split('=').next().is_some_and(|start| start.contains("://")) {
        return Err(Error::settings("a connection URI must start with postgresql:// or postgres://"));
    } else if text.contains('=') {
        parse_pairs(text, &mut options)?;
    } else if !text.is_empty() {
        options.set("dbname", text)?;
    }
    Ok(options)
}

fn parse_pairs(text: &str, options: &mut Options) -> Result<()> {
    let malformed = |what: &str| {
        Error::settings(format!("the connection string has {what}"))
            .with_hint("write key=value pairs, with single quotes around a value that holds spaces")
    };
    let mut rest = text.trim_ascii_start();
    let mut previous = "";
    while !rest.is_empty() {
        let (key, tail) = rest
            .split_once('=')
            .map(|(key, tail)| (key.trim_ascii_end(), tail.trim_ascii_start()))
            .filter(|(key, _)| !key.contains(char::is_whitespace))
            .ok_or_else(|| malformed("a word without \"=\""))?;
        let (value, tail) = take_value(tail).ok_or_else(|| malformed("an unclosed quote"))?;
        options.set_after(previous, key, &value)?;
        (previous, rest) = (key, tail.trim_ascii_start());
    }
    Ok(())
}

/// Splits a plain or quoted value off the front of `text`.
fn take_value(text: &str) -> Option<(String, &str)> {
    let quoted = text.strip_prefix('\'');
    let mut chars = quoted.unwrap_or(text).chars();
    let mut value = String::new();
    loop {
        match chars.next() {
            Some('\\') => value.extend(chars.next()),
            Some('\'') if quoted.is_some() => break,
            Some(c) if quoted.is_none() && c.is_ascii_whitespace() => break,
            Some(c) => value.push(c),
            None if quoted.is_some() => return None,
            None => break,
        }
    }
    Some((value, chars.as_str()))
}

/// Parses `[user[:password]@][host[:port],...][/dbname][?key=value&...]`.
fn parse_uri(text: &str, options: &mut Options) -> Result<()> {
    let authority = text.split('/').next().unwrap_or_default();
    let rest = match authority.rsplit_once('@') {
        Some((login, _)) => {
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            set_part(options, "user", &decode(user)?)?;
            set_part(options, "password", &decode(password)?)?;
            &text[login.len() + 1..]
        }
        None => text,
    };
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    if dbname.contains('@') {
        // Most likely a password with a slash in it, whose halves would be shown as a port and a database.
        return Err(malformed_uri("has \"@\" after \"/\""));
    }

    let (mut hosts, mut ports) = (Vec::new(), Vec::new());
    for server in servers.split(',') {
        let (host, port) =
            split_server(server).ok_or_else(|| malformed_uri("has a malformed IPv6 address"))?;
        hosts.push(decode(host)?);
        ports.push(decode(port)?);
    }
    set_part(options, "host", &hosts.join(","))?;
    set_part(options, "port", &ports.join(","))?;
    set_part(options, "dbname", &decode(dbname)?)?;

    let mut previous = String::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) =
            pair.split_once('=').ok_or_else(|| malformed_uri("has a parameter without \"=\""))?;
        let (key, value) = (decode(key)?, decode(value)?);
        match (key.as_str(), value.as_str()) {
            // JDBC's spelling, which libpq takes too.
            ("ssl", "true") => options.set("sslmode", "require")?,
            (key, value) => options.set_after(&previous, key, value)?,
        }
        previous = key;
    }
    Ok(())
}

fn split_server(server: &str) -> Option<(&str, &str)> {
    let Some(bracketed) = server.strip_prefix('[') else {
        return Some(server.split_once(':').unwrap_or((server, "")));
    };
    match bracketed.split_once(']')? {
        ("", _) => None,
        (host, "") => Some((host, "")),
        (host, port) => Some((host, port.strip_prefix(':')?)),
    }
}

/// A part that the URI leaves out stays open to the service file and the environment.
fn set_part(options: &mut Options, key: &str, value: &str) -> Result<()> {
    if value.is_empty() { Ok(()) } else { options.set(key, value) }
}

fn decode(text: &str) -> Result<String> {
    let invalid = || malformed_uri("has an invalid percent escape");
    let mut decoded = Vec::with_capacity(text.len());
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        if byte == b'%' {
            let mut digit =
                || bytes.next().and_then(|digit| char::from(digit).to_digit(16)).ok_or_else(invalid);
            decoded.push((digit()? * 16 + digit()?) as u8);
        } else {
            decoded.push(byte);
        }
    }
    String::from_utf8(decoded).map_err(|_| invalid())
}

fn malformed_uri(what: &str) -> Error {
    Error::settings(format!("the connection URI {what}"))
        .with_hint("percent-encode the characters % / @ : ? & inside names and passwords")
}
