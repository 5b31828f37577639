//! What the files that a transaction wrote to are: tables, whose rows are compared, or catalogs, which tell of DDL.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use pgreel_client::quote_identifier;
use pgreel_wal::RelFile;
use serde::Serialize;

use super::footprint::Footprint;
use super::sides::{Side, Sides};
use crate::verbatim::{Session, columns};

/// Statistics need no undoing, and dependencies change only along with the objects that have them.
const UNIMPORTANT: [&str; 4] = ["pg_statistic", "pg_statistic_ext_data", "pg_depend", "pg_shdepend"];

/// The catalogs whose rows may belong to a relation, each with the OID of that relation. Zero stands for none.
const PARTS_OF_RELATIONS: [(&str, &str); 13] = [
    ("pg_class", "t.oid"),
    ("pg_attribute", "t.attrelid"),
    ("pg_attrdef", "t.adrelid"),
    ("pg_constraint", "t.conrelid"),
    ("pg_index", "t.indrelid"),
    ("pg_inherits", "t.inhrelid"),
    ("pg_partitioned_table", "t.partrelid"),
    ("pg_policy", "t.polrelid"),
    ("pg_rewrite", "t.ev_class"),
    ("pg_sequence", "t.seqrelid"),
    ("pg_statistic_ext", "t.stxrelid"),
    ("pg_trigger", "t.tgrelid"),
    ("pg_type", "coalesce((select e.typrelid from pg_type e where e.oid = t.typelem), t.typrelid)"),
];

