//! The relations that make up the chosen tables, and what each is to be called.

use std::collections::HashSet;
use std::hash::BuildHasher;

use anyhow::Result;
use pgreel_base::refused;
use pgreel_client::quote_identifier;
use rustc_hash::FxBuildHasher;

use super::Form;
use crate::typed_name::as_sql;
use crate::verbatim::Session;

/// In bytes, of which a raw string has one for each `char`.
const LONGEST_NAME: usize = 63;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// One that holds rows.
    Table,
    Partitioned,
    Sequence,
}

/// A chosen table, a partition or child of one, or a sequence that one of those owns. Strings are raw.
pub(super) struct Member {
    pub oid: u32,
    pub kind: Kind,
    /// Otherwise neither backups nor the WAL hold its contents.
    pub is_logged: bool,
    /// How far it lies below a chosen table.
    pub depth: u32,
    pub bytes: u64,
    /// Its name in the past, as SQL.
    pub source: String,
    /// The schema that it is loaded into.
    pub schema: String,
    /// The name that it is loaded under, as SQL.
    pub target: String,
    /// A list for SQL.
    pub columns: String,
    /// Without the generated ones.
    pub stored_columns: String,
}

impl Member {
    pub fn has_rows(&self) -> bool {
        self.kind == Kind::Table && self.is_logged
    }
}

/// Parents come before their children, and each relation comes once.
pub(super) fn gather(session: &mut Session, tables: &[u32], form: &Form) -> Result<Vec<Member>> {
    let list = tables.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
    // A relation is named after the nearest chosen table, and lies as deep as its longest way from one.
    let rows = session.rows(&format!(
        "with recursive tree (oid, top, depth) as (
             select oid, top::int - 1, 0 from unnest(array[{list}]::oid[]) with ordinality chosen (oid, top)
             union select inhrelid, top, depth + 1 from tree join pg_inherits on inhparent = oid),
         parts as (
             table tree union
             select objid, top, depth + 1 from tree
             join pg_depend on (refclassid, refobjid, classid) = ('pg_class'::regclass, oid, 'pg_class'::regclass)
             join pg_sequence on seqrelid = objid where deptype in ('a', 'i'))
         select c.oid, top, depth, relkind, relpersistence, relpages * 8192::bigint, nspname, relname, columns, stored
         from (select oid, (array_agg(top order by depth, top))[1] top, max(depth) depth from parts group by oid) p
         join pg_class c using (oid) join pg_namespace n on n.oid = relnamespace,
         lateral (select string_agg(quote_ident(attname), ', ' order by attnum) columns,
                      string_agg(quote_ident(attname), ', ' order by attnum) filter (where attgenerated = '') stored
                  from pg_attribute where attrelid = c.oid and attnum > 0 and not attisdropped) a
         where relpersistence <> 't' order by depth, top, relname"
    ))?;
    let mut namer = Namer::new(session, form, tables, &rows)?;
    let (mut members, mut lacks) = (Vec::new(), Vec::new());
    for [oid, top, depth, kind, persistence, bytes, schema, name, columns, stored_columns] in rows {
        let (oid, source) = (oid.parse()?, qualified(&schema, &name));
        let shown = crate::spelled_name(&session.charset.show(&schema), &session.charset.show(&name));
        let kind = match (kind.as_str(), form) {
            ("f", _) => {
                lacks.push(refused!("{shown} is a foreign table, whose rows are kept elsewhere"));
                continue;
            }
            ("m", Form::Original) => {
                let lack = refused!("{shown} is a materialized view, whose rows only REFRESH can write");
                lacks.push(lack.with_hint("--as NAME loads its rows into a table."));
                continue;
            }
            ("p", _) => Kind::Partitioned,
            ("S", _) => Kind::Sequence,
            _ => Kind::Table,
        };
        let is_logged = persistence != "u" || kind == Kind::Partitioned;
        if !is_logged {
            lacks.push(refused!("{shown} is unlogged, so neither backups nor the WAL hold its contents"));
        }
        let (schema, name) = namer.name(top.parse()?, oid, schema, name);
        let (depth, bytes) = (depth.parse()?, bytes.parse().unwrap_or(0));
        let target = qualified(&schema, &name);
        members.push(Member {
            oid,
            kind,
            is_logged,
            depth,
            bytes,
            source,
            schema,
            target,
            columns,
            stored_columns,
        });
    }
    // One such relation must not keep back the others that the same accident hit.
    if !lacks.is_empty() && !members.iter().any(Member::has_rows) {
        return Err(lacks.remove(0).into());
    }
    for lack in lacks {
        tracing::warn!("{}. Those are left out", lack.message());
    }
    Ok(members)
}

fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", quote_identifier(schema), quote_identifier(name))
}

/// What a chosen table is called, and what its copy is.
struct Renaming {
    oid: u32,
    old_name: String,
    schema: String,
    name: String,
}

struct Namer {
    /// One for each chosen table, or none if names are kept.
    renamings: Vec<Renaming>,
    taken: HashSet<(String, String)>,
}

impl Namer {
    fn new(session: &mut Session, form: &Form, tables: &[u32], rows: &[[String; 10]]) -> Result<Namer> {
        let mut namer = Namer { renamings: Vec::new(), taken: HashSet::new() };
        let Form::Copies(names) = form else { return Ok(namer) };
        for (&oid, typed) in tables.iter().zip(names) {
            let row = rows.iter().find(|[known, ..]| *known == oid.to_string()).cloned().unwrap_or_default();
            let [.., old_schema, old_name, _, _] = row;
            let unusable = |why: &str| refused!("a copy cannot be called {typed:?}: {why}");
            let (schema, name) = match as_sql(typed).unwrap_or_default().as_slice() {
                [name] if !name.is_empty() => (old_schema, session.encode(name)?),
                [schema, name] if !name.is_empty() && !schema.is_empty() => {
                    (session.encode(schema)?, session.encode(name)?)
                }
                _ => return Err(unusable("that is not a name, or a schema and a name").into()),
            };
            if name.chars().count().max(schema.chars().count()) > LONGEST_NAME {
                return Err(unusable("a name has at most 63 bytes").into());
            } else if !namer.taken.insert((schema.clone(), name.clone())) {
                return Err(unusable("another copy has that name").into());
            } else if namer.renamings.iter().any(|earlier| earlier.oid == oid) {
                return Err(unusable("its table is named twice").into());
            }
            namer.renamings.push(Renaming { oid, old_name, schema, name });
        }
        Ok(namer)
    }

    /// With `orders` as `old`, its partition `orders_2026` becomes `old_2026`, and one called `misc` becomes `old_misc`.
    fn name(&mut self, top: usize, oid: u32, schema: String, name: String) -> (String, String) {
        let Some(copy) = self.renamings.get(top) else { return (schema, name) };
        if copy.oid == oid {
            return (copy.schema.clone(), copy.name.clone());
        }
        let ending = name.strip_prefix(&format!("{}_", copy.old_name)).unwrap_or(&name);
        let mut name = format!("{}_{ending}", copy.name);
        if name.chars().count() > LONGEST_NAME || !self.taken.insert((copy.schema.clone(), name.clone())) {
            name = format!("pgreel_{:08x}_{oid}", FxBuildHasher.hash_one(&copy.name) as u32);
        }
        (copy.schema.clone(), name)
    }
}
