//! Reading the files that people write, and saying exactly what is wrong with them.

pub mod yaml;

use std::{fmt, fs::File, io::Read, path::Path};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// A fault in something that the user supplied. It makes a command exit with 2.
#[derive(Debug, thiserror::Error)]
#[error("{source_name}{}: {problem}", .line.map(|line| format!(", line {line}")).unwrap_or_default())]
pub struct BadInput {
    source_name: String,
    line: Option<u64>,
    problem: String,
}

/// A fault in a text whose name is not known here.
#[derive(Debug)]
pub struct Fault {
    pub line: Option<u64>,
    pub problem: String,
}

impl Fault {
    pub fn new(line: impl Into<Option<u64>>, problem: impl fmt::Display) -> Self {
        Self { line: line.into(), problem: problem.to_string() }
    }

    pub fn within(self, source_name: impl fmt::Display) -> BadInput {
        BadInput { source_name: source_name.to_string(), line: self.line, problem: self.problem }
    }
}

pub fn read_file(path: &Path) -> Result<String, Fault> {
    read(File::open(path).map_err(unreadable)?)
}

pub fn read(reader: impl Read) -> Result<String, Fault> {
    let mut bytes = Vec::new();
    reader.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let problem =
            format!("larger than {} MiB; check the path, or split it", MAX_FILE_BYTES >> 20);
        return Err(Fault::new(None, problem));
    }
    decode(&bytes)
}

pub fn unreadable(error: std::io::Error) -> Fault {
    Fault::new(None, format!("cannot read it: {error}; check the path and its permissions"))
}

/// UTF-8, or the UTF-16 that PowerShell's `>` writes, with any kind of line end.
fn decode(bytes: &[u8]) -> Result<String, Fault> {
    let (encoding, bom) = Encoding::for_bom(bytes).unwrap_or(match bytes {
        [0, 1..=127, ..] => (UTF_16BE, 0),
        [1..=127, 0, ..] => (UTF_16LE, 0),
        _ => (UTF_8, 0),
    });
    let (text, malformed) = encoding.decode_without_bom_handling(&bytes[bom..]);
    // Joining files leaves a byte order mark at the start of each.
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n");
    if malformed {
        let line = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER));
        let problem = format!("this is not {} text; save the file as UTF-8", encoding.name());
        return Err(Fault::new(line.map(|index| index as u64 + 1), problem));
    }
    Ok(text)
}

/// A closed set of words, read in any letter case.
pub trait Word: Copy + 'static {
    const ALL: &[Self];

    fn word(self) -> &'static str;

    fn from_word(text: &str) -> Result<Self, String> {
        let found = Self::ALL.iter().find(|item| item.word().eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| {
            let words: Vec<_> = Self::ALL.iter().map(|item| item.word()).collect();
            format!("{} is not one of {}", crate::model::text::quoted(text), words.join(", "))
        })
    }
}

impl Word for bool {
    const ALL: &[Self] = &[true, false];

    fn word(self) -> &'static str {
        if self { "true" } else { "false" }
    }
}

/// Defines an enum that is a [`Word`], and is shown and stored as that word.
macro_rules! words {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum $name { $($(#[$doc])* #[serde(rename = $word)] $variant,)+ }

        impl $crate::config::input::Word for $name {
            const ALL: &[Self] = &[$(Self::$variant),+];

            fn word(self) -> &'static str {
                match self { $(Self::$variant => $word),+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad($crate::config::input::Word::word(*self))
            }
        }
    };
}
pub(crate) use words;

/// The known word that `unknown` was most likely meant to be.
pub fn nearest<'a>(unknown: &str, known: &[&'a str]) -> &'a str {
    let unknown: String = unknown.chars().take(64).flat_map(char::to_lowercase).collect();
    let likeness = |word: &str| strsim::jaro_winkler(&unknown, &word.to_lowercase());
    known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_common_encoding_reads_alike() {
        let utf16 =
            |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
        let files: [Vec<u8>; 5] = [
            "\u{feff}a: é\r\nb: 2\r\n".into(),
            "a: é\n\u{feff}b: 2\r".into(),
            utf16("\u{feff}a: é\r\nb: 2\r\n", u16::to_le_bytes),
            utf16("\u{feff}a: é\nb: 2\n", u16::to_be_bytes),
            utf16("a: é\nb: 2\n", u16::to_le_bytes),
        ];
        for file in files {
            assert_eq!(decode(&file).unwrap(), "a: é\nb: 2\n");
        }
    }

    #[test]
    fn a_stray_byte_is_reported_with_its_line() {
        assert_eq!(decode(b"a: 1\nb: \xe9\n").unwrap_err().line, Some(2));
    }
}
