//! YAML as a tree that remembers its lines, so that every complaint can name one.

use std::{fmt, ops::RangeInclusive, str::FromStr, thread};

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess};
use serde_saphyr::Spanned;

use super::{Fault, Word, nearest};
use crate::model::text::quoted;

const PARSER_STACK: usize = 32 << 20;
const MAX_DEPTH: usize = 64;

#[derive(Debug)]
pub struct Node {
    pub line: u64,
    value: Value,
}

/// Scalars are kept as text, so `2` and `"2"` mean the same.
#[derive(Debug)]
enum Value {
    Null,
    Scalar(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Debug)]
pub struct Entry {
    pub key: String,
    pub line: u64,
    pub value: Node,
}

/// The documents in `text` that are not empty.
pub fn documents(text: &str) -> Result<Vec<Node>, Fault> {
    // The parser recurses, and the deepest file that it allows can overflow an ordinary stack.
    thread::scope(|scope| {
        let parser =
            thread::Builder::new().stack_size(PARSER_STACK).spawn_scoped(scope, || parse(text));
        let parsed = parser.map_err(|error| {
            Fault::new(None, format!("cannot start a thread to read it: {error}"))
        })?;
        parsed.join().unwrap_or_else(|_| Err(Fault::new(None, "the YAML parser failed on it")))
    })
}

fn parse(text: &str) -> Result<Vec<Node>, Fault> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        // `no` and `on` are names more often than they are booleans.
        strict_booleans: true,
        // The defaults are too tight for a whole cluster's `kubectl get -o yaml`.
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_documents: 100_000,
            max_nodes: 4_000_000,
            max_events: 8_000_000,
            enforce_alias_anchor_ratio: false,
        },
    };
    let documents: Vec<Node> = serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| explain(&error, text))?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

fn explain(error: &serde_saphyr::Error, text: &str) -> Fault {
    let line = error.location().map(|location| location.line());
    // Pasted from a web page, it looks right, and the parser trips only on a later line.
    let pasted = (1..=line.unwrap_or(0)).zip(text.lines()).find(|(_, text)| {
        text.contains(":\u{a0}") || text.trim_start_matches([' ', '-']).starts_with('\u{a0}')
    });
    if let Some((line, _)) = pasted {
        return Fault::new(line, "a no-break space (U+00A0); replace it with an ordinary one");
    }
    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    if message.contains("Depth {") || message.contains("recursion limit") {
        return Fault::new(line, format!("nested over {MAX_DEPTH} levels deep; flatten it"));
    } else if message.contains("limits breached") {
        return Fault::new(line, "too large with its aliases expanded; use fewer, or split it");
    }
    let message = message.split(" at line ").next().unwrap_or_default();
    Fault::new(line, format!("{message}; fix the YAML here or just above"))
}

