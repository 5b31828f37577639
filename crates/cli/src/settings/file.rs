//! The settings file. Each line stands or falls alone, so that a mistake in one hides no other setting.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use pgreel_base::{Error, Result, refused};
use pgreel_store::StoreOptions;
use serde::Deserialize;
use serde::de::{Visitor, value};
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue, Deserializer};

use super::keys::{self, KEYS, Topic, Values};
use super::mistakes::{Mistake, MistakeKind};

const MAX_LEN: u64 = 64 << 10;
const STORAGE: &str = "storage";
const REPOS: &str = "repos";
const EXAMPLE: &str =
    "the file is TOML, as in repo = \"/var/backups/pgreel\", jobs = 4 and window = \"14 days\".";
const IN_NAMED: &str = "[repos.NAME] has repo, window, keep, keep_daily and its like. The store's settings go under \
                        [repos.NAME.storage], and all others above the first line in [brackets].";

pub(super) fn read(path: &Path, mistakes: &mut Vec<Mistake>) -> Result<Values> {
    let context = format!("cannot use the settings file {}", path.display());
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_LEN + 1).read_to_end(&mut bytes));
    if read.map_err(|error| refused!("{context}: {error}"))? as u64 > MAX_LEN {
        return Err(refused!("{context}: it is larger than {} kB", MAX_LEN >> 10));
    }
    // Bytes that are not UTF-8 do no harm in a comment. In a value they are refused below.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    if text.contains('\0') {
        return Err(refused!("{context}: it is not UTF-8").with_hint("save it with that encoding."));
    }
    let mut reader = Reader {
        lines: text.lines().flat_map(|line| line.split('\r')).collect(),
        path,
        text: String::new(),
        mistakes,
    };
    Ok(reader.values())
}

struct Reader<'a> {
    path: &'a Path,
    lines: Vec<&'a str>,
    /// The lines as they were last parsed.
    text: String,
    mistakes: &'a mut Vec<Mistake>,
}

impl Reader<'_> {
    fn values(&mut self) -> Values {
        self.blank_malformed_lines();
        let (text, mut values) = (self.text.clone(), Values::default());
        let table = DeTable::parse(&text).map(Spanned::into_inner).unwrap_or_default();
        let mut entries: Vec<_> = table.iter().collect();
        entries.sort_by_key(|(name, _)| name.span().start);
        for (name, value) in entries {
            match (keys::find(name.get_ref()), value.get_ref()) {
                (Some(key), value) => self.set(&mut values, key, name, value),
                (None, DeValue::Table(table)) if name.get_ref() == STORAGE => {
                    values.storage = self.storage(table)
                }
                (None, DeValue::Table(table)) if name.get_ref() == REPOS => {
                    for (name, value) in table {
                        values.repos.extend(
                            self.named(name, value.get_ref()).map(|it| (name.get_ref().to_string(), it)),
                        );
                    }
                }
                (None, DeValue::Table(table)) => {
                    self.unknown(name, false);
                    table.keys().for_each(|inner| self.unknown(inner, false));
                }
                (None, _) => self.unknown(name, false),
            }
        }
        values
    }

    /// One table `[repos.NAME]`. No mistake in it stops the archiving to another repository.
    fn named(&mut self, name: &Spanned<DeString>, value: &DeValue) -> Option<Values> {
        let is_word =
            |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let Some(table) = value.as_table().filter(|_| is_word(name.get_ref())) else {
            let why =
                "expected a table such as [repos.offsite], whose name has only letters, digits, - and _";
            self.bad_value(name, Topic::NamedRepository, why);
            return None;
        };
        let (mut values, known) = (Values::default(), self.mistakes.len());
        for (name, value) in table {
            let key = keys::find(name.get_ref())
                .filter(|it| matches!(it.topic, Topic::Repository | Topic::Retention));
            match (key, value.get_ref()) {
                (Some(key), value) => self.set(&mut values, key, name, value),
                (None, DeValue::Table(table)) if name.get_ref() == STORAGE => {
                    values.storage = self.storage(table)
                }
                (None, _) => {
                    let error = refused!("there is no setting {:?} in this part of the file", name.get_ref());
                    let line = self.line_at(name.span().start);
                    self.note(
                        line,
                        Topic::NamedRepository,
                        MistakeKind::UnknownKey,
                        error.with_hint(IN_NAMED),
                    );
                }
            }
        }
        self.mistakes[known..].iter_mut().for_each(|mistake| mistake.topic = within_named(mistake.topic));
        Some(values)
    }

    fn set(&mut self, values: &mut Values, key: &keys::Key, name: &Spanned<DeString>, value: &DeValue) {
        if let Err(why) = texts(value).and_then(|all| all.iter().try_for_each(|it| (key.set)(values, it))) {
            self.bad_value(name, key.topic, &why);
        }
    }

    fn blank_malformed_lines(&mut self) {
        loop {
            self.text = self.lines.join("\n");
            let Err(error) = DeTable::parse(&self.text) else { return };
            // A bracket that is left open is noticed only further down, so the fault is where the sound lines end.
            let noticed = self.line_at(error.span().map_or(self.text.len(), |span| span.start));
            let is_sound = |count: &usize| DeTable::parse(&self.lines[..*count].join("\n")).is_ok();
            let sound = (0..noticed).rfind(is_sound).unwrap_or(0);
            let Some(index) = (sound..self.lines.len()).find(|&index| !self.lines[index].is_empty()) else {
                return;
            };
            let line = std::mem::take(&mut self.lines[index]);
            let words = line.split(|c: char| !c.is_alphanumeric() && !"_-".contains(c));
            let mut words = words.filter(|word| !word.is_empty());
            // Something may stand before the key, as `export` does in a shell.
            let key = words.clone().take(2).find(|word| all_keys().any(|key| key == *word));
            let name = key.or(words.next()).unwrap_or_default();
            let in_storage = self.lines[..index].iter().any(|line| line.trim_start().starts_with("[storage"));
            // The parser's own report quotes the line, which may hold a secret.
            let mut error = refused!("{}", error.message().trim()).with_hint(EXAMPLE);
            if line.contains(['\u{a0}', '“', '”', '‘', '’']) {
                error =
                    error.with_detail("The line has a no-break space or a curly quote, as pasted text may.");
            }
            let header =
                self.lines[..index].iter().chain([&line]).rfind(|it| it.trim_start().starts_with('['));
            let in_named = header.is_some_and(|line| line.trim_start().starts_with("[repos"));
            let topic = topic_of(name, in_storage);
            self.note(
                index + 1,
                if in_named { within_named(topic) } else { topic },
                MistakeKind::BadValue,
                error,
            );
        }
    }

    fn storage(&mut self, table: &DeTable) -> StoreOptions {
        let read = |table: DeTable| StoreOptions::deserialize(Deserializer::from(Spanned::new(0..0, table)));
        let mut sound = DeTable::new();
        for (name, value) in table {
            let alone = DeTable::from_iter([(name.clone(), value.clone())]);
            if !storage_keys().contains(&name.get_ref().as_ref()) {
                self.unknown(name, true);
            } else if let Err(why) =
                read(alone).map_err(|it| it.message().to_owned()).and(texts(value.get_ref()))
            {
                self.bad_value(name, topic_of(name.get_ref(), true), &why);
            } else {
                sound.insert(name.clone(), value.clone());
            }
        }
        read(sound).expect("each key was read alone")
    }

    fn bad_value(&mut self, name: &Spanned<DeString>, topic: Topic, why: &str) {
        let error = refused!("{}: {why}", name.get_ref());
        self.note(self.line_at(name.span().start), topic, MistakeKind::BadValue, error);
    }

    fn unknown(&mut self, name: &Spanned<DeString>, in_storage: bool) {
        let (line, name) = (self.line_at(name.span().start), name.get_ref().as_ref());
        let hint = match keys::meant(name, all_keys()) {
            Some(meant) if meant != name => format!("did you mean {meant:?}?"),
            Some(STORAGE) => "it is a table, which begins with the line [storage].".into(),
            Some(_) if keys::find(name).is_some() => "move it above the first line in [brackets].".into(),
            Some(_) => "move it below a line [storage].".into(),
            None if in_storage => format!("in [storage] there are {}.", storage_keys().join(", ")),
            None => format!("there are {}.", KEYS.iter().map(|key| key.name).collect::<Vec<_>>().join(", ")),
        };
        let here = if all_keys().any(|known| known == name) { " in this part of the file" } else { "" };
        let error = refused!("there is no setting {name:?}{here}").with_hint(hint);
        self.note(line, topic_of(name, in_storage), MistakeKind::UnknownKey, error);
    }

    fn note(&mut self, line: usize, topic: Topic, kind: MistakeKind, error: Error) {
        let error = error.while_doing(format_args!("the settings file {}, line {line}", self.path.display()));
        self.mistakes.push(Mistake { topic, kind, error });
    }

    /// The number of the line that holds this byte, from 1.
    fn line_at(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
    }
}

