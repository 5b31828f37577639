//! The copy's settings: it starts, it ends recovery where it was told to, and it does not harm the original.
//!
//! [`Settings::decide`] only reads, so a dry run lists the same changes that [`Settings::write`] makes.

mod configuration;
mod home;
mod inert;
mod inherited;
mod marked;
mod recovery;
mod saved;
mod view;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pgreel_base::{if_there, refused};
use pgreel_repo::backup::Node;

pub(super) use home::Home;
pub use marked::forget_recovery;
pub(super) use marked::{end_inertness, is_inert};

use super::destination::{Destination, ensure_replaceable};
use super::{Action, Job, Purpose};
use crate::conf;
use crate::datadir::resolve;
use crate::text::server_command;
use crate::wal_settings::WalSettings;
use configuration::Configuration;
use marked::Group;
use view::View;

/// For a backup that lacks the original's, which lay outside the data directory. They let only this host's users in.
const STAND_INS: [(&str, &str, &str); 3] = [
    ("config_file", conf::MAIN, "listen_addresses = ''\n"),
    ("hba_file", "pg_hba.conf", "local all all peer\nlocal replication all peer\n"),
    ("ident_file", "pg_ident.conf", ""),
];

pub(super) struct Settings<'a> {
    home: &'a Home,
    /// The new content of each file that changes.
    files: BTreeMap<PathBuf, Vec<u8>>,
    /// What each setting ends up as.
    pub values: BTreeMap<String, Vec<u8>>,
    pub changes: Vec<String>,
}

/// The settings while they are being decided.
struct Draft<'a> {
    job: &'a Job<'a>,
    is_sealed: bool,
    view: &'a View<'a>,
    /// What each setting ends up as so far.
    values: BTreeMap<String, Vec<u8>>,
    /// What is added to `postgresql.auto.conf`.
    added: Vec<(Group, String, Vec<u8>)>,
    /// Those among them that only bring the backup's files up to date, or in line with this host.
    fitted: Vec<&'static str>,
    changes: Vec<String>,
}

impl<'a> Settings<'a> {
    /// The server of a copy that `is_sealed` starts with no recovery.
    pub(super) fn decide(
        job: &Job,
        destination: &Destination,
        home: &'a Home,
        is_sealed: bool,
    ) -> Result<Self> {
        let view = View { backup: job.backup, destination, home };
        let Configuration { values, edited, turned_off, overrides } =
            Configuration::read(&view, job.purpose())?;
        let mut files = home.files.clone();
        files.extend(edited);
        let (added, fitted, changes) = (Vec::new(), Vec::new(), home.changes.clone());
        let mut draft = Draft { job, is_sealed, view: &view, values, added, fitted, changes };
        if !turned_off.is_empty() {
            draft
                .changes
                .push(format!("turned off inherited settings: {}", Vec::from_iter(turned_off).join(", ")));
        }
        for (name, value) in overrides {
            draft.set(Group::Lasting, &name, value);
        }
        draft.take_choices()?;
        for (setting, name, content) in STAND_INS {
            let path = destination.root.join(name);
            if let Some(outside) = home.logins.get(setting).filter(|_| !draft.is_set(setting)) {
                draft.set(Group::Lasting, setting, outside.as_os_str().as_encoded_bytes());
            }
            let is_elsewhere = draft.is_set(setting) || (name == conf::MAIN && view.main_file() != path);
            if !is_elsewhere && !view.has(&path) {
                files.insert(
                    path,
                    format!("# Written by pgreel restore, since the backup has no such file.\n{content}")
                        .into(),
                );
                draft.changes.push(format!("made a minimal {name}, since the backup has none"));
            }
        }

        draft.fit_this_host();
        if job.purpose() == Purpose::Replacement {
            draft.ensure_archiving();
        }
        if !view.has_live_settings() {
            draft.follow_the_wal()?;
        }
        if !is_sealed {
            recovery::configure(&mut draft);
        }
        draft.raise_limits()?;
        if job.purpose() == Purpose::Inert {
            inert::configure(&mut draft);
        }

        let main = resolve(&view.main_file());
        if home.files.contains_key(&main) || !view.has(&main) {
            draft.move_fitted_into(&main, &mut files);
        }
        let auto = files.entry(destination.root.join(conf::AUTO)).or_default();
        marked::append(auto, &draft.added);
        files.keys().try_for_each(|path| ensure_replaceable(path))?;
        let signal = if job.request.role.standby { "standby.signal" } else { "recovery.signal" };
        files.extend((!is_sealed).then(|| (destination.root.join(signal), Vec::new())));
        Ok(Settings { home, files, values: draft.values, changes: draft.changes })
    }