/// A table with all its partitions. Names are raw.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Table {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    pub columns: Vec<Column>,
    /// The primary key, or else a unique index on columns that cannot be null: each column's index, and the operator
    /// that finds a value of it.
    pub key: Vec<(usize, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Column {
    pub name: String,
    pub data_type: String,
}

impl Table {
    fn read(session: &mut Session, oid: u32) -> Result<Table> {
        let [schema, name] = session.row(&format!(
            "select nspname, relname from pg_class c join pg_namespace n on n.oid = relnamespace where c.oid = {oid}"
        ))?;
        let columns = session.rows(&format!(
            "select attname, format_type(atttypid, atttypmod) from pg_attribute \
             where attrelid = {oid} and attnum > 0 and not attisdropped order by attnum"
        ))?;
        let columns: Vec<Column> =
            columns.into_iter().map(|[name, data_type]| Column { name, data_type }).collect();
        let key = session.rows(&format!(
            "select attname, format('operator(%s.%s)', oprnamespace::regnamespace, oprname)
             from (select i.* from pg_index i join pg_class c on c.oid = indexrelid join pg_am m on m.oid = relam
                   where indrelid = {oid} and indisunique and indisvalid and amname = 'btree'
                     and indpred is null and indexprs is null
                     and not exists (select from pg_attribute where attrelid = indrelid and not attnotnull
                                     and attnum = any((indkey::int2[])[:indnkeyatts - 1]))
                   order by indisprimary desc, indisreplident desc, indexrelid limit 1) i
             cross join generate_series(0, indnkeyatts - 1) place
             join pg_attribute on attrelid = indrelid and attnum = indkey[place]
             join pg_opclass c on c.oid = indclass[place]
             join pg_amop on (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
             join pg_operator o on o.oid = amopopr
             order by place"
        ))?;
        let place =
            |[name, equals]: [String; 2]| Some((columns.iter().position(|it| it.name == name)?, equals));
        let key = key.into_iter().filter_map(place).collect();
        Ok(Table { oid, schema, name, columns, key })
    }

    /// What selects its columns from it or from a partition, under the name `t`.
    pub(super) fn values(&self) -> Vec<String> {
        self.columns.iter().map(|column| format!("t.{}", quote_identifier(&column.name))).collect()
    }
}

/// Something that a transaction did which is not a change to rows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum OtherChange {
    /// The table or one of its partitions was dropped, truncated or rewritten, or its columns changed. Its rows are not
    /// compared.
    TableReplaced { schema: String, name: String },
    /// Its rows are not listed.
    TableCreated { schema: String, name: String },
    /// Its rows are compared all the same.
    TableAltered { schema: String, name: String },
    /// Any other object, or large objects, by the catalog that holds them.
    CatalogChanged { catalog: String },
}

/// A table that had rows changed.
pub(super) struct Written {
    pub table: Table,
    /// The file and the raw SQL name of the table itself, or of each partition that was written.
    pub files: Vec<(RelFile, String)>,
}

pub(super) struct Findings {
    pub written: Vec<Written>,
    pub others: BTreeSet<OtherChange>,
}

pub(super) fn examine(sides: &mut Sides, footprint: &Footprint) -> Result<Findings> {
    let mut files: BTreeMap<u32, Vec<(RelFile, String)>> = BTreeMap::new();
    let (mut redefined, mut others) = (BTreeSet::new(), BTreeSet::new());
    for (&file, blocks) in &footprint.blocks {
        let sql = format!(
            "select oid::regclass, relkind, relnamespace = 'pg_catalog'::regnamespace, \
             coalesce(pg_partition_root(oid)::oid, oid) from pg_class where oid = pg_filenode_relation({}, {})",
            file.tablespace, file.number
        );
        // A file that is new, or gone again, shows in the rows of `pg_class`.
        let Some([name, kind, is_catalog, root]) = sides.on(Side::Before).rows(&sql)?.pop() else { continue };
        if kind == "t" || UNIMPORTANT.contains(&name.as_str()) {
            continue;
        } else if is_catalog == "f" {
            files.entry(root.parse()?).or_default().push((file, name));
            continue;
        }
        // A row that ends as it began cancels out, as when a trigger is disabled and enabled again.
        let mut rows = BTreeMap::new();
        sides.subtract(&name, blocks, &relation_and_content(&name), |side, _, line| {
            let mut values = columns(line);
            let Some(oid) = values.next().filter(|&oid| oid != b"\\N") else { return Ok(()) };
            let (oid, content) = (str::from_utf8(oid)?.parse::<u32>()?, values.next().map(<[u8]>::to_vec));
            let key = (oid, content);
            if key.1.is_none() || rows.remove(&key).is_none() {
                rows.insert(key, side == Side::After);
            }
            Ok(())
        })?;
        let relations: BTreeSet<_> = rows.into_iter().map(|((oid, _), is_after)| (is_after, oid)).collect();
        for (is_after, oid) in relations {
            match owner(sides.on(if is_after { Side::After } else { Side::Before }), oid)? {
                Owner::Table(root) => _ = redefined.insert(root),
                Owner::Temporary => {}
                Owner::Other => _ = others.insert(OtherChange::CatalogChanged { catalog: name.clone() }),
            }
        }
    }
    for root in redefined {
        let change = redefinition(sides, root)?;
        if !matches!(change, OtherChange::TableAltered { .. }) {
            files.remove(&root);
        }
        others.insert(change);
    }
    let mut written = Vec::new();
    for (root, files) in files {
        written.push(Written { table: Table::read(sides.on(Side::After), root)?, files });
    }
    written.sort_by(|a, b| (&a.table.schema, &a.table.name).cmp(&(&b.table.schema, &b.table.name)));
    Ok(Findings { written, others })
}

/// What to select of a catalog's row: the relation that it belongs to, with a hash of the row; or else zero, or NULL
/// for what is temporary.
fn relation_and_content(catalog: &str) -> Vec<String> {
    let unless_temporary = |schema: &str| format!("case when {schema} !~ '^pg_(toast_)?temp_' then 0 end");
    match PARTS_OF_RELATIONS.iter().find(|(known, _)| *known == catalog) {
        Some((_, relation)) => vec![(*relation).into(), "sha256(textsend(t::text))".into()],
        None if catalog == "pg_namespace" => vec![unless_temporary("t.nspname")],
        None if catalog == "pg_proc" => vec![unless_temporary("t.pronamespace::regnamespace::text")],
        None => vec!["0".into()],
    }
}

enum Owner {
    /// The table at the top of the partitions.
    Table(u32),
    Temporary,
    Other,
}

/// The table that a relation is, or whose index, TOAST table or sequence it is.
fn owner(session: &mut Session, oid: u32) -> Result<Owner> {
    let sql = format!(
        "with recursive chain (oid) as (
             select {oid}::oid
             union select refobjid from chain join pg_class c using (oid)
             join pg_depend on (classid, objid) = ('pg_class'::regclass, c.oid) and deptype in ('a', 'i')
                 and refclassid = 'pg_class'::regclass
             where relkind in ('i', 'I', 't', 'S'))
         select relpersistence, relkind, coalesce(pg_partition_root(oid)::oid, oid) from chain join pg_class using (oid)"
    );
    let chain: Vec<[String; 3]> = session.rows(&sql)?;
    if chain.iter().any(|[persistence, ..]| persistence == "t") {
        return Ok(Owner::Temporary);
    }
    if let Some([.., root]) = chain.iter().find(|[_, kind, _]| matches!(kind.as_str(), "r" | "p" | "m")) {
        return Ok(Owner::Table(root.parse()?));
    }
    // The index of a constraint depends on that, and not on its table.
    match session.rows(&format!("select indrelid from pg_index where indexrelid = {oid}"))?.pop() {
        Some([table]) => owner(session, table.parse()?),
        None => Ok(Owner::Other),
    }
}

/// Tells by all that must be the same on both sides for a table's rows to be compared.
fn redefinition(sides: &mut Sides, root: u32) -> Result<OtherChange> {
    let sql = format!(
        "select nspname, relname, concat(relnamespace, relname, relispartition, relfilenode,
             array(select (relid::oid, pg_relation_filenode(relid), relid::regclass) from pg_partition_tree(c.oid) order by 1),
             array(select (attnum, attname, atttypid, atttypmod) from pg_attribute
                   where attrelid = c.oid and attnum > 0 order by 1))
         from pg_class c join pg_namespace n on n.oid = relnamespace where c.oid = {root}"
    );
    let before: Option<[String; 3]> = sides.on(Side::Before).rows(&sql)?.pop();
    let after = sides.on(Side::After).rows(&sql)?.pop();
    let charset = sides.charset();
    let [schema, name, _] = before.as_ref().or(after.as_ref()).cloned().unwrap_or_default();
    let (schema, name) = (charset.show(&schema), charset.show(&name));
    Ok(match before {
        None => OtherChange::TableCreated { schema, name },
        _ if before == after => OtherChange::TableAltered { schema, name },
        _ => OtherChange::TableReplaced { schema, name },
    })
}
