//! How CUDA C spells the IR's operations and the user's names.

use std::fmt::Write;

use crate::ir::Op;
use crate::ir::listing::{Dialect, Names, Text};

/// A user's name in ASCII. In the CUDA it always gets a suffix (`_`, `_in`, `_map` and so on), which keeps it apart
/// from C++'s keywords and from the templates' own names.
pub fn identifier(name: &str) -> String {
    let mut ascii = String::from(if name.starts_with('_') { "v" } else { "" });
    for c in name.chars() {
        if c.is_ascii() {
            ascii.push(c);
        } else {
            write!(ascii, "u{:04x}", u32::from(c)).expect("a string takes any text");
        }
    }
    ascii
}

#[derive(Default)]
pub struct Cuda {
    names: Names,
}

impl Dialect for Cuda {
    fn constant(&self, number: f64) -> Text {
        Text::number(match number as f32 {
            number if number.is_nan() => "NOT_A_NUMBER".to_owned(),
            number if number.is_infinite() => number.to_string().to_uppercase(),
            number => format!("{number:?}f"),
        })
    }

    fn operation(&self, op: Op, operands: &[Text]) -> Text {
        let takes_test = |position| matches!(op, Op::And | Op::Or | Op::Not) || op == Op::Where && position == 0;
        let converted = |(position, operand)| if takes_test(position) { test(operand) } else { number(operand) };
        let operands: Vec<_> = operands.iter().enumerate().map(converted).collect();
        let name = match op {
            Op::Not => return Text { is_test: true, ..Text::atom(format!("!({})", operands[0].code)) },
            Op::And => "&&",
            Op::Or => "||",
            Op::Abs => "fabsf",
            Op::Min => "minimum",
            Op::Max => "maximum",
            Op::Round => "rintf",
            Op::Pow => "powf",
            Op::Div => "divide",
            Op::Log1p => "log_of_one_plus",
            Op::Sin => "sine",
            Op::Cos => "cosine",
            Op::Exp
            | Op::Exp2
            | Op::Expm1
            | Op::Log
            | Op::Log2
            | Op::Floor
            | Op::Sqrt
            | Op::Rsqrt
            | Op::Atan
            | Op::Tanh
            | Op::Erf => &format!("{}f", op.spelling()),
            _ => op.spelling(),
        };
        Text::operation(op, name, &operands)
    }

    fn variable(&mut self, wish: &str) -> String {
        self.names.fresh(&identifier(wish)) + "_"
    }
}

/// The value as a `float`.
pub fn number(text: &Text) -> Text {
    if text.is_test { Text::atom(format!("float({})", text.code)) } else { text.clone() }
}

/// The value as a `bool`.
fn test(text: &Text) -> Text {
    if text.is_test { text.clone() } else { Text::operation(Op::Unequal, "!=", &[text.clone(), Text::atom("0.0f")]) }
}
