//! Finding packs, whether they are objects of their own or lie in bundles.

use jiff::Timestamp;
use pgreel_base::{Error, Result, parallel};
use pgreel_store::Listed;

use super::PackId;
use super::bundle::{Bundle, BundleId, CONTENTS};
use crate::Cluster;

/// One version of a pack. A later generation holds the live pages of an earlier one, in the same slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListedPack {
    pub id: PackId,
    pub generation: u32,
    pub stored_bytes: u64,
    /// When it was first stored. Going into a bundle does not change that.
    pub modified: Timestamp,
    /// The bundle that it lies in, and at which byte.
    pub within: Option<(BundleId, u64)>,
}

impl ListedPack {
    pub fn bundle(&self) -> Option<BundleId> {
        self.within.map(|(bundle, _)| bundle)
    }

    /// The generation after this one, which is yet to be written.
    pub fn next(&self) -> ListedPack {
        ListedPack { generation: self.generation.saturating_add(1), within: None, ..*self }
    }
}

/// All that lies among a cluster's packs.
#[derive(Default)]
pub struct PackListing {
    /// Every generation of every pack, wherever it lies. Of those with one id, readers use the last.
    pub packs: Vec<ListedPack>,
    pub bundles: Vec<Bundle>,
    /// Bundles of which nothing says what they hold.
    pub unreadable: Vec<(Bundle, Error)>,
    /// Those that the table of contents names, that are gone, and of whose packs some lie nowhere else. An `expire` that
    /// is under way leaves such too, but only for packs that nothing uses.
    pub lost: Vec<Bundle>,
    /// Why the table of the bundles' contents cannot be read. Their own heads make up for it.
    pub contents_fault: Option<Error>,
    /// Whether that table names exactly these bundles.
    pub(super) is_recorded: bool,
}

impl Cluster {
    pub fn list_packs(&self) -> Result<Vec<ListedPack>> {
        Ok(self.pack_listing()?.packs)
    }

    pub fn pack_listing(&self) -> Result<PackListing> {
        let objects = self.list("packs")?;
        let mut listing =
            PackListing { packs: objects.iter().filter_map(own_object).collect(), ..PackListing::default() };
        let has_contents = objects.iter().any(|object| object.name == CONTENTS);
        let recorded = match has_contents.then(|| self.recorded_bundles()).transpose() {
            Err(error) if error.is_loss() => {
                listing.contents_fault = Some(error);
                Default::default()
            }
            recorded => recorded?.unwrap_or_default(),
        };

        let bundles = objects.iter().filter_map(|object| Some((BundleId::parse(&object.name)?, object)));
        let (known, new): (Vec<_>, Vec<_>) = bundles.partition(|(id, _)| recorded.contains_key(id));
        listing.is_recorded =
            new.is_empty() && known.len() == recorded.len() && has_contents != known.is_empty();
        listing.bundles.extend(known.into_iter().map(|(id, it)| Bundle::new(id, it, recorded[&id].clone())));
        let heads =
            parallel::map(new, self.repository().lookups(), |(id, object)| match self.bundle_table(id) {
                Err(error) if !error.is_loss() => Err(error),
                table => Ok((id, object, table)),
            })?;
        for (id, object, table) in heads {
            match table {
                Ok(Some(table)) => listing.bundles.push(Bundle::new(id, object, table)),
                // `expire` has just removed it, so no running work holds its packs.
                Ok(None) => {}
                Err(error) => listing.unreadable.push((Bundle::new(id, object, Default::default()), error)),
            }
        }

        // Work that was cut off leaves a generation in two places. Either will do, as long as all readers agree.
        listing.bundles.sort_by_key(|bundle| (bundle.modified, bundle.id));
        listing.packs.extend(listing.bundles.iter().flat_map(Bundle::packs));
        listing.packs.sort_by_key(|pack| (pack.id, pack.generation, pack.within.is_none()));

        let is_listed = |pack: ListedPack| listing.packs.binary_search_by_key(&pack.id, |it| it.id).is_ok();
        let recorded = recorded.into_iter().map(|(id, table)| Bundle::lost(id, table));
        listing.lost = recorded.filter(|bundle| !bundle.packs().all(is_listed)).collect();
        Ok(listing)
    }
}

fn own_object(object: &Listed) -> Option<ListedPack> {
    let (id, generation) = object.name.split_once('-')?;
    Some(ListedPack {
        id: id.parse().ok()?,
        generation: generation.parse().ok()?,
        stored_bytes: object.size,
        modified: object.modified,
        within: None,
    })
}
