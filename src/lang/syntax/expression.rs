//! Orders the grammar's flat expressions by precedence, with the shunting-yard algorithm.

use super::ast::{Expression, Span, Step};
use super::{Pair, Rule, number, span_of};
use crate::ir::{Binds, Op};

pub fn expression(pair: Pair) -> Expression {
    let (span, mut steps) = (span_of(&pair), Vec::new());
    append(pair, &mut steps);
    Expression { steps, span }
}

fn append(expression: Pair, steps: &mut Vec<(Step, Span)>) {
    let mut waiting: Vec<(Binds, Step, Span)> = Vec::new();
    for pair in expression.into_inner() {
        let span = span_of(&pair);
        match pair.as_rule() {
            Rule::number => steps.push((Step::Number(number(pair.as_str())), span)),
            Rule::name => steps.push((Step::Name(pair.as_str().to_owned()), span)),
            Rule::call => {
                let name = pair.clone().into_inner().next().expect("a call starts with a name");
                let count = append_list(pair, steps);
                steps.push((Step::Call(name.as_str().to_owned(), count), span_of(&name)));
            }
            Rule::brackets => match append_list(pair, steps) {
                1 => {}
                count => steps.push((Step::Tuple(count), span)),
            },
            // A unary plus is no operation at all.
            Rule::prefix => {
                if let Some((op, binds)) = Op::operator(pair.as_str(), 1) {
                    waiting.push((binds, Step::Operator(op), span));
                }
            }
            _ => {
                let (op, binds) = Op::operator(pair.as_str(), 2).expect("the grammar's operators are the IR's");
                let to_the_left = !matches!(binds, Binds::Power | Binds::Comparison);
                while let Some((_, step, span)) = waiting.pop_if(|top| top.0 > binds || top.0 == binds && to_the_left) {
                    steps.push((step, span));
                }
                match (binds, waiting.last_mut()) {
                    (Binds::Comparison, Some((_, Step::Chain(chain), _))) => chain.push(op),
                    (Binds::Comparison, _) => waiting.push((binds, Step::Chain(vec![op]), span)),
                    _ => waiting.push((binds, Step::Operator(op), span)),
                }
            }
        }
    }
    steps.extend(waiting.into_iter().rev().map(|(_, step, span)| (step, span)));
}

/// Appends each expression between the brackets, and counts them.
fn append_list(pair: Pair, steps: &mut Vec<(Step, Span)>) -> usize {
    pair.into_inner().filter(|inner| inner.as_rule() == Rule::expression).map(|inner| append(inner, steps)).count()
}
