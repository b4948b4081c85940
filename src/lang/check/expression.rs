//! Evaluates expressions into a graph, expanding calls and splitting pairs on the way.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use crate::common::error::nearest;
use crate::ir::{Axes, Graph, Op, Reduction, Value};
use crate::lang::syntax::ast::{File, Function, Span, Step};
use crate::lang::syntax::{self, Report};

/// The most steps that a file's epilogues may take together, once their functions are expanded.
const MAX_STEPS: usize = 200_000;
const MAX_CALL_DEPTH: usize = 64;
const CONSTANTS: [&str; 3] = ["pi", "inf", "cols"];

/// The one function that is no operation on its arguments.
const UNIFORM: &str = "uniform";
const DRAWS: &str = "`uniform()` draws a number in [0, 1)";
const NORMAL: &str = "for a normal one, write `sqrt(-2 * log1p(-uniform())) * cos(2 * pi * uniform())`";

/// What to say for other libraries' functions, whose nearest name here would mislead.
const ALIASES: &[(&str, &str)] = &[
    ("not", "keywords are in lower case: write `not`"),
    ("maximum", "write `max`"),
    ("minimum", "write `min`"),
    ("clip", "write `clamp`"),
    ("swish", "write `silu`"),
    ("ln", "write `log`"),
    ("pow", "write `a ** b`"),
    ("square", "write `x ** 2`"),
    ("mean", "for the mean of a row, write `row_mean(x)`"),
    ("var", "write `row_mean((x - row_mean(x)) ** 2)`"),
    ("row_var", "write `row_mean((x - row_mean(x)) ** 2)`"),
    ("log10", "write `log(x) / log(10)`"),
    ("to_fp8", "write `to_e4m3` or `to_e5m2`"),
    ("to_fp4", "write `to_e2m1`"),
    ("row_min", "write `-row_max(-x)`"),
    ("normalize", "write `x * rsqrt(row_sum(x ** 2) + eps)`"),
    ("rand", DRAWS),
    ("rand_like", DRAWS),
    ("random", DRAWS),
    ("bernoulli", "write `uniform() < p`"),
    ("randn", NORMAL),
    ("normal", NORMAL),
];

static PRELUDE: LazyLock<File> =
    LazyLock::new(|| syntax::parse(&mut Report::new(include_str!("../../../grammar/prelude.gt"), "prelude")));

/// A single value, or the two of a pair. `None` stands for something whose mistake is already reported.
pub type Halves = Option<Vec<Value>>;

pub enum Binding {
    Value(Halves),
    /// An output that is a reduction, which has no value at a single element.
    Reduced,
}

/// The names of values, and which of them have been used.
#[derive(Default)]
pub struct Scope<'a> {
    pub bindings: HashMap<&'a str, Binding>,
    pub used: HashSet<&'a str>,
    /// The prelude's functions call each other, whatever the file hides.
    in_prelude: bool,
}

/// The functions that a file defines.
pub struct Functions<'a> {
    file: &'a File,
    by_name: HashMap<&'a str, &'a Function>,
    /// The names in definitions that did not parse.
    broken: HashSet<&'a str>,
    /// The steps taken so far.
    steps: Cell<usize>,
}

impl<'a> Functions<'a> {
    pub fn new(file: &'a File) -> Self {
        let by_name = file.functions.iter().map(|function| (function.name.text.as_str(), function)).collect();
        Self { file, by_name, broken: file.broken.iter().map(String::as_str).collect(), steps: Cell::new(0) }
    }

    pub fn defines(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// Whether the limit on steps was passed, so that some of the file was not read.
    pub fn gave_up(&self) -> bool {
        self.steps.get() > MAX_STEPS
    }

    /// Expands each function once, so that a mistake in one is found even if nothing calls it.
    pub fn check(&self, report: &mut Report) {
        let mut evaluator = Evaluator::new(self, report);
        let argument = Some(vec![evaluator.graph.input(0, 0, Axes::ROW)]);
        for function in &self.file.functions {
            evaluator.expand(function, false, vec![argument.clone(); function.parameters.len()], &function.name.span);
        }
        // The epilogues start afresh, unless the limit has been reported already.
        if !self.gave_up() {
            self.steps.set(0);
        }
    }
}

pub struct Evaluator<'a, 'r> {
    pub graph: Graph,
    pub report: &'r mut Report,
    functions: &'r Functions<'a>,
    calls: Vec<&'a Function>,
    /// The `uniform()`s so far. One in a function counts at each call.
    draws: u32,
}

impl<'a, 'r> Evaluator<'a, 'r> {
    pub fn new(functions: &'r Functions<'a>, report: &'r mut Report) -> Self {
        Self { graph: Graph::default(), report, functions, calls: Vec::new(), draws: 0 }
    }