    /// Takes the settings files out of the directory until they are written. No server starts there meanwhile, unless
    /// it is given others.
    pub(super) fn withhold(&mut self, root: &Path) -> Result<()> {
        for path in [conf::MAIN, conf::AUTO].map(|name| root.join(name)) {
            if let Some(content) = if_there(fs_err::read(&path))? {
                fs_err::remove_file(&path)?;
                self.files.entry(path).or_insert(content);
            }
        }
        Ok(())
    }

    pub(super) fn write(&self) -> Result<()> {
        self.home.write(&self.files)
    }
}

impl Draft<'_> {
    fn value(&self, name: &str) -> &[u8] {
        self.values.get(name).map_or(&[], Vec::as_slice)
    }

    fn is_set(&self, name: &str) -> bool {
        !self.value(name).is_empty()
    }

    fn is_on(&self, name: &str) -> Option<bool> {
        let value = self.value(name);
        if value.eq_ignore_ascii_case(b"always") { Some(true) } else { conf::boolean(value) }
    }

    /// Whether `--set` gave this setting.
    fn is_chosen(&self, name: &str) -> bool {
        self.job.request.role.settings.iter().any(|(chosen, _)| chosen == name)
    }

    fn set(&mut self, group: Group, name: &str, value: impl Into<Vec<u8>>) {
        let value = value.into();
        self.values.insert(name.into(), value.clone());
        self.added.push((group, name.into(), value));
    }

    /// Sets a setting and says why, unless `--set` gave it.
    fn change(&mut self, group: Group, name: &str, value: impl Into<Vec<u8>>, change: impl Into<String>) {
        if !self.is_chosen(name) {
            self.set(group, name, value);
            self.changes.push(change.into());
        }
    }

    fn fit(&mut self, name: &'static str, value: impl Into<Vec<u8>>, change: impl Into<String>) {
        self.fitted.extend((!self.is_chosen(name)).then_some(name));
        self.change(Group::Lasting, name, value, change);
    }

    /// In `postgresql.auto.conf` they would outrank whatever the operator writes into the main file, for ever.
    fn move_fitted_into(&mut self, main: &Path, files: &mut BTreeMap<PathBuf, Vec<u8>>) {
        let auto = files.get(&self.view.destination.root.join(conf::AUTO)).cloned().unwrap_or_default();
        let is_moved = |(group, name, _): &mut (Group, String, Vec<u8>)| {
            *group == Group::Lasting
                && self.fitted.contains(&name.as_str())
                && conf::value_in(&auto, name).is_none()
        };
        if let Some(content) = files.get_mut(main) {
            marked::append(content, &self.added.extract_if(.., is_moved).collect::<Vec<_>>());
        }
    }

    fn take_choices(&mut self) -> Result<()> {
        let role = &self.job.request.role;
        for (name, value) in &role.settings {
            let is_ours = name.starts_with("recovery_target")
                || name.starts_with(marked::PREFIX)
                || ["restore_command", "recovery_end_command", "data_directory", "config_file"]
                    .contains(&name.as_str())
                || conf::INCLUDES.contains(&name.as_str());
            ensure!(
                !is_ours,
                refused!("--set cannot give {name}").with_hint("DIR says where the copy is, and --time, --timeline, --action and their like how it recovers.")
            );
            self.set(Group::Lasting, name, value.as_str());
            self.changes.push(format!("set {name}"));
        }
        let gives = |name: &str, on: bool| self.is_chosen(name) && self.is_on(name) == Some(on);
        ensure!(
            !(self.job.purpose() == Purpose::Inert && gives("archive_mode", true)),
            refused!("--set cannot turn archive_mode on")
                .with_hint("give --archive if this copy replaces the original.")
        );
        ensure!(
            !(role.archive && gives("archive_mode", false)),
            refused!("--set turns archive_mode off, and --archive turns it on")
        );
        ensure!(
            !(role.action == Action::Pause && self.job.has_target() && gives("hot_standby", false)),
            refused!("a server cannot pause with hot_standby off")
                .with_hint("give --action shutdown or --action promote.")
        );
        Ok(())
    }

    fn fit_this_host(&mut self) {
        let root = &self.view.destination.root;
        let files = [
            ("ssl_cert_file", "server.crt"),
            ("ssl_key_file", "server.key"),
            ("ssl_ca_file", ""),
            ("ssl_crl_file", ""),
            ("ssl_dh_params_file", ""),
        ];
        let path_of = |(name, default): (&str, &str)| {
            super::path_of(self.values.get(name).map_or(default.as_bytes(), Vec::as_slice))
        };
        let absent = files
            .map(path_of)
            .into_iter()
            .find(|path| *path != Path::new("") && !self.view.has(&root.join(path)));
        if let Some(path) = absent.filter(|_| self.is_on("ssl") == Some(true)) {
            let change = format!("turned ssl off, since {} is absent or unreadable", path.display());
            self.fit("ssl", "off", change);
        }

        // A session can have turned this on for itself, and recovery panics without it.
        let mut entries = self.job.backup.manifest.entries.iter();
        let in_backup = entries.any(|entry| {
            entry.node == Node::Directory && entry.path().parent() == Some("pg_tblspc".as_ref())
        });
        if (in_backup || self.job.plan.survey.has_in_place_tablespace)
            && self.is_on("allow_in_place_tablespaces") != Some(true)
        {
            let change = "turned allow_in_place_tablespaces on, since the cluster has such a tablespace";
            self.change(Group::Lasting, "allow_in_place_tablespaces", "on", change);
        }
    }

    fn ensure_archiving(&mut self) {
        if self.is_set("synchronous_standby_names") {
            let change =
                "kept synchronous_standby_names, so commits wait until such a standby follows this server";
            self.changes.push(change.into());
        }
        let has_archiver = self.is_set("archive_library") || self.is_set("archive_command");
        if self.is_on("archive_mode") == Some(true) && has_archiver {
            self.changes.push("kept the original's archiver. `pgreel check` proves that it works here, and `pgreel setup --replace` mends it".into());
            return;
        }
        let change =
            "turned archiving on, since the configuration lacks it; `pgreel setup` switches to the module";
        self.change(Group::Lasting, "archive_mode", "on", change);
        if !self.is_chosen("archive_library") && !self.is_chosen("archive_command") {
            let program = server_command(&self.job.request.resources.program);
            self.set(Group::Lasting, "archive_library", "");
            self.set(Group::Lasting, "archive_command", [program, b" wal push %p".to_vec()].concat());
        }
    }

    /// The backup's files can be older than a change of these settings.
    fn follow_the_wal(&mut self) -> Result<()> {
        for (name, logged) in WalSettings::read(self.job.plan, &self.job.backup.control)?.at_end() {
            let configured = match name {
                "wal_level" => self.values.get(name).map_or(&b"replica"[..], Vec::as_slice),
                _ if self.is_on(name) == Some(true) => b"on",
                _ => b"off",
            };
            if !configured.eq_ignore_ascii_case(logged.as_bytes()) {
                self.fit(name, logged, format!("set {name} to {logged}, as the WAL has it"));
            }
        }
        Ok(())
    }

    /// A standby that takes queries refuses WAL from a server with higher limits than its own.
    fn raise_limits(&mut self) -> Result<()> {
        // In the order of the control file's.
        let defaults = [100, 8, 10, 0, self.job.backup.control.major().default_locks_per_transaction()];
        for (index, (name, in_backup)) in self.job.backup.control.limits().into_iter().enumerate() {
            let needed = in_backup.max(self.job.plan.survey.limits[index]);
            if needed <= conf::integer(self.value(name)).unwrap_or(defaults[index]) {
                continue;
            }
            // Prepared transactions need their room with or without queries, and outlast recovery.
            let is_for_queries = name != "max_prepared_transactions";
            if is_for_queries && self.is_sealed && (self.is_chosen(name) || self.view.has_live_settings()) {
                continue;
            }
            if self.is_chosen(name) {
                ensure!(
                    is_for_queries && self.is_on("hot_standby") == Some(false),
                    refused!(
                        "--set gives a lower {name} than the {needed} that recovery of this WAL requires"
                    )
                    .with_hint("lower it once the server has promoted.")
                );
            } else if is_for_queries && self.view.has_live_settings() {
                let change = format!("raised {name} to {needed} until recovery ends, as the WAL requires");
                self.change(Group::Recovery, name, needed.to_string(), change);
            } else {
                self.fit(name, needed.to_string(), format!("raised {name} to {needed}, as the WAL requires"));
            }
        }
        Ok(())
    }
}
