//! Reading any `serde` type from a YAML [`Node`], as leniently as people write.
//!
//! Quotes never matter, words are read in any letter case, one value alone is a list of one, and a
//! key with no value counts as absent. An error gets the line and the keys that lead to it.

use std::{fmt, slice};

use serde::{
    Deserialize,
    de::{self, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, SeqAccess, Visitor},
};

use super::{
    Fault,
    yaml::{Node, Value},
};
use crate::model::{
    text::quoted,
    word::{self, Word},
};

/// The text of a value that is to be parsed as a number. YAML's `2.0` and `0x2` both give "2".
#[derive(Deserialize)]
#[serde(untagged, expecting = "write a single value here, not a list or a mapping")]
pub enum Number {
    /// An untagged enum asks for "any" value, where a plain `String` would get the typed spelling.
    Text(String),
}

impl Node {
    /// Reads this value as a `T`.
    pub fn read<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Fault> {
        T::deserialize(self).map_err(|fault| self.locate(fault, None))
    }

    /// Reads the value under `key`, unless that is missing or null.
    pub fn field<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>, Fault> {
        let read = |node: &'a Node| node.read().map_err(|fault| node.locate(fault, Some(key)));
        self.get(key).map(read).transpose()
    }

    /// Gives `fault` this node's line, unless a node inside it has given one, and prefixes `key`.
    fn locate(&self, fault: Fault, key: Option<&str>) -> Fault {
        let prefix = key.map(|key| format!("{key}: ")).unwrap_or_default();
        Fault::new(fault.line.unwrap_or(self.line), prefix + &fault.problem)
    }

    fn scalar(&self) -> Result<&str, Fault> {
        let text = self.text().or(self.is_null().then_some(""));
        text.ok_or_else(|| self.fault("write a single value here, not a list or a mapping"))
    }

    fn canonical(&self) -> Result<&str, Fault> {
        match &self.value {
            Value::Literal { canonical, .. } => Ok(canonical),
            _ => self.scalar(),
        }
    }
}

impl de::Error for Fault {
    fn custom<T: fmt::Display>(problem: T) -> Self {
        Self::new(None, problem)
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        let nearest = word::nearest(key, known);
        Self::custom(format!("unknown key {}; did you mean \"{nearest}\"?", quoted(key)))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format!("this has no {key}; add \"{key}\""))
    }
}

impl<'de> Deserializer<'de> for &'de Node {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.value {
            Value::List(_) => self.deserialize_seq(visitor),
            Value::Map(_) => self.deserialize_map(visitor),
            _ => visitor.visit_borrowed_str(self.canonical()?),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_borrowed_str(self.scalar()?)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_bool(bool::from_word(self.scalar()?).map_err(|why| self.fault(why))?)
    }

    fn deserialize_i32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_i64(visitor)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let text = self.canonical()?;
        let problem = || format!("{} is not a whole number; write digits alone", quoted(text));
        visitor.visit_i64(text.trim().parse().map_err(|_| self.fault(problem()))?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        if self.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_seq(Items(match &self.value {
            Value::List(items) => items.iter(),
            Value::Null => [].iter(),
            Value::Map(_) => Err(self.fault("write a list here, each item starting with \"- \""))?,
            _ => slice::from_ref(self).iter(),
        }))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_struct("", &[], visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let rest = match &self.value {
            Value::Map(entries) => entries.iter(),
            Value::Null => [].iter(),
            _ => Err(self.fault("write \"key: value\" pairs here, with a space after each colon"))?,
        };
        visitor.visit_map(Entries { rest, fields, current: None })
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        words: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let index = word::position(self.scalar()?, words).map_err(|why| self.fault(why))?;
        visitor.visit_enum(words[index].into_deserializer())
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        i8 i16 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct tuple tuple_struct
        identifier ignored_any
    }
}

struct Items<'de>(slice::Iter<'de, Node>);

impl<'de> SeqAccess<'de> for Items<'de> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        let read = |item| seed.deserialize(item).map_err(|fault| Node::locate(item, fault, None));
        self.0.next().map(read).transpose()
    }
}

struct Entries<'de> {
    rest: slice::Iter<'de, (Node, Node)>,
    /// The fields of the struct that is being read. Each keeps its default if it has no value.
    fields: &'static [&'static str],
    current: Option<&'de (Node, Node)>,
}

impl<'de> MapAccess<'de> for Entries<'de> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        let is_field = |key: &Node| key.text().is_some_and(|key| self.fields.contains(&key));
        self.current = self.rest.find(|(key, value)| !(value.is_null() && is_field(key)));
        let Some((key, _)) = self.current else { return Ok(None) };
        seed.deserialize(key).map(Some).map_err(|fault| key.locate(fault, None))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        let (key, value) = self.current.ok_or_else(|| Fault::new(None, "a value has no key"))?;
        seed.deserialize(value).map_err(|fault| value.locate(fault, key.text()))
    }
}
