//! From a file's bytes to the text that the grammar reads.

use super::Report;

/// How deep brackets may nest. The parser recurses on them.
const MAX_NESTING: usize = 64;

/// The most characters in a name or a number. A name is repeated wherever a derived text uses it.
const MAX_WORD: usize = 256;

/// Reads UTF-8, or UTF-16 with a byte-order mark. `None` if the bytes are neither.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok().filter(|_| odd.is_empty())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec()).ok(),
    }
}

/// The text without a byte-order mark, and with `\n` for every kind of line ending.
pub fn plain_lines(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

/// Turns comments, odd spaces and the line breaks inside brackets into plain spaces. No byte moves, so a span of
/// the result is a span of the source. `None` if the text is past a limit.
pub fn flatten(report: &mut Report) -> Option<String> {
    let mut flat = String::with_capacity(report.text().len());
    let mut depth = 0usize;
    let (mut too_deep, mut was_continued) = (None, false);
    for line in report.text().split('\n') {
        // A bracket that was left open ends here, so that it spoils one statement and not the whole file.
        if starts_statement(line) {
            depth = 0;
        }
        // A backslash is a mistake, but reading on as it asks keeps it to one.
        if depth > 0 || was_continued && !starts_statement(line) {
            flat.pop();
            flat.push(' ');
        }
        let (start, end) = (flat.len(), flat.len() + line.len());
        for c in line.chars().take_while(|&c| c != '#') {
            match c {
                '(' | '[' => depth += 1,
                ')' | ']' => depth = depth.saturating_sub(1),
                '{' | '}' => depth = 0,
                _ => {}
            }
            if depth > MAX_NESTING {
                too_deep.get_or_insert(flat.len());
            }
            if c.is_whitespace() || matches!(c, '\u{200b}' | '\u{feff}') {
                flat.extend(std::iter::repeat_n(' ', c.len_utf8()));
            } else {
                flat.push(c);
            }
        }
        was_continued = flat[start..].trim_end().ends_with('\\');
        flat.extend(std::iter::repeat_n(' ', end - flat.len()));
        flat.push('\n');
    }
    flat.pop();
    if let Some(at) = too_deep {
        report.error(
            at..at + 1,
            format!("brackets nest more than {MAX_NESTING} deep"),
            "name the inner part with `let`",
        );
        return None;
    }
    if let Some(at) = long_word(&flat) {
        report.error(at..at, format!("this word is longer than the limit of {MAX_WORD} characters"), "");
        return None;
    }
    Some(flat)
}

/// Where the first word starts that is too long.
fn long_word(flat: &str) -> Option<usize> {
    let (mut start, mut length) = (0, 0);
    flat.char_indices().find_map(|(at, c)| {
        let ends_word = c.is_ascii() && !c.is_ascii_alphanumeric() && c != '_';
        (start, length) = if ends_word { (at + 1, 0) } else { (start, length + 1) };
        (length > MAX_WORD).then_some(start)
    })
}

fn starts_statement(line: &str) -> bool {
    let first = line.split_whitespace().next().unwrap_or_default();
    matches!(first, "let" | "out" | "fn" | "epilogue" | "schedule") || first.starts_with('}')
}
