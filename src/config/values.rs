//! The kinds of value that the config file and profiles share.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};
use wildmatch::WildMatch;

use super::input::Number;
use crate::model::text::quoted;

/// No profile, rule or annotation may ask for more hot threads than this.
pub const MAX_HOT_THREADS: u32 = 1024;

/// The version of the file's format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "i64")]
#[schemars(extend("const" = Self::CURRENT))]
pub struct Version;

impl Version {
    /// The only version there is so far, of both the config file and profiles.
    pub const CURRENT: i64 = 1;
}

impl TryFrom<i64> for Version {
    type Error = String;

    fn try_from(found: i64) -> Result<Self, String> {
        match found {
            Self::CURRENT => Ok(Self),
            _ => {
                Err(format!("this temper reads version {}, not {found}; upgrade it", Self::CURRENT))
            }
        }
    }
}

/// A pattern with `*` and `?`, or a list of them.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(from = "Vec<String>")]
#[schemars(extend("type" = ["string", "array"]))]
pub struct Globs(#[schemars(with = "Vec<String>")] Vec<WildMatch>);

impl Globs {
    /// Whether any of the patterns matches the whole of `text`.
    pub fn matches(&self, text: &str) -> bool {
        self.0.iter().any(|glob| glob.matches(text))
    }
}

impl<T: AsRef<str>> From<Vec<T>> for Globs {
    fn from(patterns: Vec<T>) -> Self {
        Self(patterns.iter().map(|pattern| WildMatch::new(pattern.as_ref())).collect())
    }
}

/// One whole number, or an inclusive range with either end left out.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(remote = "Self", deny_unknown_fields)]
#[schemars(extend("type" = ["integer", "object"]))]
pub struct Range {
    min: Option<i64>,
    max: Option<i64>,
}

impl Range {
    /// Whether `number` lies in the range. A missing end sets no bound.
    pub fn contains(self, number: i64) -> bool {
        self.min.is_none_or(|min| min <= number) && self.max.is_none_or(|max| number <= max)
    }
}

impl<'de> Deserialize<'de> for Range {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RangeVisitor)
    }
}

struct RangeVisitor;

impl<'de> de::Visitor<'de> for RangeVisitor {
    type Value = Range;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number, or {min: 1, max: 2}")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Range, E> {
        let problem = || format!("{} is not a whole number; write digits alone", quoted(text));
        let only = text.trim().parse().map_err(|_| E::custom(problem()))?;
        Ok(Range { min: Some(only), max: Some(only) })
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Range, A::Error> {
        // `remote = "Self"` makes the derived code this inherent function.
        match Range::deserialize(de::value::MapAccessDeserializer::new(map))? {
            Range { min: Some(min), max: Some(max) } if min > max => {
                Err(de::Error::custom("min is above max; swap them"))
            }
            range => Ok(range),
        }
    }
}

/// Parses a profile's number of hot threads, from an annotation, a rule or the profile itself.
pub fn parse_thread_count(text: &str) -> Result<u32, String> {
    text.trim().parse().ok().filter(|count| (1..=MAX_HOT_THREADS).contains(count)).ok_or_else(
        || format!("{} is not a number of threads; write 1 to {MAX_HOT_THREADS}", quoted(text)),
    )
}

/// Reads a scalar with `parse`. It is the body of the `deserialize_with` functions.
pub fn parse_number<'de, D: Deserializer<'de>, T, E: fmt::Display>(
    deserializer: D,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T, D::Error> {
    let Number::Text(text) = Number::deserialize(deserializer)?;
    parse(&text).map_err(de::Error::custom)
}

/// Returns the JSON Schema of a file format, as it is committed and printed.
pub fn schema<T: JsonSchema>() -> String {
    let settings = schemars::generate::SchemaSettings::draft2020_12();
    let generator = settings.with(|settings| settings.inline_subschemas = true).into_generator();
    format!("{:#}", generator.into_root_schema_for::<T>().as_value())
}
