//! Choosing between this host's settings and the backup's.
//!
//! | This host has | The copy gets |
//! |---|---|
//! | Settings that name the directory | Those. The backup's replace them only on request |
//! | None where the original's were, and the copy takes the original's place | The backup's, put back there |
//! | Anything else | The backup's, inside the directory |

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pgreel_base::refused;
use pgreel_wal::Major;

use super::Home;
use crate::datadir::resolve;
use crate::outside::{self, Found, Syntax, ThisHost};
use crate::restore::destination::{Destination, can_write_into};
use crate::restore::settings::saved::{self, Move, Saved, meaning};
use crate::restore::{Job, OutsideSettings, Purpose, path_of};
use crate::{conf, debian};

struct Chooser<'a> {
    job: &'a Job<'a>,
    destination: &'a Destination,
    major: Major,
    home: Home,
}

impl Home {
    /// Only reads.
    pub(in crate::restore) fn choose(job: &Job, destination: &Destination) -> Result<Home> {
        let saved = Saved::of(job.backup)?;
        let mut chooser =
            Chooser { job, destination, major: job.backup.control.major(), home: Home::default() };
        let (hosts, choice) = (chooser.hosts_main(saved.as_ref()), job.request.placement.outside_settings);
        let whole = saved.as_ref().filter(|saved| saved.has_main());
        ensure!(
            choice != Some(OutsideSettings::Replace) || whole.is_some(),
            refused!("backup {} has no postgresql.conf from outside its data directory", job.plan.backup.id)
                .with_hint("leave --outside-settings out.")
        );
        match (hosts, whole) {
            (Some(main), Some(saved)) if choice == Some(OutsideSettings::Replace) => {
                chooser.replace(saved, &main)?
            }
            (Some(main), _) => chooser.keep(whole, main)?,
            (None, Some(saved)) if chooser.may_put_back(saved) => {
                chooser.put_back(saved, &saved.index.config_file)
            }
            (None, _) => saved.iter().try_for_each(|saved| chooser.bring_inside(saved))?,
        }
        if chooser.home.main.is_some() {
            chooser.find_logins(whole)?;
        }
        Ok(chooser.home)
    }
}

