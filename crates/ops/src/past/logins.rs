//! The way into a server that cannot be changed: a superuser's name, and databases that let it in.

use std::collections::HashMap;

use anyhow::{Context, Result};
use pgreel_base::refused;
use pgreel_datadir::PAGE_SIZE;
use pgreel_datadir::page::Page;
use pgreel_snapshot::catalog::LoginCatalog;
use pgreel_snapshot::{AsOf, ForkNumber};
use pgreel_wal::Xid;

use super::skeleton::Skeleton;

const SHARED_MAP: &str = "global/pg_filenode.map";
const FIRST_NORMAL_XID: u32 = 3;
/// `pg_xact` has two bits for each transaction, in files of 32 pages.
const XIDS_PER_FILE: u32 = 32 * PAGE_SIZE as u32 * 4;
const COMMITTED: u8 = 1;

pub(super) struct Logins {
    pub superuser: String,
    /// In the order of their names.
    pub databases: Vec<String>,
    /// Pages of `pg_database` on which a database that allowed no connections now does. One is often closed just
    /// before it is dropped.
    pub opened: HashMap<(ForkNumber, u32), Box<Page>>,
}

impl Logins {
    pub fn find(as_of: &AsOf, skeleton: &Skeleton) -> Result<Logins> {
        let mut map = vec![0; PAGE_SIZE];
        skeleton.read(SHARED_MAP, 0, &mut map)?;
        let mut opened = HashMap::new();
        let mut usable = |catalog: LoginCatalog| {
            let file = catalog.file_number(&map);
            let mut forks = as_of.forks().enumerate();
            let found = forks.find(|(_, (fork, _))| fork.rel.database == 0 && Some(fork.rel.number) == file);
            let (fork, (_, length)) =
                found.with_context(|| format!("{SHARED_MAP} leads to no file of {catalog:?}"))?;
            let (mut rows, mut page) = (Vec::new(), [[0; PAGE_SIZE]]);
            for block in 0..length {
                as_of.read(fork, block, &mut page)?;
                if catalog.let_in(&mut page[0], block) {
                    opened.insert((fork, block), Box::new(page[0]));
                }
                rows.extend(catalog.usable(&page[0], |xid| has_committed(skeleton, xid))?);
            }
            rows.sort();
            // libpq's variables and this program's flags cannot spell any other.
            anyhow::Ok(rows.into_iter().filter_map(|(_, name)| String::from_utf8(name).ok()))
        };
        let superuser = usable(LoginCatalog::Roles)?.next().ok_or_else(|| {
            refused!("no superuser can log in at this target")
                .with_hint("choose another, or use `pgreel restore`.")
        })?;
        let mut databases: Vec<String> = usable(LoginCatalog::Databases)?.collect();
        databases.sort();
        databases.dedup();
        Ok(Logins { superuser, databases, opened })
    }

    pub fn any_database(&self) -> Result<&str> {
        let usual = self.databases.iter().find(|name| *name == "postgres");
        Ok(usual.or(self.databases.first()).ok_or_else(|| refused!("there is no database at this target"))?)
    }
}

fn has_committed(skeleton: &Skeleton, Xid(xid): Xid) -> Result<bool> {
    if xid < FIRST_NORMAL_XID {
        return Ok(xid != 0);
    }
    let mut byte = [0];
    skeleton.read(
        &format!("pg_xact/{:04X}", xid / XIDS_PER_FILE),
        (xid % XIDS_PER_FILE / 4).into(),
        &mut byte,
    )?;
    Ok(byte[0] >> (xid % 4 * 2) & 3 == COMMITTED)
}
