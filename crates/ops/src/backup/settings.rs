//! Taking in the settings files that lie outside the data directory. They are lost with the host, like all else.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pgreel_base::refused;
use pgreel_client::Connection;
use pgreel_repo::backup::Node;

use super::intake::Intake;
use crate::datadir::resolve;
use crate::outside::{self, Files, Found, Index, IndexedFile, IndexedFolder, Syntax};
use crate::{conf, debian};

const CERTIFICATES: [&str; 4] = ["ssl_cert_file", "ssl_ca_file", "ssl_crl_file", "ssl_dh_params_file"];
/// The variables that hold no secret. Any other may be the key to this very repository.
const PUBLIC_VARIABLES: [&str; 7] =
    ["lang", "language", "tz", "path", "ld_library_path", "pythonpath", "perl5lib"];
const PUBLIC_PREFIXES: [&str; 3] = ["lc_", "pg_oom_adjust_", "malloc_"];

pub(super) const OUT_OF_REACH: &str =
    "pgreel cannot read the server's files here, and the role is no superuser";

/// The settings that a server shows to the role, by name.
pub(super) struct Shown(pub BTreeMap<String, String>);

/// Where the server has its files.
pub(super) struct Paths {
    pub data_directory: PathBuf,
    config_file: PathBuf,
    hba_file: PathBuf,
    ident_file: PathBuf,
    certificates: Vec<PathBuf>,
}

impl Shown {
    pub(super) fn one_by_one(mut show: impl FnMut(&str) -> Option<String>) -> Shown {
        let names = ["data_directory", "config_file", "hba_file", "ident_file", "cluster_name"];
        Shown(
            names
                .into_iter()
                .chain(CERTIFICATES)
                .filter_map(|name| Some((name.into(), show(name)?)))
                .collect(),
        )
    }

    pub(super) fn data_directory(&self) -> Option<&Path> {
        self.0.get("data_directory").map(Path::new)
    }

    /// `None` if the role may not see them. That is warned of if the settings seem to be outside.
    pub(super) fn paths(&self, intake: &Intake) -> Option<Paths> {
        let path = |name: &str| self.0.get(name).map(PathBuf::from);
        let paths = || {
            Some(Paths {
                data_directory: self.data_directory()?.to_owned(),
                config_file: path("config_file")?,
                hba_file: path("hba_file")?,
                ident_file: path("ident_file")?,
                certificates: CERTIFICATES.into_iter().filter_map(path).collect(),
            })
        };
        // Debian names a cluster as in "18/main".
        let is_debians = self
            .0
            .get("cluster_name")
            .is_some_and(|name| name.split_once('/').is_some_and(|(major, _)| major.parse::<u32>().is_ok()));
        let paths = paths();
        if paths.is_none() && (is_debians || !intake.has_seen_settings()) {
            let warning = refused!("the backup lacks the settings files outside the data directory, since this role may not see where they are")
                .with_hint("grant pg_read_all_settings to the role, and run pgreel on the server's host. Or keep a copy of the files yourself.");
            tracing::warn!("{warning}");
        }
        paths
    }
}

/// The files as a server reads them for a superuser, or the reason why it does not.
pub(super) struct ThroughServer<'a>(Result<&'a mut Connection, String>);

impl<'a> ThroughServer<'a> {
    pub(super) fn new(session: Result<&'a mut Connection, String>) -> Self {
        ThroughServer(session.and_then(|session| match session.parameter("is_superuser") {
            Some("on") => Ok(session),
            _ => Err(OUT_OF_REACH.into()),
        }))
    }

    fn session(&mut self) -> Result<&mut Connection> {
        self.0.as_deref_mut().map_err(|reason| anyhow::anyhow!("{reason}"))
    }
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().context("its path is not UTF-8")
}

impl Files for ThroughServer<'_> {
    fn read(&mut self, path: &Path) -> Result<Option<Vec<u8>>> {
        let sql = "select encode(pg_read_binary_file($1, 0, $2::bigint + 1, true), 'hex')";
        let content = self.session()?.query_value(sql, &[text(path)?, &Self::LONGEST.to_string()])?;
        let content = content.map(hex::decode).transpose()?;
        ensure!(content.as_ref().is_none_or(|it| it.len() as u64 <= Self::LONGEST), "it is too long");
        Ok(content)
    }

    fn list(&mut self, folder: &Path) -> Result<Option<Vec<PathBuf>>> {
        let sql = "select name from pg_ls_dir($1) name \
                   where name like '%.conf' and not (pg_stat_file($1 || '/' || name)).isdir";
        let names = self.session()?.query(sql, &[text(folder)?])?;
        Ok(Some(names.into_iter().flatten().flatten().map(|name| folder.join(name)).collect()))
    }

    fn mode(&mut self, _: &Path) -> Option<u32> {
        None
    }
}

