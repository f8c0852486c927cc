//! Parsing YAML into a tree that remembers its lines.
//!
//! Typed values are read from the tree, not straight from the text, because a pod template can be
//! anywhere in a manifest, and because checks that span several keys must still name a line.

use std::{fmt, ops::Range, thread};

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess};
use serde_saphyr::{
    DuplicateKeyPolicy, Error, ExternalMessageSource, MessageFormatter, NonFiniteFloatPolicy,
    Spanned, UserMessageFormatter, budget::BudgetBreach, granit_parser::ErrorKind,
};

use super::Fault;

const PARSER_STACK: usize = 32 << 20;
const MAX_DEPTH: usize = 64;

/// A YAML value and its place in the file. Aliases and merge keys are already expanded.
#[derive(Clone, Debug)]
pub struct Node {
    /// The line where the value starts, counted from 1.
    pub line: u64,
    bytes: Range<usize>,
    pub(super) value: Value,
}

/// The shapes that YAML has.
#[derive(Clone, Debug)]
pub(super) enum Value {
    Null,
    Text(String),
    /// An unquoted number or boolean. `1.10` is the number 1.1, but as a label it stays "1.10".
    Literal {
        canonical: String,
        typed: String,
    },
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

/// Parses the documents in `text`, leaving out the empty ones. A repeated key is an error.
pub fn documents(text: &str) -> Result<Vec<Node>, Fault> {
    documents_with(text, DuplicateKeyPolicy::Error)
}

/// Parses like [`documents`], with a choice of what a repeated key means.
pub fn documents_with(text: &str, duplicates: DuplicateKeyPolicy) -> Result<Vec<Node>, Fault> {
    // Joining files leaves a byte order mark at the start of each, which YAML does not allow.
    let text = &text.replace("\n\u{feff}", "\n");
    // The parser recurses, and the deepest file that it allows can overflow an ordinary stack.
    thread::scope(|scope| {
        let parser = thread::Builder::new()
            .stack_size(PARSER_STACK)
            .spawn_scoped(scope, || parse(text, duplicates));
        let parsed = parser.map_err(|error| {
            Fault::new(None, format!("cannot start a thread to read it: {error}"))
        })?;
        parsed.join().unwrap_or_else(|_| Err(Fault::new(None, "the YAML parser failed on it")))
    })
}

fn parse(text: &str, duplicates: DuplicateKeyPolicy) -> Result<Vec<Node>, Fault> {
    let options = serde_saphyr::options! {
        // `no` and `on` are names more often than they are booleans.
        strict_booleans: true,
        // A commit hash such as 12e4567 looks like a number that overflows.
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        // The defaults are too tight for a whole cluster's `kubectl get -o yaml`.
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_documents: 100_000,
            max_nodes: 4_000_000,
            max_events: 8_000_000,
            enforce_alias_anchor_ratio: false,
        },
        duplicate_keys: duplicates,
        with_snippet: false,
    };
    let mut documents: Vec<Node> = serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| explain(&error, text))?;
    documents.iter_mut().for_each(|document| document.record_spelling(text));
    Ok(documents)
}

fn explain(error: &Error, text: &str) -> Fault {
    let line = error.location().map(|location| location.line());
    // A no-break space from a web page looks right, and the parser trips only on a later line.
    let pasted = (1..=line.unwrap_or(0)).zip(text.lines()).find(|(_, text)| {
        text.contains(":\u{a0}") || text.trim_start_matches([' ', '-']).starts_with('\u{a0}')
    });
    if let Some((line, _)) = pasted {
        return Fault::new(line, "a no-break space (U+00A0); replace it with an ordinary one");
    }
    let too_deep = format!("nested over {MAX_DEPTH} levels deep; flatten it");
    let problem = match error.original_error() {
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => too_deep,
        Error::Budget { .. } => {
            "too large with its aliases expanded; use fewer, or split it".into()
        }
        Error::ExternalMessage { source, .. }
            if matches!(&**source, ExternalMessageSource::Parser(scan)
                if matches!(scan.kind(), ErrorKind::RecursionLimitExceeded)) =>
        {
            too_deep
        }
        other => {
            format!(
                "{}; fix the YAML here or just above",
                UserMessageFormatter.format_message(other)
            )
        }
    };
    Fault::new(line, problem)
}

impl Node {
    /// Reports a problem at this node's line.
    pub fn fault(&self, problem: impl fmt::Display) -> Fault {
        Fault::new(self.line, problem)
    }

