//! The objects that are stored without encryption, since they say whether there is any and how to undo it.

use bytes::Bytes;
use pgreel_base::{Error, ErrorKind, Result, random};
use pgreel_store::{Location, MARKER, SingleWriter, Store};
use serde::{Deserialize, Serialize};

use crate::keys::{KEYRING, Keyring, MasterKey};
use crate::object::{self, Object, to_json};
use crate::seal::Secrets;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Marker {
    pub id: String,
    pub key_fingerprint: Option<String>,
    /// It is a copy in a store that lacks put-if-absent.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub single_writer: bool,
}

impl Marker {
    pub(crate) fn new(master: Option<&MasterKey>, single_writer: bool) -> Marker {
        Marker {
            id: hex::encode(random::<16>()),
            key_fingerprint: master.map(MasterKey::fingerprint),
            single_writer,
        }
    }

    /// The store as this repository may use it. Only one that was opened as a copy is its single writer.
    pub(crate) fn guard(&self, store: Box<dyn Store>, as_copy: bool) -> Box<dyn Store> {
        if self.single_writer { Box::new(SingleWriter::new(store, as_copy)) } else { store }
    }
}

pub(crate) fn in_the_clear(key: &str, value: &impl Serialize) -> Bytes {
    object::assemble(&Secrets::new(None), key, &to_json(value), &[])
}

pub(crate) fn read_marker(store: &dyn Store, location: &Location) -> Result<Marker> {
    let bytes = store.get(MARKER, None)?.ok_or_else(|| {
        Error::new(ErrorKind::NoRepository, format!("there is no repository at {location}")).with_hint(
            "check the address, and that its disk is mounted. `pgreel init` makes a new repository.",
        )
    })?;
    Object::parse(&Secrets::new(None), MARKER, bytes)?.head.json()
}

pub(crate) fn read_keyring(store: &dyn Store) -> Result<Keyring> {
    read_keyring_at(store, KEYRING)
}

pub(crate) fn read_keyring_at(store: &dyn Store, key: &str) -> Result<Keyring> {
    let bytes = store.get(key, None)?.ok_or(Error::missing(key))?;
    Object::parse(&Secrets::new(None), key, bytes)?.head.json()
}
