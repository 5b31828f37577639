//! Reading a database of the past so that its names and values can be written back exactly.
//!
//! Nothing is converted: not every byte of every server encoding has a counterpart in UTF-8. Rows are lines of `COPY`'s
//! text format. Names and statements are *raw* strings, with one `char` for each byte, so that `format!` can put them
//! together. [`Charset::show`] makes text for people of either.

use std::borrow::Cow;

use anyhow::{Context, Result};
use encoding_rs::mem::{decode_latin1, encode_latin1_lossy};
use pgreel_client::{Connection, quote_literal};
use pgreel_datadir::Encoding;

use crate::past::Past;

/// Names are printed with their schemas, and no user's function can stand in for one of PostgreSQL's.
pub(crate) const SEARCH_PATH: &str = "search_path = pg_catalog, pg_temp";

/// All that decides how a value is printed and read. The past and the script that loads its rows have the same.
pub(crate) const TEXT_SETTINGS: [&str; 11] = [
    SEARCH_PATH,
    "standard_conforming_strings = on",
    "quote_all_identifiers = off",
    "row_security = off",
    "datestyle = 'ISO, MDY'",
    "intervalstyle = postgres",
    "timezone = 'UTC'",
    "extra_float_digits = 3",
    "bytea_output = hex",
    "lc_monetary = 'C'",
    "xmloption = content",
];

/// Reading goes in the order of the pages, and touches no more of them than it is told to.
const PLAN_SETTINGS: [&str; 3] =
    ["synchronize_seqscans = off", "max_parallel_workers_per_gather = 0", "jit = off"];

/// A database's encoding.
#[derive(Clone, Debug)]
pub(crate) struct Charset {
    pub name: String,
    decoder: Option<Encoding>,
}

impl Charset {
    pub fn decode(&self, bytes: &[u8]) -> String {
        self.decoder.unwrap_or_else(|| Encoding::of_shared_name(bytes, [])).decode(bytes)
    }

    pub fn show(&self, raw: &str) -> String {
        self.decode(&raw_bytes(raw))
    }
}

pub(crate) fn raw_bytes(raw: &str) -> Cow<'_, [u8]> {
    encode_latin1_lossy(raw)
}

/// The columns of a line of `COPY`, still escaped.
pub(crate) fn columns(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|&byte| byte == b'\t')
}

/// The value in a column of `COPY`, or `None` for NULL.
pub(crate) fn unescape(column: &[u8]) -> Option<Vec<u8>> {
    if column == b"\\N" {
        return None;
    }
    let (mut value, mut bytes) = (Vec::with_capacity(column.len()), column.iter().copied());
    while let Some(byte) = bytes.next() {
        value.push(match byte {
            b'\\' => match bytes.next().unwrap_or(byte) {
                b'b' => 0x08,
                b'f' => 0x0C,
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                b'v' => 0x0B,
                itself => itself,
            },
            _ => byte,
        });
    }
    Some(value)
}

#[derive(Clone)]
pub(crate) struct Database {
    pub oid: u32,
    /// For people.
    pub name: String,
    /// For the server.
    pub stored_name: Vec<u8>,
}

/// The databases that can be read, without `template0`.
pub(crate) fn databases(past: &Past) -> Result<Vec<Database>> {
    let mut session = Session::open(past, past.any_database())?;
    // A name is in the encoding of whichever database it was typed in, and `convert_to` would refuse it in another.
    // A limit of -2 marks an unfinished drop.
    let sql = "select oid, encode(namesend(datname), 'hex'), encoding from pg_database \
               where datname <> 'template0' and datconnlimit <> -2 order by datname";
    session.execute("set client_encoding = 'SQL_ASCII'")?;
    let rows: Vec<[String; 3]> = session.rows(sql)?;
    let encodings = rows.iter().filter_map(|[.., number]| Encoding::from_number(number.parse().ok()?));
    let database = |[oid, name, _]: &[String; 3]| {
        let stored_name = hex::decode(name)?;
        let name = Encoding::of_shared_name(&stored_name, encodings.clone()).decode(&stored_name);
        Ok(Database { oid: oid.parse()?, name, stored_name })
    };
    rows.iter().map(database).collect()
}

pub(crate) struct Session {
    connection: Connection,
    pub charset: Charset,
}

impl Session {
    pub fn open(past: &Past, database: impl AsRef<[u8]>) -> Result<Session> {
        let mut connection = past.connect(database)?;
        let settings: String =
            TEXT_SETTINGS.iter().chain(&PLAN_SETTINGS).map(|it| format!("set {it};")).collect();
        let sql = "select set_config('client_encoding', getdatabaseencoding()::text, false), \
                   pg_char_to_encoding(getdatabaseencoding())";
        let mut answer = connection.batch(&(settings + sql))?.into_iter().flatten().flatten();
        let (name, number) = answer.next().zip(answer.next()).context("the server named no encoding")?;
        Ok(Session { connection, charset: Charset { name, decoder: Encoding::from_number(number.parse()?) } })
    }

    pub fn execute(&mut self, raw_sql: &str) -> Result<()> {
        self.lines(raw_sql, |_| Ok(()))
    }

    /// Runs statements of `COPY … TO STDOUT`, and shows `visit` each line without its end.
    pub fn lines(&mut self, raw_sql: &str, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.connection.copy_out(&raw_bytes(raw_sql), |line| visit(line.strip_suffix(b"\n").unwrap_or(line)))
    }

    /// The rows of a query of `N` columns, as raw strings. NULL is empty.
    pub fn rows<const N: usize>(&mut self, raw_query: &str) -> Result<Vec<[String; N]>> {
        let mut rows = Vec::new();
        self.lines(&format!("copy ({raw_query}\n) to stdout"), |line| {
            let raw = |column| decode_latin1(&unescape(column).unwrap_or_default()).into_owned();
            let row = columns(line).map(raw).collect::<Vec<_>>().try_into();
            rows.push(row.ok().context("the server sent a row of the wrong width")?);
            Ok(())
        })?;
        Ok(rows)
    }

    /// The row of a query that has one.
    pub fn row<const N: usize>(&mut self, raw_query: &str) -> Result<[String; N]> {
        self.rows(raw_query)?.pop().context("the server sent no row")
    }

    /// What a person typed, as a raw string.
    pub fn encode(&mut self, text: &str) -> Result<String> {
        let bytes = quote_literal(&hex::encode(text));
        let [raw] = self.row(&format!("select convert_from(decode({bytes}, 'hex'), 'UTF8')"))?;
        Ok(raw)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_copy_gives_back_its_values() {
        let values: Vec<_> = columns(b"\\N\t\t\\\\N\ta\\tb\\n\\r\\b\\f\\v\xE9").map(unescape).collect();
        let expected = [&b""[..], b"\\N", b"a\tb\n\r\x08\x0C\x0B\xE9"].map(|value| Some(value.to_vec()));
        assert_eq!((&values[0], &values[1..]), (&None, &expected[..]));
    }
}
