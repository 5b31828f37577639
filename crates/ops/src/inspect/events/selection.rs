//! What `--table` and `--database` stand for.

use std::collections::{BTreeMap, BTreeSet};

use pgreel_base::{Error, Result, refused};
use pgreel_snapshot::catalog::{Name, RelationKind};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::Query;
use super::census::{Census, RelationId};
use crate::typed_name::{Case, TypedName};

/// A table that `--table` names. It has its latest name here.
#[derive(Debug, Serialize)]
pub struct NamedTable {
    pub database: Option<String>,
    pub database_oid: u32,
    #[serde(flatten)]
    pub name: Name,
}

#[derive(Default)]
pub(super) struct Selection {
    /// Absent if all are selected.
    databases: Option<BTreeSet<u32>>,
    pub tables: Option<Tables>,
}

/// The tables that have the name at any time in the range, and their partitions.
#[derive(Default)]
pub(super) struct Tables {
    pub named: Vec<NamedTable>,
    ids: FxHashSet<RelationId>,
    /// By the database and the number of each file that they had.
    files: FxHashMap<(u32, u32), Name>,
    /// A file number that was given instead of a name.
    number: Option<u32>,
}

impl Selection {
    /// `reach` is a sentence on what was looked at, for when nothing has the name.
    pub fn of(query: &Query, census: &Census, reach: &str) -> Result<Selection> {
        let report_absence = |error: Error| {
            if census.is_complete {
                return Err(error.with_detail(reach).with_hint(
                    "if it is newer than that, pg_switch_wal() archives the newest WAL. If it was dropped earlier, move --from back.",
                ));
            }
            tracing::warn!(
                "{} among the names that are known. Without a backup that leads here, some are not: leave the name out to list events by number",
                error.message()
            );
            Ok(())
        };
        let mut selection = Selection::default();
        if let Some(typed) = query.database.as_deref().map(TypedName::new) {
            let mut found = databases_named(&typed, census);
            if found.is_empty() && (census.is_complete || typed.number().is_none()) {
                let names: BTreeSet<&str> = census.databases.values().flatten().map(String::as_str).collect();
                let error = refused!("there is no database {}", typed.text);
                report_absence(with_similar(
                    error,
                    &typed,
                    names.into_iter().map(|name| (name, name.to_owned())),
                ))?;
            }
            found.extend(typed.number());
            selection.databases = Some(found);
        }
        if let Some(typed) = query.table.as_deref().map(TypedName::new) {
            let named = selection.relations_named(&typed, census, RelationKind::is_table);
            if named.is_empty() && typed.number().is_none() {
                report_absence(selection.no_such_table(&typed, census))?;
            }
            selection.tables = Some(Tables::of(&named, typed.number(), census));
        }
        Ok(selection)
    }

    /// Whether events of the whole cluster are listed too.
    pub fn is_everything(&self) -> bool {
        self.databases.is_none() && self.tables.is_none()
    }

    /// Whether the database is selected, or holds a table that is.
    pub fn touches_database(&self, database: u32) -> bool {
        let holds_one = |tables: &Tables| tables.ids.iter().any(|id| id.0 == database);
        self.has_database(database) && self.tables.as_ref().is_none_or(holds_one)
    }

    #[inline]
    pub fn has_file(&self, database: u32, number: u32) -> bool {
        let has =
            |tables: &Tables| tables.number == Some(number) || tables.files.contains_key(&(database, number));
        self.has_database(database) && self.tables.as_ref().is_none_or(has)
    }

    /// Whether `--table` stands for this table.
    pub fn names_table(&self, id: RelationId) -> bool {
        self.tables.as_ref().is_some_and(|tables| tables.ids.contains(&id))
    }

    /// For a file that the catalogs of the moment do not know, such as before the oldest backup.
    pub fn name_of_file(&self, database: u32, number: u32) -> Name {
        let known = self.tables.as_ref().and_then(|tables| tables.files.get(&(database, number)));
        known.cloned().unwrap_or(Name::unknown(number))
    }

    #[inline]
    fn has_database(&self, database: u32) -> bool {
        self.databases.as_ref().is_none_or(|databases| databases.contains(&database))
    }

