//! The variables that a store is given. It reads none of the process's by itself.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;
use std::sync::Arc;

#[derive(Clone, Default)]
pub(crate) struct Variables(Arc<BTreeMap<OsString, OsString>>);

impl Variables {
    pub(crate) fn new(all: impl IntoIterator<Item = (OsString, OsString)>) -> Variables {
        Variables(Arc::new(all.into_iter().collect()))
    }

    /// As in the clouds' own tools, an empty variable is not set.
    pub(crate) fn get(&self, name: &str) -> Option<String> {
        let value = self.0.get(OsStr::new(name))?.to_str()?.trim();
        (!value.is_empty()).then(|| value.to_owned())
    }

    /// The same without those whose name is `unwanted`.
    pub(crate) fn without(&self, unwanted: impl Fn(&str) -> bool) -> Variables {
        let all = self.0.iter().map(|(name, value)| (name.clone(), value.clone()));
        Variables::new(all.filter(|(name, _)| !name.to_str().is_some_and(&unwanted)))
    }

    /// The first of these that is set.
    pub(crate) fn first(&self, names: &[&str]) -> Option<String> {
        names.iter().find_map(|name| self.get(name))
    }

    /// Those with this prefix that `object_store` knows.
    pub(crate) fn known<Key: FromStr>(&self, prefix: &str) -> Vec<(Key, String)> {
        let names = self.0.keys().filter_map(|name| name.to_str()).filter(|name| name.starts_with(prefix));
        names.filter_map(|name| Some((name.to_lowercase().parse().ok()?, self.get(name)?))).collect()
    }

    /// `HOME`, or else the user's home in the password database.
    pub(crate) fn home(&self) -> Option<PathBuf> {
        let in_variable = self.0.get(OsStr::new("HOME")).filter(|home| !home.is_empty()).map(PathBuf::from);
        in_variable.or_else(|| {
            use uzers::os::unix::UserExt;
            Some(uzers::get_user_by_uid(uzers::get_current_uid())?.home_dir().to_owned())
        })
    }

    /// A program that gets these variables and no others.
    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&*self.0);
        command
    }
}

/// The values hold secrets.
impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
