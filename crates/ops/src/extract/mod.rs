//! `extract`: tables as they were, as SQL for `psql` or as CSV.
//!
//! The definitions come from the catalogs of a server on the past, and not from `pg_dump`, which cannot give a table
//! another name, and reads whole catalogs.

mod choice;
mod members;

use std::io::Write;

use anyhow::Result;
use pgreel_base::{Progress, refused};
use pgreel_client::quote_literal;
use pgreel_history::{ClusterHistory, Goal, Plan};

use crate::past::{self, Past};
use crate::script::{Script, array};
use crate::verbatim::Session;
use members::{Kind, Member};

const PROGRAM: &str = include_str!("program.sql");
const NEEDS: &str = include_str!("needs.sql");
const DEFINITIONS: &str = include_str!("definitions.sql");

pub struct Request {
    pub goal: Goal,
    /// By default, the one that has the tables.
    pub database: Option<String>,
    /// As a person typed them.
    pub tables: Vec<String>,
    pub form: Form,
    pub host: past::Request,
}

pub enum Form {
    /// The tables under their own names, with all that belongs to them.
    Original,
    /// Copies under these names, one for each table. A copy has no tie to any other table, and runs no trigger.
    Copies(Vec<String>),
    /// The rows of one table, after a line of the columns' names.
    Csv,
}

pub fn extract(
    history: &ClusterHistory,
    request: &Request,
    progress: &dyn Progress,
    out: &mut dyn Write,
) -> Result<()> {
    match &request.form {
        Form::Csv if request.tables.len() > 1 => {
            return Err(refused!("one CSV file holds one table")
                .with_hint("run extract once for each.")
                .into());
        }
        Form::Copies(names) if names.len() != request.tables.len() => {
            return Err(refused!("each --table needs one --as")
                .with_hint("the first names the first, and so on.")
                .into());
        }
        _ => {}
    }
    let plan = Plan::make(history, &request.goal)?;
    plan.warn(history)?;
    let past = Past::open(history, &plan, &request.host, progress)?;
    let (database, tables) = choice::choose(&past, request)?;
    let mut session = Session::open(&past, &database.stored_name)?;
    let members = members::gather(&mut session, &tables, &request.form)?;
    progress.begin("reading rows", members.iter().map(|member| member.bytes).sum());
    if let Form::Csv = request.form {
        return write_csv(&mut session, &members, progress, out);
    }
    let title = format!(
        "Tables of cluster {} as they were at {} on timeline {}.",
        history.cluster.identity().system_id,
        plan.survey.replayed_to(),
        plan.wal.timeline()
    );
    let statements = definitions(&mut session, &members, matches!(request.form, Form::Original))?;
    Script::write(out, &title, &session.charset.clone(), |script| {
        script.text(&format!("\n{PROGRAM}\n"))?;
        // A namesake in another database must not pass for the table that is gone from this one.
        if request.database.is_none() {
            script.statement(&format!(
                "call pg_temp.pgreel_check_database('\\x{}')",
                hex::encode(&database.stored_name)
            ))?;
        }
        write_tables(script, &mut session, &members, &statements, progress)
    })
}

struct Definitions {
    before_rows: Vec<String>,
    after_rows: Vec<String>,
}

fn definitions(session: &mut Session, members: &[Member], is_original: bool) -> Result<Definitions> {
    let describe = |it: &Member| {
        format!(
            "({}::oid, {}, {}, {})",
            it.oid,
            quote_literal(&it.schema),
            quote_literal(&it.target),
            it.depth
        )
    };
    let with = format!(
        "with recursive member (oid, schema, name, depth) as (values {}), form (is_original) as (values ({is_original})),",
        members.iter().map(describe).collect::<Vec<_>>().join(", ")
    );
    let mut before_rows = Vec::new();
    for [kind, name, schema, finder, mut statements, sequence] in session.rows(&format!("{with}\n{NEEDS}"))? {
        if !sequence.is_empty() {
            statements += &format!(";\n{}", set_sequence(session, &sequence, &sequence)?);
        }
        let values = [kind, name, schema, finder, statements].map(|value| quote_literal(&value));
        before_rows.push(format!("insert into pgreel_need values ({})", values.join(", ")));
    }
    let statements = session.rows(&format!("{with}\n{DEFINITIONS}"))?;
    let of = |wanted| statements.iter().filter(move |[part, _]| part == wanted).map(|[_, text]| text);
    for object in of("left out") {
        let object = session.charset.show(object);
        tracing::warn!(
            "{object} depended on the table and is not extracted. If it is gone too, `pgreel open` shows it"
        );
    }
    before_rows.extend(of("before rows").cloned());
    Ok(Definitions { before_rows, after_rows: of("after rows").cloned().collect() })
}

/// Returns the script's last statement.
fn write_tables(
    script: &mut Script,
    session: &mut Session,
    members: &[Member],
    definitions: &Definitions,
    progress: &dyn Progress,
) -> Result<String> {
    definitions.before_rows.iter().try_for_each(|statement| script.statement(statement))?;
    for Member { source, target, stored_columns: columns, .. } in members.iter().filter(|it| it.has_rows()) {
        let list = if columns.is_empty() { String::new() } else { format!(" ({columns})") };
        script.copy(&format!("{target}{list}"), |script| {
            session.lines(&format!("copy (select {columns} from only {source}) to stdout"), |line| {
                progress.advance(line.len() as u64);
                script.line(line)
            })
        })?;
    }
    definitions.after_rows.iter().try_for_each(|statement| script.statement(statement))?;
    for Member { source, target, .. } in members.iter().filter(|it| it.kind == Kind::Sequence && it.is_logged)
    {
        script.statement(&set_sequence(session, source, target)?)?;
    }
    let tops = members.iter().filter(|member| member.depth == 0);
    Ok(format!("call pg_temp.pgreel_finish({})", array(tops.map(|member| member.target.as_str()))))
}

fn set_sequence(session: &mut Session, source: &str, target: &str) -> Result<String> {
    let [value, is_called] = session.row(&format!("select last_value, is_called from {source}"))?;
    Ok(format!("call pg_temp.pgreel_set_sequence({}, {value}, '{is_called}')", quote_literal(target)))
}

fn write_csv(
    session: &mut Session,
    members: &[Member],
    progress: &dyn Progress,
    out: &mut dyn Write,
) -> Result<()> {
    let Some(top) = members.first() else { return Ok(()) };
    // Nothing is known of the bytes of such a database, so they cannot be converted.
    let encoding = if session.charset.name == "SQL_ASCII" { "SQL_ASCII" } else { "UTF8" };
    let header = (format!("{} where false", top.source), true);
    let tables = members.iter().filter(|member| member.has_rows());
    for (source, is_header) in [header].into_iter().chain(tables.map(|member| (member.source.clone(), false)))
    {
        let options = format!("format csv, header {is_header}, encoding '{encoding}'");
        session.lines(
            &format!("copy (select {} from only {source}) to stdout ({options})", top.columns),
            |line| {
                progress.advance(line.len() as u64);
                out.write_all(line)?;
                Ok(out.write_all(b"\n")?)
            },
        )?;
    }
    Ok(out.flush()?)
}
