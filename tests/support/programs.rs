//! Random programs, as text.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

/// Each is finite for moderate arguments, and differentiable almost everywhere. `A`, `B` and `C` are its operands.
const FORMS: &[&str] = &[
    "(A + B)",
    "(A - B)",
    "(A * B)",
    "(A * B * 3)",
    "(2 * A / 4)",
    "(A / (1 + B ** 2))",
    "(-A)",
    "tanh(A) ** 3",
    "(1 + abs(A)) ** tanh(B)",
    "(2 ** sin(A))",
    "abs(A)",
    "(sign(A) * B)",
    "min(A, B)",
    "max(A, B)",
    "clamp(A, -0.3 - abs(B), 0.3 + abs(C))",
    "clamp(A, -inf, 0.7)",
    "where(A > 0.1, B, C)",
    "where(A < B, A, C * B)",
    "where(not A > 0.1 or 0.1 < B <= 0.9, B, C)",
    "where(A > 0.1, log(A), B)",
    "where(A >= 0.1, sqrt(A) * A, A * B)",
    "((A > 0.1 and B != 0.3) * C)",
    "(floor(A + 0.123) * B)",
    "(round(A + 0.123) + B)",
    "exp(sin(A))",
    "expm1(cos(A))",
    "log1p(A ** 2)",
    "rsqrt(1 + A * A)",
    "erf(A)",
    "exp2(atan(A))",
    "log2(1 + A * A)",
    "(ceil(A + 0.123) * B)",
    "elu(A, B)",
    "leaky_relu(A)",
    "sigmoid(A)",
    "softplus(A)",
    "relu(A)",
    "silu(A)",
    "gelu(A)",
    "gelu_tanh(A)",
    "blend(A, B)",
    "row_sum(A)",
    "(row_mean(A * B) * C)",
    "row_max(A)",
    "where(A > 0.1, log(1 + row_sum(B ** 2)), C)",
    "softmax(A)",
    "log_softmax(A)",
    "layer_norm(A, 0.5)",
    "(uniform() * A)",
    "dropout(A, 0.3)",
];

/// `$0` to `$2` stand for names that the statement chooses.
const LEAVES: &[&str] =
    &["$0", "$1", "$2", "$0", "$1", "$2", "skip", "prob", "gain", "shift", "scale", "alpha", "0.5", "-2", "pi", "cols"];

const TOTALS: &[&str] = &["", "[row]", "[group]", "[col]", "[group, col]"];

/// The same cases on every run. `PROPTEST_CASES` asks for more.
pub fn seeded(cases: u32) -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |count| count.parse().unwrap());
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

fn expression(names: [&'static str; 3]) -> impl Strategy<Value = String> {
    let leaf = select(LEAVES)
        .prop_map(move |leaf| leaf.strip_prefix('$').map_or(leaf, |at| names[at.parse::<usize>().unwrap()]).to_owned());
    leaf.prop_recursive(3, 16, 3, |inner| {
        (select(FORMS), [inner.clone(), inner.clone(), inner]).prop_map(|(form, operands)| {
            let filled = form.chars().map(|c| "ABC".find(c).map_or(c.to_string(), |at| format!("({})", operands[at])));
            filled.collect::<String>()
        })
    })
}

/// An epilogue with an input of every kind, pairs, shared values, two per-element outputs and three reductions.
pub fn program() -> impl Strategy<Value = String> {
    let lines =
        [["acc", "bias", "acc"], ["a", "b", "a"], ["a", "b", "c"], ["b", "c", "d"], ["c", "d", "h"], ["a", "d", "h"]];
    (lines.map(expression), select(TOTALS)).prop_map(|([pair, c, d, h, second, total], axes)| {
        format!(
            "fn blend(u, v) = u * sigmoid(v) + v * 0.25
            epilogue f(acc[row, 2*col], bias[group, 2*col], skip[row, col], prob[row], gain[col], shift[group], scale[group, col], alpha) {{
                let all = bias + skip + prob + gain + shift + scale + alpha
                let a, b = acc + {pair}
                let c = {c}
                let d = {d}
                out h[row, col] = {h}
                out both[row, 2*col] = ({second}, c)
                out total{axes} = sum({total})
                out halves[2*col] = sum(both)
                out peak[group] = amax(both)
            }}"
        )
    })
}
