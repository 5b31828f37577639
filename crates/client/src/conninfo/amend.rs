//! Changing a connection string before it is resolved, as `-h`, `-p` and `-U` do.

use super::{ConnInfo, pair, parse};
use crate::Result;

impl ConnInfo {
    /// The value that a connection string or URI itself gives an option.
    pub fn option_in(conninfo: &str, key: &str) -> Result<Option<String>> {
        Ok(parse::parse(conninfo)?.get(key).map(str::to_owned))
    }

    /// A connection string with these options in place of those of `conninfo`, which may also be a URI or the name of a
    /// database.
    pub fn amend(conninfo: &str, changes: &[(&str, &str)]) -> Result<String> {
        let mut options = parse::parse(conninfo)?;
        // The address is that of the old host, and would outrank the new one.
        let has_new_host = changes.iter().any(|&(key, _)| key == "host") && options.get("host").is_some();
        for (key, value) in changes {
            options.set(key, value)?;
        }
        let password = options.get("password").map(|password| ("password", password));
        let kept = options.public().chain(password).filter(|&(key, _)| !(has_new_host && key == "hostaddr"));
        Ok(kept.map(|(key, value)| pair(key, value)).collect::<Vec<_>>().join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_replace_their_options_and_stay_text() {
        let amended = |conninfo| ConnInfo::amend(conninfo, &[("host", "/it's here"), ("port", "7")]).unwrap();
        assert_eq!(amended("shop"), r"dbname=shop host='/it\'s here' port=7");
        assert_eq!(
            amended("postgres://me:a%20b@old:1/shop?hostaddr=127.0.0.1"),
            r"dbname=shop host='/it\'s here' port=7 user=me password='a b'"
        );
    }
}