/// A value as the text that a flag would be given, or a list as that of each item.
fn texts(value: &DeValue) -> Result<Vec<String>, String> {
    Ok(vec![match value {
        DeValue::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
            return Err("it is not UTF-8; save the file with that encoding".into());
        }
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => number.to_string(),
        DeValue::Float(number) => number.to_string(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Datetime(time) => time.to_string(),
        DeValue::Array(items) => {
            let items: Result<Vec<_>, _> = items.iter().map(|item| texts(item.get_ref())).collect();
            return Ok(items?.concat());
        }
        other => return Err(format!("expected text in quotes or a number, not a {}", other.type_str())),
    }])
}

fn within_named(topic: Topic) -> Topic {
    if topic == Topic::Retention { topic } else { Topic::NamedRepository }
}

/// What a key, known or not, was meant to decide.
fn topic_of(name: &str, in_storage: bool) -> Topic {
    let sounds_secret = ["key", "pass", "crypt"].iter().any(|part| name.to_lowercase().contains(part));
    match keys::meant(name, all_keys()) {
        Some("retry_seconds") => Topic::Other,
        Some(meant) => keys::find(meant).map_or(Topic::Storage, |key| key.topic),
        None if in_storage => Topic::Storage,
        None if sounds_secret => Topic::Encryption,
        None => Topic::Other,
    }
}

fn all_keys() -> impl Iterator<Item = &'static str> {
    KEYS.iter().map(|key| key.name).chain([STORAGE]).chain(storage_keys().iter().copied())
}

/// The keys of `[storage]`: the fields that its type asks a deserializer for.
fn storage_keys() -> &'static [&'static str] {
    struct Fields<'a>(&'a mut &'static [&'static str]);

    impl<'de> serde::Deserializer<'de> for Fields<'_> {
        type Error = value::Error;

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _: &'static str,
            fields: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, value::Error> {
            *self.0 = fields;
            self.deserialize_any(visitor)
        }

        fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, value::Error> {
            visitor.visit_unit()
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
            newtype_struct seq tuple tuple_struct map enum identifier ignored_any
        }
    }

    let mut fields: &[&str] = &[];
    let _ = StoreOptions::deserialize(Fields(&mut fields));
    fields
}
