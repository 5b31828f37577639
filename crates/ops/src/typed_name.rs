//! What a name on the command line may mean. A shell eats quotes, so `Orders` is read both as it stands and as SQL.

use std::borrow::Cow;

/// PostgreSQL cuts a longer name short, also in a query.
const LONGEST_NAME: usize = 63;

pub(crate) struct TypedName<'a> {
    pub text: &'a str,
    /// Each reading has the object's own name last, after those of its schema and database, if any.
    readings: Vec<Vec<Cow<'a, str>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Case {
    Exact,
    Ignored,
}

impl<'a> TypedName<'a> {
    pub fn new(text: &'a str) -> TypedName<'a> {
        let mut readings = vec![vec![text.into()], text.split('.').map(Cow::from).collect()];
        let halves = text.match_indices('.').map(|(dot, _)| vec![text[..dot].into(), text[dot + 1..].into()]);
        readings.extend(halves.chain(as_sql(text)));
        TypedName { text, readings }
    }

    pub fn number(&self) -> Option<u32> {
        self.text.trim().parse().ok()
    }

    /// The object's own name, to look for similar ones by.
    pub fn last_part(&self) -> &str {
        self.readings.last().and_then(|parts| parts.last()).map_or(self.text, |part| part)
    }

    /// The `candidates` that it means. `names` gives those of a table's database, its schema and itself.
    pub fn choose<'c, T>(&self, candidates: &'c [T], names: impl Fn(&'c T) -> [&'c str; 3]) -> Vec<&'c T> {
        let meant = |case| {
            let is_meant = |candidate: &&'c T| {
                let [database, schema, name] = names(candidate);
                self.means(&[Some(database), Some(schema)], name, case)
            };
            candidates.iter().filter(is_meant).collect::<Vec<_>>()
        };
        Some(meant(Case::Exact)).filter(|found| !found.is_empty()).unwrap_or_else(|| meant(Case::Ignored))
    }

    /// `within` are the names of what holds the object, outermost first. One that is unknown may be the typed one.
    pub fn means(&self, within: &[Option<&str>], name: &str, case: Case) -> bool {
        let is_same = |typed: &str, stored: &str| {
            let is = |typed: &str| {
                typed == stored || (case == Case::Ignored && typed.to_lowercase() == stored.to_lowercase())
            };
            is(typed) || is(&typed[..typed.floor_char_boundary(LONGEST_NAME)])
        };
        self.readings.iter().filter_map(|parts| parts.split_last()).any(|(last, outer)| {
            let mut pairs = outer.iter().rev().zip(within.iter().rev());
            outer.len() <= within.len()
                && is_same(last, name)
                && pairs.all(|(typed, stored)| stored.is_none_or(|stored| is_same(typed, stored)))
        })
    }
}

/// A table's name as a person would type it, with quotes only where `TypedName` could take it for another.
pub fn spelled_name(schema: &str, name: &str) -> String {
    let spell = |part: &str| {
        let is_plain = |c: char| c.is_lowercase() || c.is_ascii_digit() || c == '_';
        match part.chars().all(is_plain) {
            true => part.to_owned(),
            false => format!("\"{}\"", part.replace('"', "\"\"")),
        }
    };
    format!("{}.{}", spell(schema), spell(name))
}

/// The parts of a qualified name, by SQL's rules for quotes and case.
pub(crate) fn as_sql(text: &str) -> Option<Vec<Cow<'_, str>>> {
    let (mut parts, mut rest) = (Vec::new(), text.trim().trim_end_matches(';'));
    loop {
        let part;
        (part, rest) = match rest.trim_start().strip_prefix('"') {
            Some(quoted) => until_closing_quote(quoted)?,
            None => {
                let (word, rest) = rest.split_at(rest.find('.').unwrap_or(rest.len()));
                (word.trim().to_ascii_lowercase(), rest)
            }
        };
        parts.push(part.into());
        match rest.trim_start() {
            "" => return Some(parts),
            more => rest = more.strip_prefix('.')?,
        }
    }
}

fn until_closing_quote(mut text: &str) -> Option<(String, &str)> {
    let mut name = String::new();
    loop {
        let (piece, rest) = text.split_once('"')?;
        name += piece;
        let Some(after_doubled) = rest.strip_prefix('"') else { return Some((name, rest)) };
        name.push('"');
        text = after_doubled;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn means(text: &str, schema: &str, name: &str) -> bool {
        TypedName::new(text).means(&[Some("shop"), Some(schema)], name, Case::Exact)
    }

    #[test]
    fn a_name_is_read_as_it_stands_and_as_sql() {
        for text in
            ["orders", "ORDERS", "\"orders\"", " Public . \"orders\" ", "shop.public.orders", "orders;"]
        {
            assert!(means(text, "public", "orders"), "{text}");
        }
        for text in
            ["\"Orders\"", "other.orders", "other.public.orders", "a.shop.public.orders", "\"orders", ""]
        {
            assert!(!means(text, "public", "orders"), "{text}");
        }
        for text in ["A.b \"c\"", "My.Schema.A.b \"c\"", "\"My.Schema\".\"A.b \"\"c\"\"\""] {
            assert!(means(text, "My.Schema", "A.b \"c\""), "{text}");
        }
        assert!(means(&"é".repeat(40), "public", &"é".repeat(31)));
    }
}
