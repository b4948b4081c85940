//! Checks one epilogue: its inputs, its statements and their axes.

use std::collections::HashSet;

use super::expression::{Binding, Evaluator, Functions, Halves, Scope};
use super::types;
use crate::common::error::hint;
use crate::ir::{Across, Along, Axes, Formula, Input, Node, Output, Reduction, Value};
use crate::lang::syntax::Report;
use crate::lang::syntax::ast::{self, Expression, Statement, Step, Word};

/// The most inputs, and the most outputs. Each takes room among a kernel's arguments.
const MAX_TENSORS: usize = 64;

/// The formula means nothing if a mistake was reported.
pub fn check<'a>(epilogue: &'a ast::Epilogue, functions: &Functions<'a>, report: &mut Report) -> Formula {
    let mut body = Body {
        evaluator: Evaluator::new(functions, report),
        functions,
        scope: Scope::default(),
        halves: HashSet::new(),
    };
    let inputs: Vec<_> = epilogue.inputs.iter().enumerate().map(|(index, input)| body.input(index, input)).collect();
    let mut outputs = Vec::new();
    for statement in &epilogue.body {
        match statement {
            Statement::Let { names, value } => body.bind(names, value),
            Statement::Out(output) => outputs.push(body.output(output, &inputs)),
            Statement::Broken(names) => {
                for name in names {
                    body.scope.used.insert(name);
                    body.scope.bindings.entry(name).or_insert(Binding::Value(None));
                }
            }
        }
    }

    let Body { evaluator: Evaluator { mut graph, report, .. }, scope, .. } = body;
    graph.current_line = 0;
    for ast::Input { name, .. } in
        epilogue.inputs.iter().skip(1).filter(|input| !scope.used.contains(&*input.name.text) && !functions.gave_up())
    {
        report.error(name.span.clone(), format!("the input `{}` is never used", name.text), "use it, or remove it");
    }
    let Word { text: name, span } = &epilogue.name;
    if inputs.is_empty() {
        let fix = "its first input is the GEMM's product, such as `acc[row, col]`";
        report.error(span.clone(), format!("`{name}` has no inputs"), fix);
    }
    if epilogue.body.iter().all(|statement| matches!(statement, Statement::Let { .. })) {
        report.error(span.clone(), format!("`{name}` has no outputs"), "add one, such as `out h[row, col] = ...`");
    }
    for (count, what) in [(inputs.len(), "inputs"), (outputs.len(), "outputs")] {
        if count > MAX_TENSORS {
            report.error(span.clone(), format!("`{name}` has {count} {what}; the limit is {MAX_TENSORS}"), "");
        }
    }
    Formula { name: name.clone(), inputs, outputs, graph }
}

struct Body<'a, 'r> {
    evaluator: Evaluator<'a, 'r>,
    functions: &'r Functions<'a>,
    scope: Scope<'a>,
    /// Those of the `2*col` inputs.
    halves: HashSet<Value>,
}

