//! Syntax to IR: resolves names, expands functions and pairs, and finds every mistake that parsing did not.

mod epilogue;
mod expression;
mod schedule;
mod types;

use std::collections::HashSet;

use crate::common::schedule::ScheduleOptions;
use crate::ir::Formula;
use crate::lang::syntax::ast::Word;
use crate::lang::syntax::{self, Report};
use crate::{Result, Schedule};

/// The longest text that is read, in bytes.
pub const MAX_TEXT: usize = 1 << 20;

/// Parses and checks a file, and gives each epilogue with its schedule. `origin` names the file in messages.
pub fn file(text: &str, origin: &str) -> Result<Vec<(Formula, Schedule)>> {
    let mut report = open(text, origin)?;
    let file = syntax::parse(&mut report);
    unique(file.functions.iter().map(|function| &function.name), "function", &mut report);
    unique(file.epilogues.iter().map(|epilogue| &epilogue.name), "epilogue", &mut report);
    for function in &file.functions {
        unique(&function.parameters, "parameter", &mut report);
    }
    let functions = expression::Functions::new(&file);
    functions.check(&mut report);

    let names: Vec<_> = file.epilogues.iter().map(|epilogue| epilogue.name.text.as_str()).collect();
    let schedules = schedule::blocks(&file, &names, &mut report);
    let formulas: Vec<_> = file.epilogues.iter().map(|item| epilogue::check(item, &functions, &mut report)).collect();
    let checked = report.finish(formulas.into_iter().zip(schedules).collect::<Vec<_>>())?;
    if checked.is_empty() {
        let example = "epilogue square(acc[row, col]) { out h[row, col] = acc ** 2 }";
        crate::common::error::refuse!(Source, "error: {origin} holds no epilogue; the shortest looks like `{example}`");
    }
    Ok(checked)
}

/// Checks the `schedule` option of a call to `epilogue`: blocks as in a file, or the bare lines of one.
pub fn schedule_option(text: &str, epilogue: &str) -> Result<Schedule> {
    let mut report = open(text, "schedule")?;
    let has_blocks = text.lines().any(|line| line.split('#').next().is_some_and(|code| code.contains('{')));
    let schedule = if has_blocks {
        let file = syntax::parse(&mut report);
        for name in file.functions.iter().map(|item| &item.name).chain(file.epilogues.iter().map(|item| &item.name)) {
            report.error(name.span.clone(), "only `schedule` blocks belong here", "");
        }
        schedule::blocks(&file, &[epilogue], &mut report).remove(0)
    } else {
        let lines = syntax::parse_lines(&mut report);
        schedule::lines(&lines, &mut report).into()
    };
    report.finish(schedule)
}

impl ScheduleOptions {
    /// Checks bare lines, such as those that `Display` gives.
    pub fn parse(text: &str) -> Result<Self> {
        let mut report = open(text, "schedule")?;
        let lines = schedule::lines(&syntax::parse_lines(&mut report), &mut report);
        report.finish(lines)
    }
}

fn open(text: &str, origin: &str) -> Result<Report> {
    if text.len() > MAX_TEXT {
        crate::common::error::refuse!(Source, "error: {origin} is longer than the limit of {MAX_TEXT} bytes");
    }
    Ok(Report::new(text, origin))
}

fn unique<'a>(names: impl IntoIterator<Item = &'a Word>, what: &str, report: &mut Report) {
    let mut seen = HashSet::new();
    for name in names.into_iter().filter(|name| !seen.insert(&name.text)) {
        report.error(name.span.clone(), format!("the {what} `{}` is defined twice", name.text), "rename one of them");
    }
}
