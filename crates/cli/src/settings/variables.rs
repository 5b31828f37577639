//! The `PGREEL_*` variables that clap does not read, and those that nothing reads.

use std::env;

use pgreel_base::refused;

use super::keys::{self, Topic, Values};
use super::mistakes::{Mistake, MistakeKind};

const PREFIX: &str = "PGREEL_";
/// The keys whose variable is read here.
const READ_HERE: [&str; 5] = ["cluster", "jobs", "archive_memory", "codec", "dbname"];
/// The variables that belong to no flag.
const WITHOUT_FLAG: [&str; 6] =
    ["passphrase", "passphrase_file", "new_passphrase", "new_passphrase_file", "retry_seconds", "debug"];

/// `of_flags` are the variables that clap reads, for any command.
pub(super) fn read(of_flags: &[String], mistakes: &mut Vec<Mistake>) -> Values {
    let mut values = Values::default();
    for key in READ_HERE.into_iter().filter_map(keys::find) {
        let Some(value) = env::var_os(variable(key.name)) else { continue };
        let set =
            value.to_str().ok_or("it is not UTF-8".into()).and_then(|text| (key.set)(&mut values, text));
        if let Err(why) = set {
            let error = refused!("cannot use {}: {why}", variable(key.name));
            mistakes.push(Mistake { topic: key.topic, kind: MistakeKind::BadValue, error });
        }
    }
    let ours = READ_HERE.into_iter().chain(WITHOUT_FLAG).map(variable);
    let known: Vec<String> = of_flags.iter().cloned().chain(ours).collect();
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    mistakes.extend(names.filter(|name| !known.contains(name)).filter_map(|name| misspelt(&name, &known)));
    values
}

fn variable(key: &str) -> String {
    format!("{PREFIX}{}", key.to_uppercase())
}

/// Scripts and Kubernetes make variables of their own with this prefix. So only one that is nearly a known one is a
/// mistake, and only while the known one is unset.
fn misspelt(name: &str, known: &[String]) -> Option<Mistake> {
    let typed = match name.strip_prefix(PREFIX)? {
        "REPOSITORY" => "REPO",
        "KEY" => "KEY_FILE",
        "CONF" | "CONFIG_FILE" => "CONFIG",
        typed => typed,
    };
    let mut unset = known.iter().filter(|known| env::var_os(known).is_none());
    let meant =
        unset.find_map(|known| known.strip_prefix(PREFIX).filter(|it| keys::is_misspelling(typed, it)))?;
    let topic = match meant {
        "CONFIG" => Topic::SettingsFile,
        "PASSPHRASE" => Topic::Encryption,
        key => keys::find(&key.to_lowercase()).map_or(Topic::Other, |key| key.topic),
    };
    let error = refused!("the variable {name} means nothing to pgreel")
        .with_hint(format!("did you mean {PREFIX}{meant}?"));
    Some(Mistake { topic, kind: MistakeKind::UnknownVariable, error })
}