    pub fn evaluate(&mut self, steps: &'a [(Step, Span)], scope: &mut Scope<'a>) -> Halves {
        let mut stack: Vec<Halves> = Vec::new();
        for (step, span) in steps {
            self.count_step(span, scope)?;
            if !scope.in_prelude {
                self.graph.current_line = self.report.line_of(span);
            }
            let mut pop = |count: usize| stack.split_off(stack.len() - count);
            let result = match step {
                Step::Number(number) => Some(vec![self.graph.constant(*number)]),
                Step::Name(name) => self.look_up(name, span, scope),
                Step::Operator(op) => self.apply(*op, &pop(op.arity())),
                Step::Chain(tests) => {
                    let operands = pop(tests.len() + 1);
                    let links: Vec<_> =
                        tests.iter().zip(operands.windows(2)).map(|(&op, ab)| self.apply(op, ab)).collect();
                    links.into_iter().reduce(|a, b| self.apply(Op::And, &[a, b])).flatten()
                }
                Step::Call(name, count) => self.call(name, pop(*count), span, scope),
                Step::Tuple(count) => self.pair(pop(*count), span),
            };
            stack.push(result);
        }
        stack.pop().flatten()
    }

    /// Fails once the limit is passed. One report is enough, so every later step fails without one.
    fn count_step(&mut self, span: &Span, scope: &Scope) -> Option<()> {
        let steps = self.functions.steps.get() + 1;
        // The prelude's spans are not in this file, so the report waits for a step that is.
        if scope.in_prelude {
            self.functions.steps.set(steps.min(MAX_STEPS));
            return Some(());
        }
        self.functions.steps.set(steps);
        if steps == MAX_STEPS + 1 {
            let message = format!("with its calls expanded, the file is past the limit of {MAX_STEPS} operations here");
            self.fail(span, message, "name a repeated part with `let`, or split the file");
        }
        (steps <= MAX_STEPS).then_some(())
    }

    pub fn fail(&mut self, span: &Span, message: impl Into<String>, fix: impl Into<String>) -> Halves {
        self.report.error(span.clone(), message, fix);
        None
    }

    /// Applies `op` to each half. A single value beside a pair serves both.
    fn apply(&mut self, op: Op, operands: &[Halves]) -> Halves {
        let operands: Vec<_> = operands.iter().map(Option::as_ref).collect::<Option<_>>()?;
        let halves = operands.iter().map(|halves| halves.len()).max()?;
        let half = |half: usize| operands.iter().map(|halves| halves[half % halves.len()]).collect::<Vec<_>>();
        Some((0..halves).map(|index| self.graph.apply(op, &half(index))).collect())
    }

    fn pair(&mut self, parts: Vec<Halves>, span: &Span) -> Halves {
        if parts.len() != 2 {
            return self.fail(span, format!("a pair has two values, but this has {}", parts.len()), "");
        }
        match parts.into_iter().collect::<Option<Vec<_>>>()?.concat() {
            halves if halves.len() == 2 => Some(halves),
            _ => self.fail(span, "a pair cannot hold another pair", "split the inner one first, with `let a, b = ...`"),
        }
    }

    fn look_up(&mut self, name: &'a str, span: &Span, scope: &mut Scope<'a>) -> Halves {
        scope.used.insert(name);
        match (scope.bindings.get(name), name) {
            (Some(Binding::Value(halves)), _) => halves.clone(),
            (Some(Binding::Reduced), _) => self.fail(
                span,
                format!("`{name}` is a reduction, which is not known until every element is done"),
                format!("over a row, use `row_sum` or `row_max`; otherwise pass `{name}` to a second epilogue"),
            ),
            (None, "pi") => Some(vec![self.graph.constant(std::f64::consts::PI)]),
            (None, "inf") => Some(vec![self.graph.constant(f64::INFINITY)]),
            (None, "cols") => Some(vec![self.graph.cols()]),
            (None, _) => {
                let fix = if !self.report.wants_hints() {
                    String::new()
                } else if self.function_names().any(|function| function == name) {
                    format!("`{name}` is a function: call it as `{name}(...)`")
                } else if let Some(near) = nearest(name, scope.bindings.keys().copied().chain(CONSTANTS)) {
                    scope.used.insert(near);
                    format!("did you mean `{near}`?")
                } else if self.calls.is_empty() {
                    "add it to the epilogue's inputs, or define it above with `let`".to_owned()
                } else {
                    "a function sees only its parameters; pass it as one".to_owned()
                };
                self.fail(span, format!("unknown name `{name}`"), fix)
            }
        }
    }

