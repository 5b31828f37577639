//! Bundles: objects that hold small packs byte for byte, so that one request fetches many.
//!
//! A pack keeps its name, its slots and its seals in a bundle. So no map changes, and each repository bundles for itself.

use std::collections::BTreeMap;
use std::fmt;

use bytes::Bytes;
use jiff::Timestamp;
use pgreel_base::{Error, Result, refused};
use pgreel_store::Listed;
use serde::{Deserialize, Serialize};

use super::{ListedPack, PackId, PackListing};
use crate::Cluster;
use crate::notes::{self, Horizon, LAST};
use crate::object::{self, from_binary, to_binary};
use crate::parcel::Parcel;

const PREFIX: &str = "bundle-";
/// The object that repeats every bundle's table, which saves a request for each.
pub(super) const CONTENTS: &str = "bundles";
const MAX_CONTENTS_LEN: u64 = 1 << 30;

/// Random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BundleId([u8; 8]);

impl BundleId {
    pub(super) fn parse(name: &str) -> Option<BundleId> {
        hex::FromHex::from_hex(name.strip_prefix(PREFIX)?).ok().map(BundleId)
    }
}

impl fmt::Display for BundleId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", hex::encode(self.0))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Member {
    id: PackId,
    generation: u32,
    len: u32,
    /// In nanoseconds since 1970.
    modified: i64,
}

/// The packs of a bundle, which follow each other from byte `start` on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Table {
    start: u32,
    members: Vec<Member>,
}

#[derive(Clone, Debug)]
pub struct Bundle {
    pub id: BundleId,
    pub stored_bytes: u64,
    pub(super) modified: Timestamp,
    table: Table,
}

impl Bundle {
    pub(super) fn new(id: BundleId, object: &Listed, table: Table) -> Bundle {
        Bundle { id, stored_bytes: object.size, modified: object.modified, table }
    }

    pub(super) fn lost(id: BundleId, table: Table) -> Bundle {
        Bundle { id, stored_bytes: 0, modified: Timestamp::default(), table }
    }

    /// If the bundle was cut short, so are they.
    pub fn packs(&self) -> impl Iterator<Item = ListedPack> {
        self.table.members.iter().scan(u64::from(self.table.start), |next, member| {
            let offset = *next;
            *next += u64::from(member.len);
            Some(ListedPack {
                id: member.id,
                generation: member.generation,
                stored_bytes: self.stored_bytes.saturating_sub(offset).min(member.len.into()),
                modified: Timestamp::from_nanosecond(member.modified.into()).unwrap_or_default(),
                within: Some((self.id, offset)),
            })
        })
    }
}

/// A pack on its way to another place. Its seals hold.
pub struct LiftedPack {
    member: Member,
    parcel: Parcel,
}

/// A bundle that is to be stored.
pub struct NewBundle {
    pub id: BundleId,
    bytes: Bytes,
}

impl NewBundle {
    pub fn stored_bytes(&self) -> u64 {
        self.bytes.len() as u64
    }
}

impl Cluster {
    pub fn bundle_key(&self, id: BundleId) -> String {
        self.key(format_args!("packs/{id}"))
    }

    pub fn contents_key(&self) -> String {
        self.key(format_args!("packs/{CONTENTS}"))
    }

    pub(super) fn bundle_table(&self, id: BundleId) -> Result<Option<Table>> {
        let Some(head) = self.shared().head(&self.bundle_key(id))? else { return Ok(None) };
        Ok(Some(Table { start: head.object_len() as u32, members: from_binary(&head.key, &head.meta)? }))
    }

    pub(super) fn recorded_bundles(&self) -> Result<BTreeMap<BundleId, Table>> {
        let (shared, key) = (self.shared(), self.contents_key());
        let Some(object) = shared.object(&key)? else { return Ok(BTreeMap::new()) };
        from_binary(&key, &shared.decode_all(&object, MAX_CONTENTS_LEN)?)
    }

