//! The master key of an encrypted repository, and the two ways to get it: a key file or the passphrase.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use argon2::{Algorithm, Argon2, Params, Version};
use pgreel_base::{Error, Result, random, refused, sync_folder};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::seal::Seal;

const KEY_FILE_PREFIX: &str = "pgreel-key-1:";
/// The name of the object that holds a [`Keyring`].
pub(crate) const KEYRING: &str = "keyring";

/// What opens an encrypted repository.
#[derive(Clone)]
pub enum Credential {
    KeyFile(PathBuf),
    Passphrase(Zeroizing<String>),
    /// A key file that nobody asked for, but that lies where `init` puts them.
    DefaultKeyFile(PathBuf),
}

impl Credential {
    /// Whether it shows that the user expects the repository to be encrypted.
    pub fn is_explicit(&self) -> bool {
        !matches!(self, Credential::DefaultKeyFile(_))
    }
}

/// The one secret of a repository. It never changes.
#[derive(Clone)]
pub struct MasterKey(Zeroizing<[u8; 32]>);

impl MasterKey {
    pub fn generate() -> MasterKey {
        MasterKey(Zeroizing::new(random()))
    }

    pub(crate) fn bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// Tells the right key from a wrong one, and reveals nothing else.
    pub(crate) fn fingerprint(&self) -> String {
        hex::encode(&blake3::derive_key("pgreel 1 fingerprint", self.bytes())[..16])
    }

    pub fn read(path: &Path) -> Result<MasterKey> {
        let refuse = |why: String| refused!("cannot use the key file {}: {why}", path.display());
        let text = Zeroizing::new(pgreel_base::read_text(path).map_err(|error| refuse(error.to_string()))?);
        if fs::metadata(path).is_ok_and(|metadata| metadata.mode() & 0o007 != 0) {
            tracing::warn!("every user of this host can read the key file {}", path.display());
        }
        let mut key = Zeroizing::new([0; 32]);
        let digits = text.trim().strip_prefix(KEY_FILE_PREFIX).unwrap_or_default();
        hex::decode_to_slice(digits, &mut *key)
            .map_err(|_| refuse("it is not a key that `pgreel init --encrypt` wrote".into()))?;
        Ok(MasterKey(key))
    }

    /// Writes a new file that only its owner can read.
    pub fn write(&self, path: &Path) -> std::io::Result<()> {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
        writeln!(file, "{KEY_FILE_PREFIX}{}", *Zeroizing::new(hex::encode(self.bytes())))?;
        file.sync_all()?;
        sync_folder(std::path::absolute(path)?.parent().unwrap_or(path))
    }
}

/// The master key, encrypted under a passphrase.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Keyring {
    argon2id_kib: u32,
    argon2id_passes: u32,
    #[serde(with = "hex")]
    salt: [u8; 16],
    #[serde(with = "hex")]
    key: Vec<u8>,
}

impl Keyring {
    pub(crate) fn lock(master: &MasterKey, passphrase: &str) -> Result<Keyring> {
        let mut keyring =
            Keyring { argon2id_kib: 64 << 10, argon2id_passes: 3, salt: random(), key: Vec::new() };
        keyring.seal(passphrase)?.close(0, master.bytes(), &mut keyring.key);
        Ok(keyring)
    }

    pub(crate) fn unlock(&self, passphrase: &str) -> Result<MasterKey> {
        let mut scratch = Zeroizing::new(Vec::new());
        let key = self.seal(passphrase)?.open(0, &self.key, &mut scratch).and_then(|key| key.try_into().ok());
        key.map(|key| MasterKey(Zeroizing::new(key))).ok_or_else(|| {
            refused!("wrong passphrase for this repository")
                .with_hint("the key file that `pgreel init` wrote opens it too.")
        })
    }

    fn seal(&self, passphrase: &str) -> Result<Seal> {
        let affordable = self.argon2id_kib <= 1 << 20 && self.argon2id_passes <= 32;
        let params =
            Params::new(self.argon2id_kib, self.argon2id_passes, 1, None).ok().filter(|_| affordable);
        let params =
            params.ok_or_else(|| Error::damaged(KEYRING, "it asks for an unreasonable amount of work"))?;
        let mut key = Zeroizing::new([0; 32]);
        Argon2::new(Algorithm::Argon2id, Version::V0x13, params)
            .hash_password_into(passphrase.as_bytes(), &self.salt, &mut *key)
            .map_err(|error| refused!("cannot use this passphrase: {error}"))?;
        Ok(Seal::cipher(&key))
    }
}
