//! Reading a score, with its unit, from what a user's command prints.
//!
//! Tools change units as a value grows, so `950ms` in one trial may be `1.2s` in the next.

use anyhow::{Context, Result, ensure};

use crate::model::text::quoted;

const PREFIXES: [(&str, f64); 14] = [
    ("", 1.0),
    ("n", 1e-9),
    ("u", 1e-6),
    ("\u{b5}", 1e-6),
    ("\u{3bc}", 1e-6),
    ("m", 1e-3),
    ("k", 1e3),
    ("K", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("Ki", 1024.0),
    ("Mi", 1_048_576.0),
    ("Gi", 1_073_741_824.0),
];

/// One measurement.
#[derive(Debug, PartialEq)]
pub struct Score {
    /// The number as it was printed.
    pub value: f64,
    /// The text after the number, such as `ms` or `req/s`. It is empty for a bare number.
    pub unit: String,
}

impl Score {
    /// Takes the last number in `output`. A word that only ends in digits, as `p99` does, is a label.
    pub fn parse(output: &str) -> Result<Self> {
        let phrases = output.rsplit(|c| "\n=:;()[]{}\"".contains(c));
        for phrase in phrases {
            let mut next_word = "";
            for word in phrase.split_whitespace().rev() {
                if let Some(score) = Self::parse_word(word, next_word)? {
                    return Ok(score);
                }
                next_word = word;
            }
        }
        anyhow::bail!("the command printed no number, only {}", quoted(output.trim()))
    }

    fn parse_word(word: &str, next_word: &str) -> Result<Option<Self>> {
        let digits = word.trim_end_matches(|c: char| !c.is_ascii_digit());
        let suffix = &word[digits.len()..];
        let value = match (digits.split_once('m'), suffix.starts_with('s')) {
            // This is how `time` and Go print a duration of a minute or more: 1m30.5s.
            (Some((minutes, seconds)), true) => {
                let both = minutes.parse::<f64>().ok().zip(seconds.parse::<f64>().ok());
                both.map(|(minutes, seconds)| minutes * 60.0 + seconds)
            }
            _ => digits.replace(',', "").parse().ok(),
        };
        let Some(value) = value.filter(|value: &f64| value.is_finite()) else { return Ok(None) };
        let mut groups = digits.split(',').skip(1);
        ensure!(
            groups.all(|group| group.split('.').next().is_some_and(|group| group.len() == 3)),
            "the comma in {} is ambiguous; print one number, with a point for decimals",
            quoted(word)
        );
        // A unit may be a word of its own, or be split in two, as in `1.2k req/s`.
        let takes_word = PREFIXES.iter().any(|(prefix, _)| *prefix == suffix)
            && !next_word.contains(|c: char| c.is_ascii_digit());
        let unit = suffix.to_owned() + if takes_word { next_word } else { "" };
        Ok(Some(Self { value, unit: unit.trim_end_matches(['.', ',', '!']).into() }))
    }

    /// Converts to `unit`, which may differ from the score's own only in its metric prefix.
    pub fn in_unit(&self, unit: &str) -> Result<f64> {
        let readings = |unit: &str| {
            let strip = |&(prefix, scale)| Some((unit.strip_prefix(prefix)?.to_owned(), scale));
            // In reverse, `Gi` is tried before `G`.
            PREFIXES.iter().rev().filter_map(strip).collect::<Vec<(String, f64)>>()
        };
        let wanted = readings(unit);
        let converted = readings(&self.unit).into_iter().find_map(|(base, from)| {
            let (_, to) = wanted.iter().find(|(other, _)| *other == base)?;
            Some(self.value * (from / to))
        });
        converted.with_context(|| {
            let (first, now) = (quoted(unit), quoted(&self.unit));
            format!("the score's unit was {first} and is now {now}; make the command keep to one")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_score_is_the_last_number_with_its_unit() {
        let cases = [
            ("3 runs\r\n44.5\r\ndone", 44.5, ""),
            ("latency=1.5e-3s at p99", 0.0015, "s"),
            ("{\"rate\": 1,200.5, \"ok\": true}", 1200.5, ""),
            ("took 950 ms.", 950.0, "ms"),
            ("1.2k req/s", 1.2, "kreq/s"),
            ("real\t1m30.5s", 90.5, "s"),
            ("12 p99", 12.0, ""),
        ];
        for (text, value, unit) in cases {
            assert_eq!(Score::parse(text).unwrap(), Score { value, unit: unit.into() }, "{text}");
        }
        for text in ["NaN inf", "1,5", "3,44.5"] {
            assert!(Score::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn units_are_converted_or_refused() {
        let convert = |text, unit| Score::parse(text).unwrap().in_unit(unit).ok();
        assert_eq!(convert("1.5s", "ms"), Some(1500.0));
        assert_eq!(convert("1.5k req/s", "req/s"), Some(1500.0));
        assert_eq!(convert("2 GiB/s", "MiB/s"), Some(2048.0));
        assert_eq!(convert("7 min", "min"), Some(7.0));
        assert_eq!([convert("2 s/it", "it/s"), convert("2m", "s"), convert("2", "ms")], [None; 3]);
    }
}