/// What cannot be read is warned of, and does not fail the backup.
pub(super) fn take(intake: &Intake, mut paths: Paths, files: &mut impl Files) -> Result<()> {
    for path in [&mut paths.config_file, &mut paths.hba_file, &mut paths.ident_file] {
        *path = outside::without_dots(path);
    }
    let folder = paths.config_file.parent().unwrap_or(&paths.config_file).to_owned();
    let real_data_directory = resolve(&paths.data_directory);
    let is_outside = |path: &Path| {
        !path.starts_with(&paths.data_directory)
            && !resolve(path.parent().unwrap_or(path)).starts_with(&real_data_directory)
    };

    let mut found = Found::default();
    found.require(files, &paths.config_file, Syntax::Settings);
    found.require(files, &paths.hba_file, Syntax::Logins);
    found.take(files, &paths.ident_file, Syntax::Logins);
    if is_outside(&paths.config_file) {
        // Certificates elsewhere belong to the host, as Debian's own does.
        let certificates = paths.certificates.iter().map(|path| outside::without_dots(path));
        let certificates = certificates.filter(|path| path.starts_with(&folder));
        for path in debian::CONTROL_FILES.map(|name| folder.join(name)).into_iter().chain(certificates) {
            found.take(files, &path, Syntax::Plain);
        }
        found.folders.push(folder.clone());
    }
    let Found { files: read, folders, mut unread, .. } = found;
    if unread.contains_key(&paths.config_file) {
        debian::CONTROL_FILES.iter().for_each(|name| _ = unread.remove(&folder.join(name)));
    }

    let mut indexed = Vec::new();
    for (path, (syntax, mut content)) in read.into_iter().filter(|(path, _)| is_outside(path)) {
        if path == folder.join(debian::ENVIRONMENT) {
            content = without_secrets(&content);
        }
        if String::from_utf8_lossy(&content).contains("PRIVATE KEY-----") {
            unread.insert(path, "it holds a private key".into());
        } else if path.to_str().is_none() {
            unread.insert(path, "its path is not UTF-8".into());
        } else {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let entry = format!("{}/{}-{name}", outside::FOLDER, indexed.len() + 1);
            intake.file(entry.as_bytes(), content.as_slice())?;
            let mode =
                files.mode(&path).unwrap_or_else(|| usual_mode(syntax, path == paths.config_file, &content));
            indexed.push(IndexedFile { path, mode, syntax, entry });
        }
    }
    unread.retain(|path, _| is_outside(path));
    warn_of(&unread);

    let is_stored = |path: &PathBuf| is_outside(path) && path.to_str().is_some();
    let folders: BTreeSet<PathBuf> = folders.into_iter().filter(is_stored).collect();
    if indexed.is_empty() {
        return Ok(());
    }
    let folders =
        folders.into_iter().map(|path| IndexedFolder { mode: files.mode(&path).unwrap_or(0o755), path });
    let index = Index {
        folders: folders.collect(),
        files: indexed,
        data_directory: paths.data_directory,
        config_file: paths.config_file,
        hba_file: paths.hba_file,
        ident_file: paths.ident_file,
    };
    intake.node(outside::FOLDER.as_bytes(), Node::Directory);
    intake.file(outside::INDEX.as_bytes(), serde_json::to_vec_pretty(&index)?.as_slice())
}

fn warn_of(unread: &BTreeMap<PathBuf, String>) {
    if unread.is_empty() {
        return;
    }
    let mut warning = refused!("the backup lacks settings files that lie outside the data directory");
    for (path, reason) in unread {
        warning = warning.with_detail(format!("{}: {reason}", path.display()));
    }
    let hint = "keep a copy of them yourself. pgreel reads them as the server's user on the server's host, or from elsewhere as a superuser.";
    tracing::warn!("{}", warning.with_hint(hint));
}

/// For a file whose mode is unknown. Debian's programs need every user to read `postgresql.conf`, but no file that it includes.
fn usual_mode(syntax: Syntax, is_main: bool, content: &[u8]) -> u32 {
    let is_secret = |(name, value): (String, Vec<u8>)| {
        let line = format!("{name}={}", String::from_utf8_lossy(&value).to_lowercase());
        name != "password_encryption"
            && ["pass", "secret", "token", "conninfo", "_command"].iter().any(|word| line.contains(word))
    };
    let has_secret = conf::lines(content).filter_map(conf::parse_line).any(is_secret);
    if syntax == Syntax::Plain || is_main && !has_secret { 0o644 } else { 0o640 }
}

/// Comments go too, since an old secret is often left as one.
fn without_secrets(environment: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    for line in conf::lines(environment) {
        match conf::parse_line(line) {
            Some((name, _))
                if PUBLIC_VARIABLES.contains(&name.as_str())
                    || PUBLIC_PREFIXES.iter().any(|it| name.starts_with(it)) =>
            {
                kept.extend(line)
            }
            Some((name, _)) => kept.extend(debian::withheld(&name.to_uppercase())),
            None => {}
        }
    }
    kept
}
