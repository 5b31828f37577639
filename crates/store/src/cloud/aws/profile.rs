//! A profile in AWS's shared files, `~/.aws/config` and `~/.aws/credentials`.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::PathBuf;

use pgreel_base::{Result, refused};

use crate::variables::Variables;

/// Nested settings have a dot in their name, as in `s3.endpoint_url`.
type Section = HashMap<String, String>;

pub(super) struct Profile {
    pub name: String,
    values: Section,
}

impl Profile {
    /// The profile with this name, which must exist, or else the default one, which need not.
    pub(super) fn load(wanted: Option<&str>, variables: &Variables) -> Result<Profile> {
        let name = wanted.unwrap_or("default");
        let config = read(variables, "AWS_CONFIG_FILE", "config", wanted.is_some())?;
        let credentials = read(variables, "AWS_SHARED_CREDENTIALS_FILE", "credentials", wanted.is_some())?;
        let found = [
            section(&config, &["default"]).filter(|_| name == "default"),
            section(&config, &["profile", name]),
            section(&credentials, &[name]),
        ];
        if name != "default" && found.iter().all(Option::is_none) {
            return Err(refused!("there is no AWS profile {name:?}").with_hint(
                "profiles are in ~/.aws/config and ~/.aws/credentials of the user who runs pgreel.",
            ));
        }
        let mut values: Section = found.into_iter().flatten().flatten().collect();
        let services = values.get("services").and_then(|name| section(&config, &["services", name]));
        values.extend(services.into_iter().flatten());
        Ok(Profile { name: name.to_owned(), values })
    }

    pub(super) fn get(&self, name: &str) -> Option<String> {
        self.values.get(name).filter(|value| !value.is_empty()).cloned()
    }
}

/// A file that is not there is empty. So is one that nobody asked for in another user's home, as under `sudo`.
fn read(variables: &Variables, variable_name: &str, usual_name: &str, needed: bool) -> Result<String> {
    let named = variables.get(variable_name).map(PathBuf::from);
    let needed = needed || named.is_some();
    let Some(path) = named.or_else(|| Some(variables.home()?.join(".aws").join(usual_name))) else {
        return Ok(String::new());
    };
    match pgreel_base::read_text(&path) {
        Ok(text) => Ok(text),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
        Err(_) if !needed && !path.exists() => Ok(String::new()),
        Err(error) => Err(refused!("cannot read {}: {error}", path.display())),
    }
}

/// The settings under every heading that consists of these words.
fn section(text: &str, heading: &[&str]) -> Option<Section> {
    let (mut found, mut inside, mut parent) = (None::<Section>, false, None::<(String, usize)>);
    for line in text.lines() {
        let indent = line.len() - line.trim_start().len();
        let line = [" #", " ;", "\t#", "\t;"]
            .iter()
            .fold(line.trim(), |line, mark| line.split_once(mark).map_or(line, |(before, _)| before));
        if let Some((words, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let words = words.split_whitespace().map(|word| word.trim_matches('"'));
            (inside, parent) = (words.eq(heading.iter().flat_map(|part| part.split_whitespace())), None);
            if inside {
                found.get_or_insert_default();
            }
        } else if let Some((name, value)) =
            line.split_once('=').filter(|_| inside && !line.starts_with(['#', ';']))
        {
            let (mut name, value) = (name.trim().to_lowercase(), value.trim());
            match &parent {
                Some((outer, outer_indent)) if indent > *outer_indent => name = format!("{outer}.{name}"),
                _ => parent = value.is_empty().then(|| (name.clone(), indent)),
            }
            found.get_or_insert_default().insert(name, value.to_owned());
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sections_have_comments_nesting_and_repeats() {
        let text = "[profile a] # first\r\nRegion = x ; why\r\n#output = json\r\ns3 =\r\n  endpoint_url = http://h/#b\r\n\
                    key=a=b\r\n[profile ab]\r\nregion = y\r\n[ profile  a ]\r\n  more = 1\r\n[empty]";
        let mut found: Vec<_> =
            section(text, &["profile", "a"]).unwrap().into_iter().map(|(k, v)| format!("{k}:{v}")).collect();
        found.sort();
        assert_eq!(found, ["key:a=b", "more:1", "region:x", "s3.endpoint_url:http://h/#b", "s3:"]);
        assert_eq!(section(text, &["empty"]), Some(Section::new()));
        assert_eq!(section(text, &["a"]), None);
    }
}
