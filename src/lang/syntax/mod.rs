//! Text to syntax. Parsing never stops at a mistake: it reports it and reads on.

pub mod ast;
mod expression;
mod layout;
mod mistakes;
mod parse;
mod report;

pub use layout::{decode, plain_lines};
pub use parse::{parse, parse_lines};
pub use report::Report;

#[derive(pest_derive::Parser)]
#[grammar = "../grammar/grouptile.pest"]
struct Grammar;

type Pair<'a> = pest::iterators::Pair<'a, Rule>;

fn span_of(pair: &Pair) -> ast::Span {
    pair.as_span().start()..pair.as_span().start() + pair.as_str().trim_end().len()
}

fn word(pair: &Pair) -> ast::Word {
    ast::Word { text: pair.as_str().trim_end().to_owned(), span: span_of(pair) }
}

/// The value of a `number`. Every spelling that the grammar allows parses; one that is too large is infinite.
fn number(text: &str) -> f64 {
    text.replace('_', "").parse().unwrap_or(f64::NAN)
}
