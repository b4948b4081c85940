//! Says what is wrong with text that does not parse.

use pest::Parser;
use pest::error::{ErrorVariant, InputLocation};

use super::{Grammar, Pair, Report, Rule};
use crate::common::error::nearest;

/// Habits from other languages and from word processors, each with its fix. Longer spellings come first.
const SLIPS: &[(&[&str], &str)] = &[
    (&["//"], "comments start with `#`; to divide and round down, write `floor(a / b)`"),
    (&["/*"], "comments start with `#`"),
    (&["^"], "write a power as `**`"),
    (&["&&", "&"], "write `and`"),
    (&["||", "|"], "write `or`"),
    (&["!", "~"], "write `not`"),
    (&["%"], "write a remainder as `a - b * floor(a / b)`"),
    (&["if", "?"], "write `where(condition, a, b)`"),
    (&["\u{2212}", "\u{2013}", "\u{2014}", "\u{2010}", "\u{2011}"], "write the ASCII minus, `-`"),
    (&["×", "·", "⋅", "∗"], "write `*`"),
    (&["²"], "write `** 2`"),
    (&["≤"], "write `<=`"),
    (&["≥"], "write `>=`"),
    (&["≠"], "write `!=`"),
    (&["\"", "'", "“", "”", "‘", "’"], "the language has no strings; remove the quotes"),
    (&["."], "functions have no module and are not methods: write `tanh(x)`, not `torch.tanh(x)` or `x.tanh()`"),
    (&["\\"], "to continue a statement on the next line, put brackets round the expression"),
    (&["return"], "write `out h[row, col] = ...`"),
    (&["def"], "write `fn name(a, b) = expression`"),
];

const KEYWORDS: [&str; 8] = ["epilogue", "schedule", "fn", "let", "out", "and", "or", "not"];

/// Reports why `bad` is not a `rule`, and returns the names in it.
pub fn explain(bad: &Pair, rule: Rule, report: &mut Report) -> Vec<String> {
    let (text, start) = (bad.as_str().trim_end(), bad.as_span().start());
    match Grammar::parse(rule, text) {
        Err(error) => describe(text, start, &error, report),
        Ok(_) => report.error(start..start + text.len(), "this does not belong here", "is there a `}` too many?"),
    }
    text.split(|c| !is_letter(c)).filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

/// Reports the parser's `error` in `text`, which starts at byte `start` of the source.
pub fn describe(text: &str, start: usize, error: &pest::error::Error<Rule>, report: &mut Report) {
    let (InputLocation::Pos(stop) | InputLocation::Span((stop, _))) = error.location;
    let expected = match &error.variant {
        ErrorVariant::ParsingError { positives, .. } => positives.as_slice(),
        ErrorVariant::CustomError { message } => return report.error(start..start, message, ""),
    };
    let mut at = text.len() - text[stop..].trim_start().len();
    // The first `/` of `//` and `/*` reads as a division.
    if text[..at].ends_with('/') && text[at..].starts_with(['/', '*']) {
        at -= 1;
    }
    let found = token(&text[at..]);
    let slip = SLIPS.iter().find_map(|(spellings, fix)| {
        let matches = |s: &&&str| {
            found.eq_ignore_ascii_case(s) || !s.starts_with(char::is_alphabetic) && text[at..].starts_with(**s)
        };
        Some((*spellings.iter().find(matches)?, *fix))
    });
    let mut error = |at: usize, length: usize, message: String, fix: &str| {
        report.error(start + at..start + at + length, message, fix);
    };
    let wanted = wanted(expected, at);
    if let Some((spelling, fix)) = slip {
        error(at, spelling.len(), format!("`{}` is not part of the language", &text[at..at + spelling.len()]), fix);
    } else if found == "\u{1b}" {
        error(
            at,
            1,
            "a terminal's colour code is not part of the language".to_owned(),
            "save the text without colours",
        );
    } else if let Some(open) = unclosed(text).filter(|_| matches!(found, "" | "{")) {
        error(open, 1, format!("this `{}` is never closed", &text[open..=open]), "");
    } else if found.is_empty() {
        let fix = "a statement ends with its line, unless a bracket is open";
        error(at, 0, format!("expected {wanted}, but the statement ends here"), fix);
    } else {
        // `NOT x` goes wrong only at the `x`.
        let before =
            text[..at].trim_end().rsplit(|c| !is_letter(c)).next().filter(|&word| miscased(word) == Some("not"));
        let fix = match miscased(found).or(before.and_then(miscased)) {
            Some(keyword) => format!("keywords are in lower case: write `{keyword}`"),
            None => fix(found, at, &text[at + found.len()..], expected),
        };
        error(at, found.len(), format!("expected {wanted}, found `{}`", found.escape_debug()), &fix);
    }
}

/// The keyword that `word` is but for its capitals.
fn miscased(word: &str) -> Option<&'static str> {
    KEYWORDS.into_iter().find(|keyword| word != *keyword && word.eq_ignore_ascii_case(keyword))
}