    fn relations_named(
        &self,
        typed: &TypedName,
        census: &Census,
        of_kind: fn(RelationKind) -> bool,
    ) -> Vec<RelationId> {
        let with_case = |case| -> Vec<RelationId> {
            let candidates =
                census.relations.iter().filter(|(id, it)| self.has_database(id.0) && of_kind(it.kind));
            let is_meant = |&(database, oid): &RelationId, name: &Name| {
                let within = [census.database_name(database), name.schema.as_deref()];
                typed.number().is_some_and(|number| number == oid || number == name.number)
                    || name.name.as_ref().is_some_and(|name| typed.means(&within, name, case))
            };
            candidates
                .filter(|(id, it)| it.names.iter().any(|name| is_meant(id, name)))
                .map(|(&id, _)| id)
                .collect()
        };
        Some(with_case(Case::Exact))
            .filter(|found| !found.is_empty())
            .unwrap_or_else(|| with_case(Case::Ignored))
    }

    fn no_such_table(&self, typed: &TypedName, census: &Census) -> Error {
        let error = refused!("there is no table {}", typed.text);
        let other = self.relations_named(typed, census, |_| true);
        if let Some(RelationKind::Other(kind)) = other.first().map(|id| census.relations[id].kind) {
            return error.with_detail(format!("{} is {kind}.", typed.text));
        }
        let tables = census.relations.iter().filter(|(_, relation)| relation.kind.is_table());
        let names = tables.flat_map(|(id, relation)| relation.names.iter().map(|name| (id.0, name)));
        let described = names
            .filter_map(|(database, name)| Some((name.name.as_deref()?, describe(census, database, name))));
        with_similar(error, typed, described)
    }
}

impl Tables {
    fn of(named: &[RelationId], number: Option<u32>, census: &Census) -> Tables {
        let mut tables = Tables { number, ..Tables::default() };
        let (mut queue, mut unlogged) = (named.to_vec(), BTreeSet::new());
        while let Some(id @ (database, _)) = queue.pop() {
            if !tables.ids.insert(id) {
                continue;
            }
            queue.extend(census.children.get(&id).into_iter().flatten().map(|&child| (database, child)));
            let Some(relation) = census.relations.get(&id) else { continue };
            for name in &relation.names {
                tables.files.entry((database, name.number)).or_insert_with(|| name.clone());
            }
            let Some(name) = relation.names.last() else { continue };
            if relation.kind == RelationKind::UnloggedTable {
                unlogged.insert(describe(census, database, name));
            }
            if named.contains(&id) {
                let database_name = census.database_name(database).map(str::to_owned);
                tables.named.push(NamedTable {
                    database: database_name,
                    database_oid: database,
                    name: name.clone(),
                });
            }
        }
        for name in unlogged {
            tracing::warn!("{name} is unlogged: the WAL has none of its rows, and a restore leaves it empty");
        }
        tables.named.reverse();
        tables
    }
}

fn databases_named(typed: &TypedName, census: &Census) -> BTreeSet<u32> {
    let with_case = |case| -> BTreeSet<u32> {
        let is_meant = |(oid, names): &(&u32, &Vec<String>)| {
            typed.number() == Some(**oid) || names.iter().any(|name| typed.means(&[], name, case))
        };
        census.databases.iter().filter(is_meant).map(|(&oid, _)| oid).collect()
    };
    Some(with_case(Case::Exact)).filter(|found| !found.is_empty()).unwrap_or_else(|| with_case(Case::Ignored))
}

fn describe(census: &Census, database: u32, name: &Name) -> String {
    let parts: Vec<&str> = [&name.schema, &name.name].into_iter().filter_map(Option::as_deref).collect();
    let database = census.database_name(database).map_or(database.to_string(), str::to_owned);
    format!("{} in database {database}", parts.join("."))
}

/// Adds the few candidates whose names are most like the typed one. Each comes with the words for it.
fn with_similar<'a>(
    error: Error,
    typed: &TypedName,
    candidates: impl Iterator<Item = (&'a str, String)>,
) -> Error {
    let typed = typed.last_part().to_lowercase();
    let distance = |name: &str| strsim::osa_distance(&typed, &name.to_lowercase());
    let mut similar: BTreeMap<usize, BTreeSet<String>> = BTreeMap::new();
    for (name, words) in candidates {
        let distance = distance(name);
        if distance <= typed.chars().count().div_ceil(3) {
            similar.entry(distance).or_default().insert(words);
        }
    }
    let closest: Vec<String> = similar.into_values().flatten().take(5).collect();
    if closest.is_empty() { error } else { error.with_detail(format!("Similar: {}.", closest.join("; "))) }
}
