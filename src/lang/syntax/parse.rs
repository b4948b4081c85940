//! Builds the syntax tree from the grammar's pairs.

use pest::Parser;

use super::ast::{Epilogue, File, Function, Input, Line, Output, Schedule, Statement, Word};
use super::expression::expression;
use super::{Grammar, Pair, Report, Rule, layout, mistakes, number, span_of, word};

/// Parses the report's text as a file.
pub fn parse(report: &mut Report) -> File {
    let mut file = File::default();
    for_each_item(report, Rule::file, |item, report| match item.as_rule() {
        Rule::function => file.functions.push(Function {
            name: word(&only(&item, Rule::name)),
            parameters: all(&item, Rule::name).skip(1).map(|name| word(&name)).collect(),
            body: expression(only(&item, Rule::expression)),
        }),
        Rule::epilogue => {
            let body = item.clone().into_inner().filter_map(|pair| statement(pair, report)).collect();
            if let Some(signature) = header(&item, Rule::signature, &mut file.broken, report) {
                let inputs = all(&signature, Rule::input).map(|pair| input(&pair, report)).collect();
                file.epilogues.push(Epilogue { name: word(&only(&signature, Rule::name)), inputs, body });
            }
        }
        Rule::schedule => {
            let lines = item.clone().into_inner().filter_map(|pair| line(pair, report)).collect();
            if let Some(target) = header(&item, Rule::target, &mut file.broken, report) {
                let kernel = all(&target, Rule::name).nth(1).map(|name| word(&name));
                file.schedules.push(Schedule { epilogue: word(&only(&target, Rule::name)), kernel, lines });
            }
        }
        Rule::bad_item => file.broken.extend(mistakes::explain(&item, Rule::only_item, report)),
        _ => {}
    });
    file
}

/// Parses the report's text as the lines of a schedule, with no block round them.
pub fn parse_lines(report: &mut Report) -> Vec<Line> {
    let mut lines = Vec::new();
    for_each_item(report, Rule::bare_lines, |pair, report| lines.extend(line(pair, report)));
    lines
}

fn for_each_item(report: &mut Report, rule: Rule, mut visit: impl FnMut(Pair, &mut Report)) {
    let Some(flat) = layout::flatten(report) else { return };
    match Grammar::parse(rule, &flat) {
        Ok(root) => root.flat_map(Pair::into_inner).for_each(|item| visit(item, report)),
        Err(error) => mistakes::describe(&flat, 0, &error, report),
    }
}

/// The head of a block, unless it did not parse.
fn header<'a>(block: &Pair<'a>, rule: Rule, broken: &mut Vec<String>, report: &mut Report) -> Option<Pair<'a>> {
    for bad in all(block, Rule::bad_header) {
        broken.extend(mistakes::explain(&bad, Rule::only_item, report));
    }
    let header = all(block, rule).next()?;
    if all(block, Rule::close_brace).next().is_none() {
        report.error(span_of(&only(&header, Rule::open_brace)), "this `{` is never closed", "end the block with `}`");
    }
    Some(header)
}

fn input(pair: &Pair, report: &mut Report) -> Input {
    let default = all(pair, Rule::default).next().map(|default| {
        let sign = if all(&default, Rule::minus).next().is_some() { -1.0 } else { 1.0 };
        let size = match all(&default, Rule::name).next().map(|name| name.as_str()) {
            None => number(only(&default, Rule::number).as_str()),
            Some("inf") => f64::INFINITY,
            Some("pi") => std::f64::consts::PI,
            Some(_) => {
                report.error(span_of(&default), "a default must be a number", "write one such as `0`, `-1` or `inf`");
                0.0
            }
        };
        (sign * size, span_of(&default))
    });
    Input { name: word(&only(pair, Rule::name)), axes: axes(pair), default }
}

fn axes(owner: &Pair) -> Vec<Word> {
    let axes = all(owner, Rule::axes).flat_map(|axes| all(&axes, Rule::axis));
    axes.map(|axis| Word { text: axis.as_str().replace(' ', ""), span: span_of(&axis) }).collect()
}

fn statement(pair: Pair, report: &mut Report) -> Option<Statement> {
    let names = || all(&pair, Rule::name).map(|name| word(&name));
    let value = || expression(only(&pair, Rule::expression));
    match pair.as_rule() {
        Rule::binding => Some(Statement::Let { names: names().collect(), value: value() }),
        Rule::output => {
            let scale = all(&pair, Rule::scale).next().map(|scale| expression(only(&scale, Rule::expression)));
            let (name, dtype) = (names().next()?, names().nth(1));
            Some(Statement::Out(Output { name, axes: axes(&pair), dtype, scale, value: value() }))
        }
        Rule::bad_statement => Some(Statement::Broken(mistakes::explain(&pair, Rule::only_statement, report))),
        _ => None,
    }
}

fn line(pair: Pair, report: &mut Report) -> Option<Line> {
    if pair.as_rule() == Rule::bad_line {
        mistakes::explain(&pair, Rule::only_line, report);
    }
    let span = (pair.as_rule() == Rule::line).then(|| span_of(&pair))?;
    let mut words =
        pair.into_inner().filter(|inner| inner.as_rule() != Rule::comma).map(|inner| match inner.as_rule() {
            Rule::times => Word { text: "x".to_owned(), span: span_of(&inner) },
            _ => word(&inner),
        });
    Some(Line { keyword: words.next()?, words: words.collect(), span })
}

fn all<'a>(parent: &Pair<'a>, rule: Rule) -> impl Iterator<Item = Pair<'a>> + use<'a> {
    parent.clone().into_inner().filter(move |pair| pair.as_rule() == rule)
}

/// The first child of a kind that the grammar demands.
fn only<'a>(parent: &Pair<'a>, rule: Rule) -> Pair<'a> {
    all(parent, rule).next().expect("the grammar demands it")
}