fn fix(found: &str, at: usize, after: &str, expected: &[Rule]) -> String {
    if at > 0 {
        return match found {
            _ if KEYWORDS[..5].contains(&found) && !expected.contains(&Rule::EOI) => {
                format!("`{found}` is a keyword, and cannot be a name")
            }
            "let" | "out" => "put each statement on its own line, or end it with `;`".to_owned(),
            _ if expected.contains(&Rule::times) => "write a line like `tile 128 x 128` or `claim dynamic`".to_owned(),
            "=" if expected.contains(&Rule::infix) => "to compare, write `==`".to_owned(),
            "[" if expected.contains(&Rule::infix) => "use a name without its axes".to_owned(),
            _ if expected.contains(&Rule::infix) && found.starts_with(|c| is_letter(c) || c == '(') => {
                "is an operator missing? A product needs its `*`".to_owned()
            }
            _ => String::new(),
        };
    }
    let in_block = expected.contains(&Rule::only_statement);
    match (found, after.trim_start().chars().next()) {
        ("fn", _) if in_block => "define functions outside the epilogue".to_owned(),
        ("let" | "out", _) => "statements belong inside `epilogue name(acc[row, col]) { ... }`".to_owned(),
        ("+" | "-" | "*" | "/", _) => "to continue the line above, put brackets round the expression".to_owned(),
        (_, Some('=' | ',')) if in_block => format!("write `let {found}`"),
        (_, Some('[')) if in_block => format!("write `out {found}`"),
        _ => nearest(found, KEYWORDS).map(|keyword| format!("did you mean `{keyword}`?")).unwrap_or_default(),
    }
}

/// What could have come at byte `at`, in words.
fn wanted(expected: &[Rule], at: usize) -> String {
    let has = |rule| expected.contains(&rule);
    let starts_value = has(Rule::expression) || has(Rule::prefix);
    let mut words: Vec<&str> = Vec::new();
    for rule in expected {
        let word = match rule {
            Rule::only_statement => "`let` or `out`",
            Rule::only_item => "`epilogue`, `schedule` or `fn`",
            Rule::only_line => "a line such as `tile 128 x 128`",
            Rule::close => "`)`",
            _ if starts_value => "a value",
            Rule::open if has(Rule::infix) || has(Rule::equals) => continue,
            Rule::infix => "an operator",
            Rule::name | Rule::input => "a name",
            Rule::number | Rule::default => "a number",
            Rule::axis => "an axis",
            Rule::open => "`(`",
            Rule::open_square | Rule::axes => "`[`",
            Rule::close_square => "`]`",
            Rule::open_brace => "`{`",
            Rule::comma => "`,`",
            Rule::colon => "`:`",
            Rule::equals => "`=`",
            Rule::EOI if at > 0 => "the end of the line",
            _ => continue,
        };
        if !words.contains(&word) {
            words.push(word);
        }
    }
    match words.split_last() {
        None => "something else".to_owned(),
        Some((only, [])) => (*only).to_owned(),
        Some((last, rest)) => format!("{} or {last}", rest.join(", ")),
    }
}

fn is_letter(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// The word, or else the single character, that `text` starts with.
fn token(text: &str) -> &str {
    let word = text.find(|c| !is_letter(c)).unwrap_or(text.len());
    &text[..word.max(text.chars().next().map_or(0, char::len_utf8))]
}

/// The position of the innermost bracket that `text` leaves open.
fn unclosed(text: &str) -> Option<usize> {
    let mut open = Vec::new();
    for (at, c) in text.char_indices() {
        match c {
            '(' | '[' => open.push(at),
            ')' | ']' => drop(open.pop()),
            _ => {}
        }
    }
    open.pop()
}
