//! Where objects live: named bytes, with atomic and durable creation.

mod append;
mod clock;
mod cloud;
mod directory;
mod location;
mod memory;
mod options;
mod sftp;
mod single_writer;
mod variables;

use std::ops::Range;

use bytes::Bytes;
use jiff::Timestamp;
use pgreel_base::Result;

pub use clock::Clock;
pub use location::Location;
pub use memory::Memory;
pub use options::StoreOptions;
pub use single_writer::SingleWriter;

/// The object that makes a place a repository. A directory without it is not written to, since its disk may be unmounted.
pub const MARKER: &str = "pgreel-repository";

/// An object in a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    /// The last part of its key.
    pub name: String,
    pub size: u64,
    /// By the store's clock.
    pub modified: Timestamp,
}

/// What lies directly in one folder, sorted by name.
#[derive(Debug, Default)]
pub struct Listing {
    pub folders: Vec<String>,
    pub objects: Vec<Listed>,
}

impl Listing {
    fn sorted(mut self) -> Listing {
        self.folders.sort_unstable();
        self.objects.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        self
    }
}

/// Keys are paths with `/` between their parts. `None` always means that the store says there is no such object.
pub trait Store: Send + Sync {
    /// Makes the place itself, for a new repository.
    fn prepare(&self) -> Result<()>;

    /// The object, or as much of `range` as it has.
    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>>;

    /// Stores an object unless the key is taken, and says whether it did. Either way, the object under that key
    /// is whole and durable afterwards.
    fn create(&self, key: &str, content: Bytes) -> Result<bool>;

    /// Like [`create`](Self::create), but `None` if the store says that it has no way to create only if absent.
    fn try_create(&self, key: &str, content: Bytes) -> Result<Option<bool>> {
        self.create(key, content).map(Some)
    }

    /// Stores an object atomically and durably, over whatever is there.
    fn replace(&self, key: &str, content: Bytes) -> Result<()>;

    /// Removes an object durably, if it is there.
    fn delete(&self, key: &str) -> Result<()>;

    /// Like [`delete`](Self::delete), but false if these credentials may not delete.
    fn try_delete(&self, key: &str) -> Result<bool> {
        self.delete(key).map(|()| true)
    }

    /// Like [`delete`](Self::delete), for an object that would do no harm if a power cut brought it back.
    fn discard(&self, key: &str) -> Result<()> {
        self.delete(key)
    }

    /// Everything in a folder or an error, never a part. A folder that is not there is empty.
    fn list(&self, folder: &str) -> Result<Listing>;

    /// Removes what writers that died before `before` left behind.
    fn sweep(&self, before: Timestamp) -> Result<()>;

    /// Makes an object durable that another process may still be writing, and says whether it is there.
    fn secure(&self, key: &str) -> Result<bool> {
        Ok(self.get(key, Some(0..1))?.is_some())
    }

    /// Whether it is full or nearly so, as far as it can tell.
    fn is_short_of_space(&self) -> bool {
        false
    }

    /// The time by its own clock, if it can tell without storing anything.
    fn time(&self) -> Option<Timestamp> {
        None
    }

    /// A writer of objects in `folder` that grow to `capacity` bytes, if objects can grow here.
    fn appender(&self, _folder: &str, _capacity: u64) -> Option<Box<dyn Appender>> {
        None
    }
}

/// Writes one growing object at a time. Readers see zeros after its content.
pub trait Appender: Send {
    /// Creates the next object, atomically and durably.
    fn begin(&mut self, name: &str, content: &[u8]) -> Result<()>;

    /// Adds to the object durably, unless it has no room. After that, or after an error, it takes no more.
    fn append(&mut self, content: &[u8]) -> Result<bool>;
}

pub fn connect(location: &Location, options: &StoreOptions) -> Result<Box<dyn Store>> {
    options.check_for(location).map_err(|error| error.while_doing(format!("cannot use {location}")))?;
    Ok(match location {
        Location::Memory => Box::new(Memory::new(Clock::System)),
        Location::Directory(root) => Box::new(directory::Directory::new(root.clone())),
        Location::Sftp(address) => Box::new(sftp::Sftp::new(address, options)?),
        Location::Bucket { scheme, bucket, prefix } => cloud::connect(scheme, bucket, prefix, options)?,
    })
}
