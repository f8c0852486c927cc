//! Showing other people's text without letting it act on a terminal or forge a log line.

use std::io::Write;

/// Escapes control characters and the marks that reorder text.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Escapes a file's text like [`printable`], but keeps its lines and tabs.
pub fn printable_lines(text: &str) -> String {
    let line = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t");
    text.lines().map(line).collect::<Vec<_>>().join("\n")
}

/// Formats a value for a message: in quotes, escaped, and cut short if it is long.
pub fn quoted(value: &str) -> String {
    match value.char_indices().nth(64) {
        Some((end, _)) => format!("{:?}…", &value[..end]),
        None => format!("{value:?}"),
    }
}

/// Formats a number with its noun, such as "1 core" or "2 cores".
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// Tells a command's user something on stderr, if that is still open.
pub fn warn(message: &str) {
    let _ = writeln!(std::io::stderr(), "temper: {}", printable(message));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_newlines_stay_text() {
        assert_eq!(printable("a\x1b[2J\nü\u{202e}"), r"a\u{1b}[2J\nü\u{202e}");
    }

    #[test]
    fn long_values_are_cut_between_characters() {
        assert_eq!(quoted(&"é".repeat(99)), format!("\"{}\"…", "é".repeat(64)));
    }
}
