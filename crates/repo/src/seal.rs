//! Authentication, and in an encrypted repository encryption, of the sections of an object.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use zeroize::Zeroizing;

pub(crate) const TAG_LEN: usize = 16;
type Key = Zeroizing<[u8; 32]>;

/// The keys that one repository derives from its master key, or from zeros if it has none.
pub(crate) struct Secrets {
    encrypted: bool,
    objects: Key,
    content: Key,
}

impl Secrets {
    pub(crate) fn new(master: Option<&[u8; 32]>) -> Secrets {
        let material = master.unwrap_or(&[0; 32]);
        let derive = |purpose| Zeroizing::new(blake3::derive_key(purpose, material));
        Secrets {
            encrypted: master.is_some(),
            objects: derive("pgreel 1 objects"),
            content: derive("pgreel 1 content"),
        }
    }

    pub(crate) fn hash(&self, content: &[u8]) -> [u8; 32] {
        blake3::keyed_hash(&self.content, content).into()
    }

    /// The seal of one object. Its prefix holds a random salt, so no two objects share a key, and its name goes into
    /// the key, so it opens under no other.
    pub(crate) fn seal(&self, prefix: &[u8], name: &str) -> Seal {
        let key = blake3::Hasher::new_keyed(&self.objects).update(prefix).update(name.as_bytes()).finalize();
        let key = Zeroizing::new(key.into());
        if self.encrypted { Seal::cipher(&key) } else { Seal::Checksum(key) }
    }
}

pub(crate) enum Seal {
    Checksum(Key),
    Cipher(Box<LessSafeKey>),
}

impl Seal {
    pub(crate) fn cipher(key: &[u8; 32]) -> Seal {
        Seal::Cipher(Box::new(LessSafeKey::new(
            UnboundKey::new(&AES_256_GCM, key).expect("the key has 256 bits"),
        )))
    }

    /// Appends section number `index`, sealed, to `out`.
    pub(crate) fn close(&self, index: u32, section: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(section);
        match self {
            Seal::Checksum(key) => out.extend_from_slice(&checksum(key, index, section)),
            Seal::Cipher(key) => {
                let tag = key.seal_in_place_separate_tag(nonce(index), Aad::empty(), &mut out[start..]);
                out.extend_from_slice(tag.expect("a section is far below the cipher's limit").as_ref());
            }
        }
    }

    /// The content of section number `index`, unless it was altered. `scratch` holds it if it was encrypted.
    pub(crate) fn open<'a>(
        &self,
        index: u32,
        sealed: &'a [u8],
        scratch: &'a mut Vec<u8>,
    ) -> Option<&'a [u8]> {
        let (section, tag) = sealed.split_last_chunk::<TAG_LEN>()?;
        match self {
            Seal::Checksum(key) => (checksum(key, index, section) == *tag).then_some(section),
            Seal::Cipher(key) => {
                sealed.clone_into(scratch);
                key.open_in_place(nonce(index), Aad::empty(), scratch).ok().map(|content| &*content)
            }
        }
    }
}

fn checksum(key: &Key, index: u32, section: &[u8]) -> [u8; TAG_LEN] {
    let mut tag = [0; TAG_LEN];
    blake3::Hasher::new_keyed(key).update(section).update(&index.to_le_bytes()).finalize_xof().fill(&mut tag);
    tag
}

fn nonce(index: u32) -> Nonce {
    let mut nonce = [0; 12];
    nonce[..4].copy_from_slice(&index.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}