    /// Brings the table of the bundles' contents up to this listing, and says whether it had to. Unless every
    /// backup `is_sound`, the table goes on saying what the lost bundles held.
    pub fn record_bundles(&self, listing: &PackListing, is_sound: bool) -> Result<bool> {
        let (shared, key) = (self.shared(), self.contents_key());
        if listing.is_recorded {
            return Ok(false);
        }
        let bundles = listing.bundles.iter().chain(listing.lost.iter().filter(|_| !is_sound));
        let tables: BTreeMap<_, _> = bundles.map(|bundle| (bundle.id, &bundle.table)).collect();
        if tables.is_empty() {
            shared.store.discard(&key)?;
        } else {
            shared.replace(&key, &[], &shared.encode_all(&key, &to_binary(&tables)))?;
        }
        Ok(true)
    }

    /// Fails unless a bundle has a sound head, and the packs and the length that it was listed with.
    pub fn check_bundle_head(&self, bundle: &Bundle) -> Result<()> {
        let key = self.bundle_key(bundle.id);
        let table = self.bundle_table(bundle.id)?.ok_or_else(|| Error::missing(&key))?;
        if table != bundle.table {
            return Err(Error::damaged(
                key,
                format!("it does not hold the packs that packs/{CONTENTS} lists"),
            ));
        }
        match table.members.iter().fold(u64::from(table.start), |end, member| end + u64::from(member.len)) {
            len if len == bundle.stored_bytes => Ok(()),
            len => Err(Error::damaged(key, format!("it has {} bytes instead of {len}", bundle.stored_bytes))),
        }
    }

    /// Reads packs that lie in one object, with one request. Fails if any of them is damaged.
    pub fn lift_packs(&self, packs: &[ListedPack]) -> Result<Vec<LiftedPack>> {
        let lift = |(pack, bytes): (&ListedPack, Bytes)| {
            let (key, modified) = (self.key_of_pack(pack), pack.modified.as_nanosecond() as i64);
            let len = bytes.len().try_into().map_err(|_| Error::damaged(&key, "it is too long"))?;
            let member = Member { id: pack.id, generation: pack.generation, len, modified };
            Ok(LiftedPack { member, parcel: self.repository().parcel_of(&key, bytes)? })
        };
        packs.iter().zip(self.whole_packs(packs)?).map(lift).collect()
    }

    pub fn new_bundle(&self, packs: Vec<LiftedPack>) -> NewBundle {
        let (id, members) =
            (BundleId(self.repository().new_id()), Vec::from_iter(packs.iter().map(|pack| pack.member)));
        let head = object::assemble(&self.shared().secrets, &self.bundle_key(id), &to_binary(&members), &[]);
        let mut pieces: Vec<&[u8]> = vec![&head];
        pieces.extend(packs.iter().map(|pack| &pack.parcel.0.bytes[..]));
        NewBundle { id, bytes: pieces.concat().into() }
    }

    /// Comes before a bundle is stored. It makes sure of the note that stops an `expire` which knows no bundles.
    pub fn announce_bundles(&self) -> Result<()> {
        self.put_note(LAST, &notes::readable::<Horizon>(self, LAST)?.unwrap_or_default())
    }

    /// Stores it, and says whether it reads back. If so, the caller may remove its packs from where they were. If not, the
    /// caller must remove the bundle, since readers may prefer it to those places.
    pub fn store_bundle(&self, bundle: &NewBundle) -> Result<bool> {
        let (store, key) = (&self.shared().store, self.bundle_key(bundle.id));
        if !store.create(&key, bundle.bytes.clone())? {
            return Err(refused!("{key} exists already").with_hint("run this again."));
        }
        Ok(store.get(&key, None)?.is_some_and(|found| found == bundle.bytes))
    }

    pub fn remove_bundle(&self, id: BundleId) -> Result<()> {
        self.shared().store.discard(&self.bundle_key(id))
    }
}