    /// Whether the value is blank, `null` or `~`.
    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// Returns a scalar as it was typed, and `None` for anything else.
    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) | Value::Literal { typed: text, .. } => Some(text),
            _ => None,
        }
    }

    /// Returns the items of a list, and `None` for anything else.
    pub fn items(&self) -> Option<&[Node]> {
        if let Value::List(items) = &self.value { Some(items) } else { None }
    }

    /// Returns the keys and values of a mapping. Anything else has none.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &Node)> {
        let entries = if let Value::Map(entries) = &self.value { &entries[..] } else { &[] };
        entries.iter().map(|(key, value)| (key.text().unwrap_or_default(), value))
    }

    /// Returns the value under `key`, unless that is missing or null.
    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries().find(|(name, value)| *name == key && !value.is_null()).map(|entry| entry.1)
    }

    /// Returns the text at the end of a path of keys, unless it is missing or empty.
    pub fn text_at(&self, path: &[&str]) -> Option<&str> {
        path.iter()
            .try_fold(self, |node, key| node.get(key))?
            .text()
            .filter(|text| !text.is_empty())
    }

    /// Returns the list under `key`, which is empty if the key is missing or null.
    pub fn list(&self, key: &str) -> Result<&[Node], Fault> {
        let problem = || format!("{key}: write a list here, each item starting with \"- \"");
        self.get(key).map_or(Ok(&[]), |node| node.items().ok_or_else(|| node.fault(problem())))
    }

    /// Copies a mapping with only these keys, so that a mistake under another key does not matter.
    pub fn only(&self, keys: &[&str]) -> Node {
        let Value::Map(entries) = &self.value else { return self.clone() };
        let kept = entries.iter().filter(|(key, _)| keys.contains(&key.text().unwrap_or_default()));
        Node { line: self.line, bytes: 0..0, value: Value::Map(kept.cloned().collect()) }
    }

    /// Copies each literal's spelling from the source, since the parser hands over only its value.
    fn record_spelling(&mut self, source: &str) {
        match &mut self.value {
            Value::Literal { canonical, typed } => {
                *typed = source.get(self.bytes.clone()).unwrap_or(canonical).into();
            }
            Value::List(items) => items.iter_mut().for_each(|item| item.record_spelling(source)),
            Value::Map(entries) => (entries.iter_mut().flat_map(|(key, value)| [key, value]))
                .for_each(|node| node.record_spelling(source)),
            Value::Null | Value::Text(_) => {}
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, defined, .. } = Spanned::deserialize(deserializer)?;
        let start = defined.span().byte_offset().unwrap_or_default() as usize;
        let end = start + defined.span().byte_len().unwrap_or_default() as usize;
        Ok(Self { line: defined.line(), bytes: start..end, value })
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

macro_rules! visit_literals {
    ($($method:ident($type:ty)),+) => {$(
        fn $method<E: de::Error>(self, literal: $type) -> Result<Value, E> {
            Ok(Value::Literal { canonical: literal.to_string(), typed: String::new() })
        }
    )+};
}

impl<'de> de::Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any YAML")
    }

    visit_literals!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));
    visit_literals!(visit_i128(i128), visit_u128(u128));

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        Ok(Value::Text(text.into()))
    }

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Value, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(list)).map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, value)) = map.next_entry::<Node, Node>()? {
            if matches!(key.value, Value::List(_) | Value::Map(_)) {
                let problem = "a key must be plain text (render a template before using it)";
                return Err(de::Error::custom(problem));
            }
            entries.push((key, value));
        }
        Ok(Value::Map(entries))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scalars_keep_their_spelling() {
        let text = "é: [1.10, &a 007, *a, 0x1F, True, 12e4567, !!float 2.50, 1.0 ] # a note\r\n";
        let document = documents(text).unwrap().remove(0);
        let found: Vec<_> = document.list("é").unwrap().iter().filter_map(Node::text).collect();
        assert_eq!(found, ["1.10", "007", "007", "0x1F", "True", "12e4567", "2.50", "1.0"]);
    }

    #[test]
    fn any_line_end_and_joined_files_read_alike() {
        for text in ["\u{feff}a: 1\r\nb: 2.0\r\n", "a: 1\rb: 2.0\r", "a: 1\n\u{feff}b: 2.0"] {
            let document = documents(text).unwrap().remove(0);
            let b = document.get("b").unwrap();
            assert_eq!((b.line, b.text()), (2, Some("2.0")), "{text:?}");
        }
    }

    #[test]
    fn a_file_that_is_too_deep_is_refused_for_that_reason() {
        for depth in [MAX_DEPTH + 1, 100_000] {
            let fault = documents(&("[".repeat(depth) + &"]".repeat(depth))).unwrap_err();
            assert!(fault.problem.contains("flatten it"), "{fault:?}");
        }
    }
}
