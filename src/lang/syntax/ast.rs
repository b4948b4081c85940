//! A file as it was written: names are not yet resolved, and nothing is checked.

use crate::ir::Op;

/// A range of bytes in the source.
pub type Span = std::ops::Range<usize>;

#[derive(Clone, Debug)]
pub struct Word {
    pub text: String,
    pub span: Span,
}

#[derive(Debug, Default)]
pub struct File {
    pub functions: Vec<Function>,
    pub epilogues: Vec<Epilogue>,
    pub schedules: Vec<Schedule>,
    /// Names in items that did not parse. A use of one is not reported again.
    pub broken: Vec<String>,
}

#[derive(Debug)]
pub struct Function {
    pub name: Word,
    pub parameters: Vec<Word>,
    pub body: Expression,
}

#[derive(Debug)]
pub struct Epilogue {
    pub name: Word,
    pub inputs: Vec<Input>,
    pub body: Vec<Statement>,
}

#[derive(Debug)]
pub struct Input {
    pub name: Word,
    pub axes: Vec<Word>,
    pub default: Option<(f64, Span)>,
}

#[derive(Debug)]
pub enum Statement {
    Let {
        names: Vec<Word>,
        value: Expression,
    },
    Out(Output),
    /// A statement that did not parse, with the names in it, so that it causes no further errors.
    Broken(Vec<String>),
}

#[derive(Debug)]
pub struct Output {
    pub name: Word,
    pub axes: Vec<Word>,
    /// A float type or a format.
    pub dtype: Option<Word>,
    /// What is in brackets after that.
    pub scale: Option<Expression>,
    pub value: Expression,
}

/// Steps in postfix order. It is flat so that no pass recurses, however long the expression.
#[derive(Debug)]
pub struct Expression {
    pub steps: Vec<(Step, Span)>,
    pub span: Span,
}

#[derive(Debug)]
pub enum Step {
    Number(f64),
    Name(String),
    Operator(Op),
    /// `a < b <= c`: takes one operand more than it has comparisons.
    Chain(Vec<Op>),
    /// A function and the number of its arguments.
    Call(String, usize),
    /// Two or more values in brackets.
    Tuple(usize),
}

#[derive(Debug)]
pub struct Schedule {
    pub epilogue: Word,
    pub kernel: Option<Word>,
    pub lines: Vec<Line>,
}

#[derive(Debug)]
pub struct Line {
    pub keyword: Word,
    /// What follows the keyword, without the commas.
    pub words: Vec<Word>,
    pub span: Span,
}