impl Chooser<'_> {
    fn root(&self) -> &Path {
        &self.destination.root
    }

    fn is_outside(&self, path: &Path) -> bool {
        self.destination.inside(path).is_none()
    }

    fn is_in_originals_place(&self, saved: &Saved) -> bool {
        resolve(&saved.index.data_directory) == self.root()
    }

    /// The main file outside the directory with which this host starts a server there.
    fn hosts_main(&self, saved: Option<&Saved>) -> Option<PathBuf> {
        if let Some(last) = self.destination.config_file().filter(|path| std::fs::File::open(path).is_ok()) {
            return self.is_outside(last).then(|| last.to_owned());
        }
        let original = saved.filter(|saved| saved.has_main());
        let is_for_root = |main: &PathBuf| {
            let mut found = Found::default();
            found.take(&mut ThisHost, main, Syntax::Settings);
            match found.values.get("data_directory") {
                Some(directory) => resolve(&path_of(directory)) == self.root(),
                None if !found.files.contains_key(main) => false,
                None => {
                    original.is_some_and(|it| it.index.config_file == *main && self.is_in_originals_place(it))
                }
            }
        };
        let likely = original.map(|saved| saved.index.config_file.clone());
        let candidates = likely.into_iter().chain(debian::main_files(self.major));
        candidates.filter(|main| self.is_outside(main)).find(is_for_root)
    }

    /// Whether an old copy's server ran with a `postgresql.conf` in its directory.
    fn has_settings_inside(&self) -> bool {
        self.destination.has_own_settings()
            && self.destination.config_file().is_none_or(|path| !self.is_outside(path))
            && self.root().join(conf::MAIN).is_file()
    }

    fn may_put_back(&self, saved: &Saved) -> bool {
        let main = &saved.index.config_file;
        let takes_over = match debian::cluster_name(main, self.major) {
            Some(_) => {
                debian::is_in_use()
                    && (self.is_in_originals_place(saved) || self.job.purpose() == Purpose::Replacement)
            }
            // A backup must not be able to make root write wherever it says.
            None => self.is_in_originals_place(saved) && !rustix::process::geteuid().is_root(),
        };
        takes_over
            && self.job.request.placement.outside_settings != Some(OutsideSettings::Keep)
            && self.job.databases.is_none()
            && !self.has_settings_inside()
            && self.is_outside(main)
            && main.symlink_metadata().is_err()
            && can_write_into(saved.folder())
    }

    fn to_folder<'a>(&'a self, saved: &'a Saved, main: &'a Path) -> Move<'a> {
        Move { saved, root: self.root(), folder: main.parent(), trusts_host: true }
    }

    /// The backup's files as they are to be beside `main`, each with its syntax and mode.
    fn for_folder(&self, saved: &Saved, main: &Path) -> BTreeMap<PathBuf, (Vec<u8>, Syntax, u32)> {
        let moved = self.to_folder(saved, main);
        let mut files = BTreeMap::new();
        for file in &saved.index.files {
            let login_file = saved.login_files().into_iter().find(|(.., path)| *path == file.path);
            let place = match (moved.place(&file.path), login_file) {
                _ if file.path == saved.index.config_file => main.to_owned(),
                (Some(place), _) if file.path.starts_with(saved.folder()) => place,
                (None, Some((_, name, _))) => main.with_file_name(name),
                _ => continue,
            };
            let content =
                moved.rewrite(saved.content(&file.path).unwrap_or_default(), file.syntax, &file.path, &place);
            files.insert(place, (content, file.syntax, file.mode));
        }
        files
    }

    fn plan_outside(&mut self, path: &Path, content: Vec<u8>, mode: u32) {
        self.home.modes.insert(resolve(path), mode);
        self.home.files.insert(resolve(path), content);
    }

    fn plan_folders(&mut self, saved: &Saved, main: &Path) {
        for folder in saved.index.folders.iter().filter(|folder| folder.path.starts_with(saved.folder())) {
            if let Some(place) = self.to_folder(saved, main).place(&folder.path) {
                self.home.modes.insert(resolve(&place), folder.mode);
                self.home.folders.insert(resolve(&place));
            }
        }
    }

    /// A file that is there already stays, unless it is to be replaced.
    fn put_back(&mut self, saved: &Saved, main: &Path) {
        let replaces = self.job.request.placement.outside_settings == Some(OutsideSettings::Replace);
        let suffix = jiff::Timestamp::now().strftime("before-restore-%Y%m%dT%H%M%S%.6fZ").to_string();
        let folder = main.parent().unwrap_or(main).display();
        self.home.changes.push(format!("put the backup's settings into {folder}"));
        self.plan_folders(saved, main);
        for (path, (content, syntax, mode)) in self.for_folder(saved, main) {
            let is_environment = path == main.with_file_name(debian::ENVIRONMENT);
            if path.exists() {
                let old = std::fs::read(&path).ok();
                // The host's has the secrets that the backup's lacks.
                if !replaces || is_environment {
                    if !is_environment
                        && old.is_none_or(|old| meaning(&old, syntax) != meaning(&content, syntax))
                    {
                        self.home
                            .changes
                            .push(format!("kept {}, which differs from the backup's", path.display()));
                    }
                    continue;
                }
                if let Some(old) = old.filter(|old| *old != content) {
                    self.plan_outside(&path.with_added_extension(&suffix), old, 0o600);
                    self.home
                        .changes
                        .push(format!("replaced {}, and kept it as *.before-restore-*", path.display()));
                }
            } else if is_environment && !debian::withheld_in(&content).is_empty() {
                let names = debian::withheld_in(&content).join(", ");
                tracing::warn!(
                    "set {names} again in {}. A backup holds no variable that may be secret",
                    path.display()
                );
            }
            self.plan_outside(&path, content, mode);
        }
        self.home.main = Some(main.to_owned());
    }

    fn replace(&mut self, saved: &Saved, main: &Path) -> Result<()> {
        for path in self.for_folder(saved, main).keys().map(|path| resolve(path)) {
            let is_readable = !path.exists() || std::fs::File::open(&path).is_ok();
            ensure!(
                is_readable && can_write_into(path.parent().unwrap_or(&path)),
                refused!(
                    "cannot replace {}: this user may not read it, or write into its folder",
                    path.display()
                )
                .with_hint(
                    "give the folder and its files to the server's user, or leave --outside-settings out."
                )
            );
        }
        self.put_back(saved, main);
        Ok(())
    }

    fn keep(&mut self, saved: Option<&Saved>, main: PathBuf) -> Result<()> {
        let folder = main.parent().unwrap_or(&main);
        let mut differing = Vec::new();
        for (path, (content, syntax, mode)) in
            saved.map(|saved| self.for_folder(saved, &main)).unwrap_or_default()
        {
            let name = path.strip_prefix(folder).unwrap_or(&path).to_owned();
            let hosts = std::fs::read(&path).ok();
            if name == Path::new(debian::ENVIRONMENT)
                || hosts.as_ref().is_some_and(|it| meaning(it, syntax) == meaning(&content, syntax))
            {
                continue;
            }
            if name == Path::new("pg_hba.conf") {
                match hosts {
                    Some(hosts) => self.ensure_logins_are_not_lost(&path, &hosts, &content)?,
                    // No server starts without it.
                    None if path.symlink_metadata().is_err() && self.may_add_to(folder) => {
                        self.home.changes.push(format!("put the backup's {} back", path.display()));
                        self.plan_outside(&path, content, mode);
                        continue;
                    }
                    None => {}
                }
            }
            self.home.files.insert(self.root().join(outside::FOLDER).join(&name), content);
            differing.push(name.display().to_string());
        }

        let kept = format!("kept this host's settings in {}", folder.display());
        if differing.is_empty() {
            self.home.changes.push(kept);
        } else {
            let (names, copies) = (differing.join(", "), self.root().join(outside::FOLDER));
            self.home
                .changes
                .push(format!("{kept}. The backup has another {names}: see {}", copies.display()));
            // In place, the settings have merely moved on since the backup.
            if !self.destination.has_own_settings() && self.job.request.placement.outside_settings.is_none() {
                let warning = refused!(
                    "the server will use this host's {names} in {}, and not the backup's",
                    folder.display()
                )
                .with_hint(
                    "to get the backup's, run this restore again with --delta --outside-settings replace.",
                );
                tracing::warn!("{warning}");
            }
        }
        (self.home.main, self.home.is_hosts) = (Some(main), true);
        Ok(())
    }

    fn may_add_to(&self, folder: &Path) -> bool {
        self.job.request.placement.outside_settings.is_none() && can_write_into(folder)
    }

    /// Installing PostgreSQL makes a cluster, whose settings are easily left behind when its directory is cleared.
    fn ensure_logins_are_not_lost(&self, path: &Path, hosts: &[u8], backups: &[u8]) -> Result<()> {
        let request = &self.job.request;
        let takes_over =
            request.role.archive && !request.role.standby && !self.destination.has_own_settings();
        let is_lost = has_only_first_rules(hosts) && !has_only_first_rules(backups);
        ensure!(
            !(takes_over && is_lost && request.placement.outside_settings.is_none()),
            refused!("{} has only the rules of a new cluster, and the backup has others", path.display())
                .with_kind(pgreel_base::ErrorKind::Ambiguous)
                .with_detail("With this host's settings, the original's clients may not be able to log in.")
                .with_hint("add `--outside-settings replace` to take the backup's settings, or `--outside-settings keep`.")
        );
        Ok(())
    }

    fn bring_inside(&mut self, saved: &Saved) -> Result<()> {
        if self.has_settings_inside() {
            return Ok(());
        }
        // Beside the original's own `postgresql.conf`, the files of this host are another cluster's.
        let trusts_host = !saved.has_main() && self.job.purpose() == Purpose::Replacement;
        let root = self.root().to_owned();
        let moved = Move { saved, root: &root, folder: None, trusts_host };
        let main = ("config_file", conf::MAIN, saved.index.config_file.as_path());
        let mut taken = Vec::new();
        for (_, name, path) in [main].into_iter().chain(saved.login_files()) {
            let (place, syntax) =
                (root.join(name), if name == conf::MAIN { Syntax::Settings } else { Syntax::Logins });
            let (content, from) = match saved.content(path) {
                Some(_) if moved.place(path).is_some() => continue,
                Some(content) => (content.to_vec(), path.to_owned()),
                None => match saved::read(self.job.backup, name)? {
                    Some(content) => (content, saved.index.data_directory.join(name)),
                    None => continue,
                },
            };
            let is_saved = saved.content(path).is_some();
            self.home.superseded.extend(is_saved.then(|| path.to_owned()));
            let rewritten = moved.rewrite(&content, syntax, &from, &place);
            if (is_saved || rewritten != content) && self.may_write_inside(&place) {
                self.home.files.insert(place, rewritten);
                taken.push(name);
            }
        }
        if !taken.is_empty() {
            let names = taken.join(", ");
            self.home
                .changes
                .push(format!("made {names} from the original's files outside its data directory"));
        }
        Ok(())
    }

    /// An old copy keeps its own files.
    fn may_write_inside(&self, path: &Path) -> bool {
        !self.destination.has_own_settings() || path.symlink_metadata().is_err()
    }

    /// Finds the files of logins that go with a main file outside the directory.
    ///
    /// The directory gets no `postgresql.conf` that includes the main file. That one may set `data_directory`, so a
    /// clone of the directory would start on the original's files.
    fn find_logins(&mut self, saved: Option<&Saved>) -> Result<()> {
        let Some(main) = self.home.main.clone() else { return Ok(()) };
        let was_inside = saved.is_none() && saved::read(self.job.backup, conf::MAIN)?.is_some();
        if was_inside || self.destination.config_file() == Some(&main) {
            return Ok(());
        }
        for (number, (setting, name)) in
            [("hba_file", "pg_hba.conf"), ("ident_file", "pg_ident.conf")].into_iter().enumerate()
        {
            let original =
                saved.and_then(|saved| self.to_folder(saved, &main).place(saved.login_files()[number].2));
            let path = original.unwrap_or_else(|| main.with_file_name(name));
            if self.is_outside(&path) && (path.exists() || self.home.files.contains_key(&resolve(&path))) {
                self.home.logins.insert(setting, path);
            }
        }
        Ok(())
    }
}

/// Whether a `pg_hba.conf` is as `pg_createcluster` writes it.
fn has_only_first_rules(content: &[u8]) -> bool {
    const FIRST_RULES: &str = "local all postgres peer
        local all all peer
        host all all 127.0.0.1/32 scram-sha-256
        host all all ::1/128 scram-sha-256
        local replication all peer
        host replication all 127.0.0.1/32 scram-sha-256
        host replication all ::1/128 scram-sha-256";
    meaning(content, Syntax::Logins) == meaning(FIRST_RULES.as_bytes(), Syntax::Logins)
}
