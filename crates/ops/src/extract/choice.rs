//! Which database and which tables the names on the command line mean.

use anyhow::Result;
use pgreel_base::{Error, ErrorKind, refused};
use pgreel_history::Target;

use super::Request;
use crate::past::Past;
use crate::shell_text;
use crate::typed_name::{TypedName, spelled_name};
use crate::verbatim::{Database, Session, databases};

const MOST_SUGGESTIONS: usize = 5;

struct Candidate {
    database: Database,
    schema: String,
    name: String,
    oid: u32,
    is_table: bool,
}

impl Candidate {
    fn describe(&self) -> String {
        format!("{} of database {}", spelled_name(&self.schema, &self.name), self.database.name)
    }
}

/// The tables' database, and the OID for each of the request's names.
pub(super) fn choose(past: &Past, request: &Request) -> Result<(Database, Vec<u32>)> {
    let searched = searched_databases(past, request)?;
    let mut candidates = Vec::new();
    for database in &searched {
        candidates.extend(relations(past, database)?);
    }
    let mut chosen: Vec<&Candidate> = Vec::new();
    for typed in &request.tables {
        let name = TypedName::new(typed);
        let mut found = name.choose(&candidates, |it| [&it.database.name, &it.schema, &it.name]);
        if let Some(view) = found.first().filter(|_| found.iter().all(|it| !it.is_table)) {
            return Err(refused!(
                "{} is a view or a foreign table, which has no rows of its own",
                view.describe()
            )
            .with_hint("`pgreel open` can show it as it was.")
            .into());
        }
        found.retain(|it| it.is_table);
        match found[..] {
            [table] => chosen.push(table),
            [] => return Err(not_found(&name, &candidates, &searched, request).into()),
            _ => {
                let error = Error::new(ErrorKind::Ambiguous, format!("there are several tables {typed}"));
                let error = found.iter().fold(error, |error, table| error.with_detail(table.describe()));
                return Err(error.with_hint("give the schema with the name, or --database.").into());
            }
        }
    }
    let first = chosen.first().ok_or_else(|| refused!("no table is named"))?;
    if let Some(other) = chosen.iter().find(|other| other.database.oid != first.database.oid) {
        return Err(refused!("{} and {} cannot be extracted together", first.describe(), other.describe())
            .with_hint("run extract once for each database.")
            .into());
    }
    for table in &chosen {
        tracing::info!("extracting {}", table.describe());
    }
    Ok((first.database.clone(), chosen.iter().map(|table| table.oid).collect()))
}

fn searched_databases(past: &Past, request: &Request) -> Result<Vec<Database>> {
    let all = databases(past)?;
    let Some(name) = &request.database else { return Ok(all) };
    let named: Vec<Database> = all.iter().filter(|it| it.name == *name).cloned().collect();
    if named.is_empty() {
        let names: Vec<&str> = all.iter().map(|it| it.name.as_str()).collect();
        return Err(refused!("there is no database {name} at {}", request.goal.target)
            .with_detail(format!("There are: {}.", names.join(", ")))
            .with_hint("without --database, extract looks in all of them.")
            .into());
    }
    Ok(named)
}

fn relations(past: &Past, database: &Database) -> Result<Vec<Candidate>> {
    let mut session = Session::open(past, &database.stored_name)?;
    let rows = session.rows(
        "select nspname, relname, c.oid, relkind in ('r', 'p', 'm') from pg_class c join pg_namespace n on n.oid = relnamespace \
         where relkind in ('r', 'p', 'm', 'v', 'f') and relpersistence <> 't' \
         and nspname not in ('pg_catalog', 'information_schema') order by 1, 2",
    )?;
    let candidate = |[schema, name, oid, is_table]: [String; 4]| {
        let (schema, name) = (session.charset.show(&schema), session.charset.show(&name));
        Ok(Candidate {
            database: database.clone(),
            schema,
            name,
            oid: oid.parse()?,
            is_table: is_table == "t",
        })
    };
    rows.into_iter().map(candidate).collect()
}

fn not_found(name: &TypedName, candidates: &[Candidate], databases: &[Database], request: &Request) -> Error {
    let (typed, goal) = (name.text, &request.goal);
    let place =
        if let [only] = databases { format!("database {}", only.name) } else { "any database".into() };
    let mut error = refused!("there is no table {typed} in {place} at {}", goal.target);
    let wanted = name.last_part().to_lowercase();
    let similar =
        candidates.iter().filter(|it| strsim::damerau_levenshtein(&it.name.to_lowercase(), &wanted) <= 2);
    for table in similar.take(MOST_SUGGESTIONS) {
        error = error.with_detail(format!("There is {}.", table.describe()));
    }
    match goal.target {
        Target::Xid(_) | Target::Lsn(_) if !goal.exclusive => {
            error.with_hint("if this is the transaction that dropped it, add --exclusive to stop just before.")
        }
        _ => error.with_hint(format!(
            "if it was dropped before that, `pgreel wal events --table {}` gives the command that gets it back.",
            shell_text(typed)
        )),
    }
}
