//! From a file's bytes to the text that the grammar reads.

use super::Report;

/// How deep brackets may nest. The parser recurses on them.
const MAX_NESTING: usize = 64;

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

/// Turns comments, odd spaces and the line breaks inside brackets into plain spaces. No byte moves, so a span of
/// the result is a span of the source. `None` if the text nests too deeply to be parsed.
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
    Some(flat)
}

fn starts_statement(line: &str) -> bool {
    let first = line.split_whitespace().next().unwrap_or_default();
    matches!(first, "let" | "out" | "fn" | "epilogue" | "schedule") || first.starts_with('}')
}