    fn function_names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let written = self.functions.file.functions.iter().chain(&PRELUDE.functions);
        let primitives = Op::functions().map(|op| -> &str { op.spelling() }).chain([UNIFORM]);
        written.map(|function| function.name.text.as_str()).chain(primitives)
    }

    fn call(&mut self, name: &str, arguments: Vec<Halves>, span: &Span, scope: &Scope) -> Halves {
        let users = self.functions.by_name.get(name).copied().filter(|_| !scope.in_prelude);
        let written = users.or_else(|| {
            let named = PRELUDE.functions.iter().filter(|function| function.name.text == name);
            named.min_by_key(|function| function.parameters.len().abs_diff(arguments.len()))
        });
        let primitive = Op::functions().find(|op| op.spelling() == name);
        let arity = written.map(|function| function.parameters.len()).or(primitive.map(Op::arity));
        let Some(arity) = arity.or((name == UNIFORM).then_some(0)) else {
            // A statement that did not parse may have been meant to define it.
            if let Some(Binding::Value(None)) = scope.bindings.get(name) {
                return None;
            }
            return self.unknown_function(name, span);
        };
        if arguments.len() != arity {
            let fix = match name {
                "clamp" if users.is_none() => "for one bound only, pass `-inf` or `inf` as the other",
                "max" if users.is_none() && arguments.len() == 1 => "the largest of a row is `row_max`",
                UNIFORM if users.is_none() => "for another range, write `low + (high - low) * uniform()`",
                _ => "",
            };
            let plural = if arity == 1 { "" } else { "s" };
            return self.fail(span, format!("`{name}` takes {arity} argument{plural}, not {}", arguments.len()), fix);
        }
        match (written, primitive) {
            (Some(function), _) => self.expand(function, users.is_none(), arguments, span),
            (None, Some(op)) => self.apply(op, &arguments),
            (None, None) => {
                self.draws += 1;
                Some(vec![self.graph.uniform(self.draws - 1)])
            }
        }
    }

    fn unknown_function(&mut self, name: &str, span: &Span) -> Halves {
        if self.functions.broken.contains(name) {
            return None;
        }
        if let Ok(reduction) = name.parse::<Reduction>() {
            let statistic = Op::functions().find(|op| op.statistic() == Some(reduction)).map_or("", Op::spelling);
            let fix = format!("write `out total[row] = {name}(...)`, or inside an expression `{statistic}(...)`");
            return self.fail(
                span,
                format!("`{name}` must be the whole right side of an output, with one argument"),
                fix,
            );
        }
        let fix = match ALIASES.iter().find(|(alias, _)| alias.eq_ignore_ascii_case(name)) {
            Some((_, fix)) => (*fix).to_owned(),
            None if !self.report.wants_hints() => String::new(),
            None => match nearest(name, self.function_names().chain(["sum", "amax"])) {
                Some(near) => format!("did you mean `{near}`?"),
                None => format!("define it outside the epilogue, with `fn {name}(x) = ...`"),
            },
        };
        self.fail(span, format!("unknown function `{name}`"), fix)
    }

    fn expand(&mut self, function: &'a Function, in_prelude: bool, arguments: Vec<Halves>, span: &Span) -> Halves {
        if !in_prelude {
            self.admit(function, span)?;
        }
        let names = function.parameters.iter().map(|parameter| parameter.text.as_str());
        let bindings = names.zip(arguments.into_iter().map(Binding::Value)).collect();
        self.calls.push(function);
        let result = self.evaluate(&function.body.steps, &mut Scope { bindings, used: HashSet::new(), in_prelude });
        self.calls.pop();
        result
    }

    /// Refuses a call that would make the expansion endless, or too deep.
    fn admit(&mut self, function: &Function, span: &Span) -> Option<()> {
        let name = &function.name.text;
        if self.calls.iter().any(|&caller| std::ptr::eq(caller, function)) {
            self.fail(
                span,
                format!("`{name}` calls itself"),
                "functions are expanded in place, so they cannot recurse",
            );
        } else if self.calls.len() >= MAX_CALL_DEPTH {
            self.fail(span, format!("calls nest more than {MAX_CALL_DEPTH} deep"), "");
        } else {
            return Some(());
        }
        None
    }
}