impl Node {
    pub fn fault(&self, problem: impl fmt::Display) -> Fault {
        Fault::new(self.line, problem)
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn is_list(&self) -> bool {
        matches!(self.value, Value::List(_))
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    pub fn text(&self) -> Result<&str, Fault> {
        match &self.value {
            Value::Scalar(text) => Ok(text),
            Value::Null => Ok(""),
            _ => Err(self.fault("write a single value here, not a list or a mapping")),
        }
    }

    pub fn parse<T: FromStr<Err: fmt::Display>>(&self) -> Result<T, Fault> {
        self.parse_with(str::parse)
    }

    pub fn parse_with<T, E: fmt::Display>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, Fault> {
        parse(self.text()?).map_err(|problem| self.fault(problem))
    }

    pub fn word<T: Word>(&self) -> Result<T, Fault> {
        self.parse_with(T::from_word)
    }

    pub fn integer(&self) -> Result<i64, Fault> {
        let text = self.text()?;
        let problem = || format!("{} is not a whole number; write digits alone", quoted(text));
        text.trim().parse().map_err(|_| self.fault(problem()))
    }

    /// One number, or `{min: 1, max: 2}` with either left out.
    pub fn range(&self) -> Result<RangeInclusive<i64>, Fault> {
        if !self.is_map() {
            return self.integer().map(|only| only..=only);
        }
        self.allow_only(&["min", "max"])?;
        let min = self.read("min", Node::integer)?.unwrap_or(i64::MIN);
        let max = self.read("max", Node::integer)?.unwrap_or(i64::MAX);
        if min > max {
            return Err(self.fault("min is above max; swap them"));
        }
        Ok(min..=max)
    }

    pub fn check_version(&self, known: i64) -> Result<(), Fault> {
        match self.integer()? {
            version if version == known => Ok(()),
            other => {
                Err(self
                    .fault(format!("this temper reads version {known}, not {other}; upgrade it")))
            }
        }
    }

    pub fn list(&self) -> Result<&[Node], Fault> {
        match &self.value {
            Value::List(items) => Ok(items),
            Value::Null => Ok(&[]),
            _ => Err(self.fault("write a list here, each item starting with \"- \"")),
        }
    }

    /// Where a list is expected, one value alone is a list of one.
    pub fn texts(&self) -> Result<Vec<&str>, Fault> {
        match &self.value {
            Value::Scalar(text) => Ok(vec![text]),
            _ => self.list()?.iter().map(Node::text).collect(),
        }
    }

    pub fn strings(&self) -> Result<Vec<String>, Fault> {
        Ok(self.texts()?.into_iter().map(String::from).collect())
    }

    pub fn entries(&self) -> Result<&[Entry], Fault> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            Value::Null => Ok(&[]),
            _ => Err(self.fault("write \"key: value\" pairs here, with a space after each colon")),
        }
    }

    /// The value under `key`, unless it is missing or null, or this is no mapping.
    pub fn get(&self, key: &str) -> Option<&Node> {
        let entry = self.entries().ok()?.iter().find(|entry| entry.key == key)?;
        Some(&entry.value).filter(|value| !value.is_null())
    }

    pub fn read<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Node) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        let name_key = |fault: Fault| Fault::new(fault.line, format!("{key}: {}", fault.problem));
        self.get(key).map(read).transpose().map_err(name_key)
    }

    pub fn string_at(&self, key: &str) -> Result<Option<String>, Fault> {
        self.read(key, |node| node.text().map(str::to_owned))
    }

    pub fn pairs<C: FromIterator<(String, String)>>(&self) -> Result<C, Fault> {
        let pair = |entry: &Entry| Ok((entry.key.clone(), entry.value.text()?.to_owned()));
        self.entries()?.iter().map(pair).collect()
    }

    pub fn allow_only(&self, known: &[&str]) -> Result<(), Fault> {
        match self.entries()?.iter().find(|entry| !known.contains(&entry.key.as_str())) {
            None => Ok(()),
            Some(Entry { key, line, .. }) => Err(Fault::new(
                *line,
                format!("unknown key {}; did you mean \"{}\"?", quoted(key), nearest(key, known)),
            )),
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spanned = Spanned::<Value>::deserialize(deserializer)?;
        Ok(Self { line: spanned.defined.line(), value: spanned.value })
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

macro_rules! visit_scalars {
    ($($method:ident($type:ty)),+) => {$(
        fn $method<E: de::Error>(self, scalar: $type) -> Result<Value, E> {
            Ok(Value::Scalar(scalar.to_string()))
        }
    )+};
}

impl<'de> de::Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any YAML")
    }

    visit_scalars!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E: de::Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            items.push(item);
        }
        Ok(Value::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, value)) = map.next_entry::<Node, Node>()? {
            let text = key.text().map_err(|_| {
                de::Error::custom("a key must be plain text (render a template before using it)")
            })?;
            entries.push(Entry { key: text.to_owned(), line: key.line, value });
        }
        Ok(Value::Map(entries))
    }
}