impl<'a> Body<'a, '_> {
    fn define(&mut self, name: &'a Word, binding: Binding) {
        if let Binding::Value(Some(halves)) = &binding {
            for (half, &value) in halves.iter().enumerate() {
                let suffix = if halves.len() == 2 { ["_0", "_1"][half] } else { "" };
                // A leaf keeps its own name, but half of a pair has none.
                let is_half = halves.len() == 1 && self.halves.contains(&value);
                if is_half || matches!(self.evaluator.graph[value], Node::Apply(..) | Node::Uniform(_)) {
                    self.evaluator.graph.suggest_name(value, &format!("{}{suffix}", name.text));
                }
            }
        }
        // A name from a broken statement may not have been a definition at all.
        if !matches!(self.scope.bindings.insert(&name.text, binding), None | Some(Binding::Value(None))) {
            let message = format!("`{}` is defined twice", name.text);
            self.evaluator.fail(&name.span, message, "a name is defined once; give this one another");
        }
    }

    fn axes(&mut self, words: &[Word]) -> Option<Axes> {
        let mut axes = Axes::default();
        for Word { text, span } in words {
            let (along, across) = (axes.along == Along::None, axes.across == Across::None);
            match text.as_str() {
                "row" if along && across => axes.along = Along::Row,
                "group" if along && across => axes.along = Along::Group,
                "col" if across => axes.across = Across::Col,
                "2*col" if across => axes.across = Across::Pair,
                "row" | "group" | "col" | "2*col" => {
                    let fix = "axes are at most one of `row` and `group`, then at most one of `col` and `2*col`";
                    self.evaluator.fail(span, format!("`{text}` cannot come here"), fix)?;
                }
                _ => {
                    let fix = hint(text, ["row", "group", "col", "2*col"]);
                    self.evaluator.fail(span, format!("unknown axis `{text}`"), fix)?;
                }
            }
        }
        Some(axes)
    }

    fn input(&mut self, index: usize, input: &'a ast::Input) -> Input {
        let (name, mut axes) = (&input.name.text, self.axes(&input.axes));
        if index == 0 && axes.is_some_and(|axes| !axes.is_element()) {
            let fix = format!("write `{name}[row, col]` or `{name}[row, 2*col]`");
            self.evaluator.fail(&input.name.span, "the first input is the product, which has rows and columns", fix);
            axes = None;
        }
        if let (0, Some((_, span))) = (index, &input.default) {
            self.evaluator.fail(span, "the product cannot be left out", "remove the default");
        }
        let graph = &mut self.evaluator.graph;
        let halves: Halves = axes.map(|axes| (0..axes.halves()).map(|half| graph.input(index, half, axes)).collect());
        self.halves.extend(halves.iter().filter(|halves| halves.len() == 2).flatten());
        self.define(&input.name, Binding::Value(halves));
        Input { name: name.clone(), axes: axes.unwrap_or_default(), default: input.default.as_ref().map(|d| d.0) }
    }

    fn bind(&mut self, names: &'a [Word], value: &'a Expression) {
        let halves = self.evaluator.evaluate(&value.steps, &mut self.scope);
        let parts: Vec<Halves> = match (names, halves) {
            ([_], halves) => vec![halves],
            ([_, _], Some(halves)) if halves.len() == 2 => halves.into_iter().map(|half| Some(vec![half])).collect(),
            ([_, _], Some(_)) => {
                let fix = "a pair comes from an input with `2*col`, or from `(a, b)`";
                vec![self.evaluator.fail(&value.span, "this is a single value, so it cannot be split", fix)]
            }
            ([_, _, third, ..], _) => vec![self.evaluator.fail(&third.span, "a pair splits into two names only", "")],
            _ => Vec::new(),
        };
        for (index, name) in names.iter().enumerate() {
            self.define(name, Binding::Value(parts.get(index).cloned().flatten()));
        }
    }

    fn output(&mut self, written: &'a ast::Output, inputs: &[Input]) -> Output {
        let ast::Output { name, axes, dtype, scale, value } = written;
        let (reduction, steps) = match value.steps.split_last() {
            Some(((Step::Call(function, 1), _), inner)) if !self.functions.defines(function) => {
                function.parse::<Reduction>().map_or((None, &*value.steps), |reduction| (Some(reduction), inner))
            }
            _ => (None, &*value.steps),
        };
        let axes = self.axes(axes);
        // Evaluating a scale counts as a use of its names, and reports those that are unknown.
        let scale = scale.as_ref().filter(|scale| self.evaluator.evaluate(&scale.steps, &mut self.scope).is_some());
        let halves = self.evaluator.evaluate(steps, &mut self.scope);
        let text = &name.text;
        // A faulty right side with a call in it, such as `mean(x)` or `sum(x) / 2`, has been told what to write.
        let may_mean_one = halves.is_none() && steps.iter().any(|(step, _)| matches!(step, Step::Call(..)));
        let unreduced = axes.filter(|axes| reduction.is_none() && !axes.is_element() && !may_mean_one);
        if let Some(axes) = unreduced {
            self.evaluator.fail(
                &name.span,
                format!("`{text}{axes}` has no element for each row and column, so it must be a reduction"),
                format!("write `{text}[row, col]`, or put the right side in `sum(...)` or `amax(...)`"),
            );
        }
        let values = axes.filter(|_| unreduced.is_none()).zip(halves).and_then(|(axes, halves)| {
            match (reduction, axes.halves(), halves.len()) {
                (Some(reduction), 1, 2) => Some(vec![self.evaluator.graph.apply(reduction.op(), &halves)]),
                (None, 1, 2) => self.evaluator.fail(
                    &value.span,
                    format!("this is a pair, but `{text}` has one value a column"),
                    format!("split it with `let a, b = ...`, or write `{text}[row, 2*col]`"),
                ),
                (_, 2, 1) => self.evaluator.fail(
                    &value.span,
                    format!("this is a single value, but `{text}` has two a column"),
                    "build a pair with `(a, b)`, or write `col` for `2*col`",
                ),
                _ => Some(halves),
            }
        });
        self.define(name, if reduction.is_some() { Binding::Reduced } else { Binding::Value(values.clone()) });
        let mut output = Output::new(text.clone(), axes.unwrap_or_default(), reduction, values.unwrap_or_default());
        if let Some(dtype) = dtype {
            types::mark(&mut output, dtype, scale, inputs, &mut self.evaluator);
        }
        output
    }
}
