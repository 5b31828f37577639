//! `sftp://[USER@]HOST[:PORT]/PATH`.

use std::fmt;

use pgreel_base::{Result, refused};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub(super) user: Option<String>,
    /// An IPv6 address is in brackets.
    pub(super) host: String,
    pub(super) port: Option<u16>,
    /// Begins with `/`. A first part `~` is the user's home.
    path: String,
}

impl Address {
    /// Takes what follows `sftp://`. That is not repeated in an error, since it may hold a password.
    pub(crate) fn parse(text: &str) -> Result<Address> {
        let refuse = |why: &str| {
            refused!("the repository's address {why}").with_hint(
                "write sftp://USER@HOST:PORT/PATH, with /~/PATH for the user's home. USER and PORT may be left out.",
            )
        };
        let (authority, path) = text.split_once('/').ok_or_else(|| refuse("has no path"))?;
        let (user, server) =
            authority.rsplit_once('@').map_or((None, authority), |(user, at)| (Some(user), at));
        if user.is_some_and(|user| user.contains(':')) {
            return Err(refused!("the repository's address must hold no password")
                .with_hint("pgreel logs in with an SSH key."));
        }
        let (host, port) = match server.rsplit_once(':').filter(|_| !server.ends_with(']')) {
            Some((host, port)) => {
                (host, Some(port.parse().map_err(|_| refuse("has no number as its port"))?))
            }
            None => (server, None),
        };
        // ssh must not take a name for an option, nor the shell of a ProxyCommand for syntax.
        let is_name = |name: &str, more: &str| {
            let is_plain = |c: char| c.is_alphanumeric() || "-_.".contains(c) || more.contains(c);
            !name.is_empty() && !name.starts_with('-') && name.chars().all(is_plain)
        };
        let in_brackets = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        if !in_brackets.map_or(is_name(host, ""), |host| is_name(host, ":")) {
            return Err(refuse("names no host"));
        }
        if user.is_some_and(|user| !is_name(user, "@+")) {
            return Err(refuse("has an impossible user"));
        }
        let parts: Vec<&str> = path.split('/').filter(|part| !part.is_empty()).collect();
        let path = format!("/{}", parts.join("/"));
        Ok(Address { user: user.map(str::to_owned), host: host.to_owned(), port, path })
    }

    /// The path as the server takes it, whose relative ones begin at the user's home.
    pub(super) fn root(&self) -> String {
        match self.path.strip_prefix("/~") {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => format!(".{rest}"),
            _ => self.path.clone(),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = self.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        write!(f, "sftp://{user}{}{port}{}", self.host, self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_written_or_refused() {
        for (text, root) in
            [("h/a b/c", "/a b/c"), ("me@corp@[::1]:22/~/a", "./a"), ("[::1]/~a", "/~a"), ("h/", "/")]
        {
            let address = Address::parse(text).unwrap();
            assert_eq!((address.to_string(), address.root()), (format!("sftp://{text}"), root.to_owned()));
        }
        assert_eq!(Address::parse("h//a//b/").unwrap(), Address::parse("h/a/b").unwrap());
        for text in
            ["h", "h:a/b", "h:/a", "h:70000/a", "/a", "-v/a", "-v@h/a", "@h/a", "a b/c", "me:hush@h/a"]
        {
            assert!(!Address::parse(text).unwrap_err().to_string().contains("hush"));
        }
    }
}
