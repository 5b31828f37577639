//! The leading columns of the catalogs that are followed.

use pgreel_datadir::Encoding;
use pgreel_wal::Major;
use zerocopy::little_endian::{I32, U32};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Catalog {
    Class = 1259,
    Namespace = 2615,
    Inherits = 2611,
    Database = 1262,
    Tablespace = 1213,
}

impl Catalog {
    /// `pg_class` is first, since it says where some of the others are.
    pub(super) const ALL: [Catalog; 5] =
        [Catalog::Class, Catalog::Namespace, Catalog::Inherits, Catalog::Database, Catalog::Tablespace];

    pub(super) fn from_oid(oid: u32) -> Option<Catalog> {
        Catalog::ALL.into_iter().find(|catalog| catalog.oid() == oid)
    }

    /// Also the number of its file, until it is rewritten.
    pub(super) fn oid(self) -> u32 {
        self as u32
    }

    pub(super) fn is_shared(self) -> bool {
        matches!(self, Catalog::Database | Catalog::Tablespace)
    }

    /// Whether the relation map names its file. Otherwise its row in `pg_class` does.
    pub(super) fn is_mapped(self) -> bool {
        !matches!(self, Catalog::Namespace | Catalog::Inherits)
    }
}

/// The bytes of `pg_class` between `reltablespace` and `relpersistence`: counters, the TOAST table and two flags.
fn before_persistence(major: Major) -> usize {
    if major.class_counts_frozen_pages() { 22 } else { 18 }
}

/// How a row of each catalog but `pg_inherits` begins.
#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Named {
    oid: U32,
    name: [u8; 64],
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Class {
    named: Named,
    namespace: U32,
    types_owner_and_method: [U32; 4],
    file: U32,
    tablespace: U32,
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Database {
    named: Named,
    owner: U32,
    encoding: U32,
    locale_provider: u8,
    is_template: u8,
    allows_connections: u8,
    has_login_trigger: u8,
    connection_limit: I32,
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Role {
    named: Named,
    is_superuser: u8,
    inherits_and_creates: [u8; 3],
    can_log_in: u8,
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Inherits {
    child: U32,
    parent: U32,
}

/// What a row of `pg_class` stands for. A partitioned table and a materialized view count as tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RelationKind {
    Table,
    UnloggedTable,
    Temporary,
    /// Anything else, by the words for it.
    Other(&'static str),
}

impl RelationKind {
    pub fn is_table(self) -> bool {
        matches!(self, RelationKind::Table | RelationKind::UnloggedTable)
    }
}

/// The columns of a row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row(pub(super) Box<[u8]>);

impl Row {
    fn part<T: FromBytes + KnownLayout + Immutable>(&self) -> Option<&T> {
        T::ref_from_prefix(&self.0).ok().map(|(part, _)| part)
    }

    pub fn oid(&self) -> u32 {
        self.part::<Named>().map_or(0, |named| named.oid.get())
    }

    /// As it is stored.
    pub fn name(&self) -> Option<&[u8]> {
        self.part::<Named>()?.name.split(|&byte| byte == 0).next()
    }

    /// Of a row of `pg_class`.
    pub(super) fn namespace(&self) -> Option<u32> {
        self.part::<Class>().map(|class| class.namespace.get())
    }

    /// Of a row of `pg_class`.
    pub fn tablespace(&self) -> Option<u32> {
        self.part::<Class>().map(|class| class.tablespace.get())
    }

    /// Of a row of `pg_class`. It is the OID if the row names no file, as for a partitioned table or a mapped catalog.
    pub fn file_number(&self) -> u32 {
        self.part::<Class>().map(|class| class.file.get()).filter(|&file| file != 0).unwrap_or(self.oid())
    }

    /// Of a row of `pg_class`.
    pub fn relation_kind(&self, major: Major) -> RelationKind {
        let columns = self.0.get(size_of::<Class>() + before_persistence(major)..);
        match columns.and_then(<[u8]>::first_chunk) {
            Some([b't', _]) => RelationKind::Temporary,
            Some([b'p', b'r' | b'p' | b'm']) => RelationKind::Table,
            Some([b'u', b'r' | b'p' | b'm']) => RelationKind::UnloggedTable,
            Some([_, b'i' | b'I']) => RelationKind::Other("an index"),
            Some([_, b'S']) => RelationKind::Other("a sequence"),
            Some([_, b'v']) => RelationKind::Other("a view"),
            Some([_, b'f']) => RelationKind::Other("a foreign table"),
            Some([_, b't']) => RelationKind::Other("a TOAST table"),
            _ => RelationKind::Other("another kind of relation"),
        }
    }

    /// Of a row of `pg_inherits`: the OIDs of a parent, and of its partition or child.
    pub fn parent_and_child(&self) -> Option<(u32, u32)> {
        self.part::<Inherits>().map(|row| (row.parent.get(), row.child.get()))
    }

    /// Of a row of `pg_database`.
    pub fn encoding(&self) -> Option<Encoding> {
        Encoding::from_number(self.part::<Database>()?.encoding.get())
    }

    /// Of a row of `pg_authid`.
    pub(super) fn is_superuser_with_login(&self) -> bool {
        self.part::<Role>().is_some_and(|role| role.is_superuser != 0 && role.can_log_in != 0)
    }

    /// Of a row of `pg_database`.
    pub(super) fn allows_connections(&self) -> bool {
        self.part::<Database>().is_some_and(|row| row.allows_connections != 0) && !self.is_invalid_database()
    }

    /// Of a row of `pg_database`.
    pub(super) fn allow_connections(&mut self) {
        if self.part::<Database>().is_some() {
            self.0[std::mem::offset_of!(Database, allows_connections)] = 1;
        }
    }

    /// `DROP DATABASE` begins by marking the row so, and no rollback undoes that.
    pub fn is_invalid_database(&self) -> bool {
        self.part::<Database>().is_some_and(|row| row.connection_limit == -2)
    }
}
