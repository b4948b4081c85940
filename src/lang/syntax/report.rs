//! Collects the mistakes in one source text, and renders them with carets.

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use super::ast::Span;
use super::plain_lines;
use crate::{Error, Result};

/// More than this many are counted but not shown.
const MAX_SHOWN: usize = 20;

/// After this many, no more time is spent on looking for a name that was meant: each search reads every name.
const MAX_SEARCHES: usize = 64;

struct Mistake {
    span: Span,
    message: String,
    fix: String,
}

/// A source text and what has been found wrong with it.
pub struct Report {
    origin: String,
    text: String,
    line_starts: Vec<usize>,
    mistakes: Vec<Mistake>,
}

impl Report {
    /// `origin` is what messages call the text, usually its path.
    pub fn new(text: &str, origin: &str) -> Self {
        let text = plain_lines(text);
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Self { origin: origin.to_owned(), text, line_starts, mistakes: Vec::new() }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The line on which a span starts, counted from 1.
    pub fn line_of(&self, span: &Span) -> u32 {
        self.line_starts.partition_point(|&start| start <= span.start) as u32
    }

    /// Whether a fix is still worth a search.
    pub fn wants_hints(&self) -> bool {
        self.mistakes.len() < MAX_SEARCHES
    }

    /// Records a mistake. `fix` may be empty.
    pub fn error(&mut self, span: Span, message: impl Into<String>, fix: impl Into<String>) {
        self.mistakes.push(Mistake { span, message: message.into(), fix: fix.into() });
    }

    /// Gives `value` if nothing was wrong, and otherwise every mistake, in the order of the text.
    pub fn finish<T>(mut self, value: T) -> Result<T> {
        if self.mistakes.is_empty() {
            return Ok(value);
        }
        // A mistake in a function's body is met again at each call.
        self.mistakes.sort_by_key(|mistake| mistake.span.start);
        self.mistakes.dedup_by(|a, b| a.span == b.span && a.message == b.message);
        let mut rendered: Vec<_> = self.mistakes.iter().take(MAX_SHOWN).map(|mistake| self.render(mistake)).collect();
        if self.mistakes.len() > MAX_SHOWN {
            rendered.push(format!("and {} more errors", self.mistakes.len() - MAX_SHOWN));
        }
        Err(Error::Source(rendered.join("\n\n")))
    }

    fn render(&self, mistake: &Mistake) -> String {
        let caret = AnnotationKind::Primary.span(mistake.span.clone());
        let snippet = Snippet::source(&self.text).path(&self.origin).annotation(caret);
        let mut group = Level::ERROR.primary_title(&mistake.message).element(snippet);
        if !mistake.fix.is_empty() {
            group = group.element(Level::HELP.message(&mistake.fix));
        }
        Renderer::plain().render(&[group])
    }
}
