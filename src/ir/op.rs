//! The primitive operations: how each is spelt, and what it computes.

use super::Reduction;

/// How tightly an operator binds, loosest first. The order is Python's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binds {
    Or,
    And,
    Not,
    Comparison,
    Sum,
    Product,
    Sign,
    Power,
    /// A name, a number or a call.
    Atom,
}

macro_rules! operations {
    ($($op:ident $spelling:literal $binds:ident |$($operand:pat_param),*| $value:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Op {
            $($op,)*
        }

        impl Op {
            pub const ALL: &[Self] = &[$(Self::$op),*];

            pub fn spelling(self) -> &'static str {
                match self {
                    $(Self::$op => $spelling,)*
                }
            }

            pub fn binds(self) -> Binds {
                match self {
                    $(Self::$op => Binds::$binds,)*
                }
            }

            pub fn arity(self) -> usize {
                match self {
                    $(Self::$op => [$(stringify!($operand)),*].len(),)*
                }
            }

            /// The result in float64. Operands past the arity are ignored.
            #[inline]
            pub fn evaluate(self, operands: [f64; 3]) -> f64 {
                match (self, operands) {
                    $((Self::$op, [$($operand,)* ..]) => f64::from($value),)*
                }
            }
        }
    };
}

operations! {
    Or        "or"        Or         |a, b| a != 0.0 || b != 0.0;
    And       "and"       And        |a, b| a != 0.0 && b != 0.0;
    Not       "not"       Not        |a| a == 0.0;
    Less      "<"         Comparison |a, b| a < b;
    AtMost    "<="        Comparison |a, b| a <= b;
    Greater   ">"         Comparison |a, b| a > b;
    AtLeast   ">="        Comparison |a, b| a >= b;
    Equal     "=="        Comparison |a, b| a == b;
    Unequal   "!="        Comparison |a, b| a != b;
    Add       "+"         Sum        |a, b| a + b;
    Sub       "-"         Sum        |a, b| a - b;
    Mul       "*"         Product    |a, b| a * b;
    Div       "/"         Product    |a, b| a / b;
    Neg       "-"         Sign       |a| -a;
    Pow       "**"        Power      |a, b| a.powf(b);
    Abs       "abs"       Atom       |a| a.abs();
    Min       "min"       Atom       |a, b| min(a, b);
    Max       "max"       Atom       |a, b| max(a, b);
    Clamp     "clamp"     Atom       |a, low, high| min(max(a, low), high);
    Relu      "relu"      Atom       |a| max(a, 0.0);
    Where     "where"     Atom       |condition, a, b| if condition != 0.0 { a } else { b };
    Floor     "floor"     Atom       |a| a.floor();
    Round     "round"     Atom       |a| a.round_ties_even();
    ToBf16    "to_bf16"   Atom       |a| nearest(a, 7, -126, half::bf16::MAX.into());
    ToF16     "to_f16"    Atom       |a| nearest(a, 10, -14, 65504.0);
    ToE4m3    "to_e4m3"   Atom       |a| nearest(a, 3, -6, 448.0);
    ToE5m2    "to_e5m2"   Atom       |a| nearest(a, 2, -14, 57344.0);
    ToE2m1    "to_e2m1"   Atom       |a| nearest(a, 1, 0, 6.0);
    Exp       "exp"       Atom       |a| a.exp();
    Exp2      "exp2"      Atom       |a| a.exp2();
    Expm1     "expm1"     Atom       |a| a.exp_m1();
    Log       "log"       Atom       |a| a.ln();
    Log2      "log2"      Atom       |a| a.log2();
    Log1p     "log1p"     Atom       |a| a.ln_1p();
    Sqrt      "sqrt"      Atom       |a| a.sqrt();
    Rsqrt     "rsqrt"     Atom       |a| a.sqrt().recip();
    Sin       "sin"       Atom       |a| a.sin();
    Cos       "cos"       Atom       |a| a.cos();
    Atan      "atan"      Atom       |a| a.atan();
    Tanh      "tanh"      Atom       |a| a.tanh();
    Erf       "erf"       Atom       |a| libm::erf(a);
    Sigmoid   "sigmoid"   Atom       |a| (1.0 + (-a).exp()).recip();
    Surrogate "surrogate" Atom       |value, _| value;
    // What a store keeps of a value. Unlike `to_bf16` and `to_f16`, these overflow to infinity.
    AsBf16    "as_bf16"   Atom       |a| half::bf16::from_f64(a);
    AsF16     "as_f16"    Atom       |a| half::f16::from_f64(a);
    // These are the values for a row of one column. Nothing evaluates them: see `stages`.
    RowSum    "row_sum"   Atom       |a| a;
    RowMax    "row_max"   Atom       |a| a;
}

impl Op {
    /// The operator with this spelling and number of operands.
    pub fn operator(spelling: &str, arity: usize) -> Option<(Self, Binds)> {
        Self::ALL.iter().find(|op| op.spelling() == spelling && op.arity() == arity).map(|&op| (op, op.binds()))
    }

    /// The functions that users can call.
    pub fn functions() -> impl Iterator<Item = Self> + Clone {
        Self::ALL.iter().copied().filter(|&op| op.binds() == Binds::Atom && !matches!(op, Self::AsBf16 | Self::AsF16))
    }

    /// The reduction over a row's columns that it stands for, if it is a row statistic.
    pub fn statistic(self) -> Option<Reduction> {
        match self {
            Self::RowSum => Some(Reduction::Sum),
            Self::RowMax => Some(Reduction::Amax),
            _ => None,
        }
    }

    /// Whether the result is always 1 or 0.
    pub fn is_test(self) -> bool {
        self.binds() <= Binds::Comparison
    }
}

/// The nearest value of a narrow float type, ties to even, saturating.
fn nearest(a: f64, mantissa_bits: i32, least_exponent: i32, largest: f64) -> f64 {
    let a = a.clamp(-largest, largest);
    let step = libm::ldexp(1.0, libm::ilogb(a).max(least_exponent) - mantissa_bits);
    (a / step).round_ties_even() * step
}

fn min(a: f64, b: f64) -> f64 {
    if a.is_nan() || a < b { a } else { b }
}

fn max(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}
