//! `backup_manifest`: PostgreSQL's own list of a base backup's files, with their sizes and checksums.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest;
use pgreel_base::{Error, if_there, refused};
use pgreel_wal::Crc32c;
use serde::Deserialize;

const PATH: &str = "backup_manifest";
/// `pg_basebackup --write-recovery-conf` adds to this file after the server has listed it.
const REWRITTEN: &[u8] = b"postgresql.auto.conf";
const MOST_NAMED: usize = 10;

#[derive(Deserialize)]
struct Document {
    #[serde(rename = "PostgreSQL-Backup-Manifest-Version")]
    version: u32,
    #[serde(rename = "System-Identifier")]
    system_id: Option<u64>,
    #[serde(rename = "Files")]
    files: Vec<ListedFile>,
    #[serde(rename = "Manifest-Checksum", with = "hex")]
    checksum: Vec<u8>,
}

#[derive(Deserialize)]
struct ListedFile {
    #[serde(rename = "Path")]
    path: Option<String>,
    /// For a name that is not UTF-8.
    #[serde(rename = "Encoded-Path", with = "hex", default)]
    encoded_path: Vec<u8>,
    #[serde(rename = "Size")]
    size: u64,
    #[serde(rename = "Checksum-Algorithm", default)]
    algorithm: Algorithm,
    #[serde(rename = "Checksum", with = "hex", default)]
    checksum: Vec<u8>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Algorithm {
    #[default]
    None,
    Crc32c,
    Sha224,
    Sha256,
    Sha384,
    Sha512,
}

pub(super) struct ServerManifest {
    files: BTreeMap<Vec<u8>, ListedFile>,
}

impl ServerManifest {
    /// The manifest of the base backup in `directory`, if it has one.
    pub(super) fn read(directory: &Path, system_id: u64) -> Result<Option<ServerManifest>> {
        let path = directory.join(PATH);
        let unusable =
            |reason: &dyn std::fmt::Display| mismatch(format!("cannot use {}: {reason}", path.display()));
        let Some(bytes) = if_there(std::fs::read(&path)).map_err(|error| unusable(&error))? else {
            return Ok(None);
        };
        Ok(Some(ServerManifest::parse(&bytes, system_id).map_err(|error| unusable(&error))?))
    }

    fn parse(bytes: &[u8], system_id: u64) -> Result<ServerManifest> {
        let document: Document = serde_json::from_slice(bytes)?;
        ensure!(matches!(document.version, 1 | 2), "its version {} is not known", document.version);
        // The checksum is on the last line, and covers all lines before.
        let last_line =
            bytes.trim_ascii_end().iter().rposition(|&byte| byte == b'\n').context("it has only one line")?;
        let checksum = digest::digest(&digest::SHA256, &bytes[..=last_line]);
        ensure!(checksum.as_ref() == document.checksum, "it does not match its own checksum");
        ensure!(
            document.system_id.is_none_or(|id| id == system_id),
            "it belongs to another cluster than pg_control"
        );
        let by_path = |mut file: ListedFile| {
            (
                file.path.take().map_or_else(|| std::mem::take(&mut file.encoded_path), String::into_bytes),
                file,
            )
        };
        let mut files: BTreeMap<_, _> = document.files.into_iter().map(by_path).collect();
        files.remove(REWRITTEN);
        Ok(ServerManifest { files })
    }

    /// Fails unless `found` are the listed files with the listed sizes, apart from those that are `left_out`.
    pub(super) fn check_names(
        &self,
        found: &[(Vec<u8>, u64)],
        left_out: impl Fn(&[u8]) -> bool,
    ) -> Result<()> {
        let mut faults = Vec::new();
        for (path, size) in found.iter().filter(|(path, _)| path != REWRITTEN) {
            match self.files.get(path) {
                None => faults.push(format!("{} is not listed", path.escape_ascii())),
                Some(listed) if listed.size != *size => {
                    faults.push(format!(
                        "{} has {size} bytes instead of {}",
                        path.escape_ascii(),
                        listed.size
                    ));
                }
                Some(_) => {}
            }
        }
        let present: HashSet<&Vec<u8>> = found.iter().map(|(path, _)| path).collect();
        let missing = self.files.keys().filter(|path| !present.contains(path) && !left_out(path));
        faults.extend(missing.map(|path| format!("{} is missing", path.escape_ascii())));
        if faults.is_empty() {
            return Ok(());
        }
        let error =
            mismatch(format!("the base backup differs from its {PATH} in {} of its files", faults.len()));
        faults.truncate(MOST_NAMED);
        bail!(error.with_detail(faults.join("\n")))
    }

    /// Lets `consume` read a file to its end, and fails unless what it read is what was listed.
    pub(super) fn check_content(
        &self,
        path: &[u8],
        mut content: impl Read,
        consume: impl FnOnce(&mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        let Some(listed) = self.files.get(path) else { return consume(&mut content) };
        let mut reader = Summing { content, size: 0, sum: Sum::new(listed.algorithm) };
        consume(&mut reader)?;
        ensure!(
            reader.size == listed.size && reader.sum.finish() == listed.checksum,
            mismatch(format!(
                "{} does not have the size and checksum that {PATH} gives",
                path.escape_ascii()
            ))
        );
        Ok(())
    }
}

fn mismatch(message: String) -> Error {
    refused!("{message}").with_hint(
        "the copy was damaged or changed after pg_basebackup made it: take another. --exclude passes over files of your own.",
    )
}

enum Sum {
    None,
    Crc(Crc32c),
    Sha(Box<digest::Context>),
}

impl Sum {
    fn new(algorithm: Algorithm) -> Sum {
        let sha = |algorithm| Sum::Sha(Box::new(digest::Context::new(algorithm)));
        match algorithm {
            Algorithm::None => Sum::None,
            Algorithm::Crc32c => Sum::Crc(Crc32c::new()),
            Algorithm::Sha224 => sha(&digest::SHA224),
            Algorithm::Sha256 => sha(&digest::SHA256),
            Algorithm::Sha384 => sha(&digest::SHA384),
            Algorithm::Sha512 => sha(&digest::SHA512),
        }
    }

    fn finish(self) -> Vec<u8> {
        match self {
            Sum::None => Vec::new(),
            Sum::Crc(crc) => crc.finish().to_le_bytes().to_vec(),
            Sum::Sha(context) => context.finish().as_ref().to_vec(),
        }
    }
}

struct Summing<R> {
    content: R,
    size: u64,
    sum: Sum,
}

impl<R: Read> Read for Summing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.content.read(buffer)?;
        self.size += len as u64;
        match &mut self.sum {
            Sum::None => {}
            Sum::Crc(crc) => *crc = crc.update(&buffer[..len]),
            Sum::Sha(context) => context.update(&buffer[..len]),
        }
        Ok(len)
    }
}
