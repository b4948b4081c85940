//! Derived backwards: their text, and their values against finite differences.

mod support;

use std::collections::HashMap;

use grouptile::{Call, DType, Epilogue, Tensor, cpu};
use proptest::prelude::*;
use support::programs::{program, seeded};

const SIZES: [usize; 3] = [2, 0, 3];
const ROWS: usize = 5;
const COLS: usize = 3;

type Values = HashMap<String, Vec<f64>>;

/// Runs an epilogue in float64 on the inputs that it names.
fn evaluate(epilogue: &Epilogue, values: &Values) -> Values {
    let mut tensors = epilogue.inputs().iter().map(|input| {
        let shape = input.axes.shape(SIZES.len(), ROWS, COLS);
        (&input.name, Tensor::from_fn(DType::F64, &shape, |index| values[&input.name][index]).unwrap())
    });
    let call = Call::apply(epilogue, tensors.next().unwrap().1, Some(Tensor::offsets(&SIZES).unwrap()));
    let call = call.seed(Tensor::from_fn(DType::I64, &[], |_| 7.0).unwrap());
    let call = tensors.fold(call, |call, (name, tensor)| call.input(name, tensor));
    cpu::run(&call).unwrap().into_iter().map(|(name, tensor)| (name, tensor.values().collect())).collect()
}

/// Values for each input, and as `dNAME` for the gradient of each output.
fn random_values(epilogue: &Epilogue, rng: &mut fastrand::Rng) -> Values {
    let inputs = epilogue.inputs().iter().map(|input| (input.name.clone(), input.axes));
    let seeds = epilogue.outputs().iter().map(|output| (format!("d{}", output.name), output.axes));
    let drawn = inputs.chain(seeds).map(|(name, axes)| {
        let count = axes.shape(SIZES.len(), ROWS, COLS).iter().product();
        (name, (0..count).map(|_| 3.0 * rng.f64() - 1.5).collect())
    });
    drawn.collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn bits(values: &Values) -> HashMap<&String, Vec<u64>> {
    let canonical = |value: &f64| if value.is_nan() { 0 } else { value.to_bits() };
    values.iter().map(|(name, values)| (name, values.iter().map(canonical).collect())).collect()
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn gradients_match_finite_differences(text in program(), seed: u64) {
        let (forward, mut rng) = (Epilogue::parse(&text).unwrap(), fastrand::Rng::with_seed(seed));
        let (values, directions) = (random_values(&forward, &mut rng), random_values(&forward, &mut rng));
        let gradients = evaluate(&Epilogue::parse(&forward.grad().unwrap().to_string()).unwrap(), &values);
        for name in forward.inputs().iter().map(|input| &input.name) {
            let loss = |step: f64| {
                let mut moved = values.clone();
                moved.get_mut(name).unwrap().iter_mut().zip(&directions[name]).for_each(|(value, d)| *value += step * d);
                let outputs = evaluate(&forward, &moved);
                let counted = forward.outputs().iter().filter(|output| output.is_differentiable());
                counted.map(|output| dot(&outputs[&output.name], &values[&format!("d{}", output.name)])).sum::<f64>()
            };
            // A step may straddle a kink, or drown in rounding. Hardly will all three.
            let derived = dot(&gradients[&format!("d{name}")], &directions[name]);
            let measured = [1e-6, 1e-5, 1e-7].into_iter().map(|step| (loss(step) - loss(-step)) / (2.0 * step));
            let agrees = measured.clone().any(|slope| (slope - derived).abs() <= 1e-5 * (1.0 + slope.abs()));
            prop_assert!(agrees, "d{name} is {derived}, not {:?}", measured.collect::<Vec<_>>());
        }
    }

    #[test]
    fn printing_and_parsing_changes_nothing(text in program(), seed: u64) {
        let forward = Epilogue::parse(&text).unwrap();
        let values = random_values(&forward, &mut fastrand::Rng::with_seed(seed));
        for epilogue in [forward.grad().unwrap(), forward.keeping_product(), forward] {
            let again = Epilogue::parse(&epilogue.to_string()).unwrap();
            prop_assert_eq!(again.to_string(), epilogue.to_string());
            let (before, after) = (evaluate(&epilogue, &values), evaluate(&again, &values));
            prop_assert_eq!(bits(&before), bits(&after));
        }
    }
}

#[test]
fn backwards_read_as_if_written_by_hand() {
    let examples = ["dropout", "jumprelu", "mish", "polynorm", "situglu", "starrelu", "statistics", "sub_ln", "xielu"];
    let examples = examples.map(|name| Epilogue::load_all(support::example(name)).unwrap().remove(0));
    for epilogue in Epilogue::built_in().into_iter().chain(examples) {
        support::snapshot("backward", epilogue.name(), &epilogue.grad().unwrap().to_string());
    }
}

#[test]
fn a_backward_calls_no_function_twice() {
    for epilogue in Epilogue::built_in() {
        let text = epilogue.fused_backward().unwrap().epilogue.to_string();
        for function in ["sigmoid(", "erf(", "exp(", " relu("] {
            assert!(text.matches(function).count() <= 1, "{text}");
        }
    }
}

#[test]
fn every_shipped_epilogue_and_its_backwards_parse_again() {
    for epilogue in support::shipped() {
        let backwards = [epilogue.backward().epilogue, epilogue.expert().unwrap().fused_backward().unwrap().epilogue];
        // `dsrelu` is itself a backward, whose names leave no room for the `dNAME`s of another.
        let printed = (epilogue.name() != "dsrelu").then(|| epilogue.grad().unwrap());
        for epilogue in backwards.into_iter().chain(printed).chain([epilogue]) {
            assert_eq!(Epilogue::parse(&epilogue.to_string()).unwrap().to_string(), epilogue.to_string());
        }
    }
}

#[test]
fn names_that_hide_ours_survive_printing() {
    let text = "fn width() = cols
        fn huge() = inf
        epilogue f(t[row, col], cols, inf, sigmoid, t2[2*col]) {
            let u, v = t2 * t2
            out pi[row, col] = min(sigmoid(t * cols) * sigmoid + inf / width(), huge()) * u * v
        }";
    let forward = Epilogue::parse(text).unwrap();
    let values = random_values(&forward, &mut fastrand::Rng::with_seed(0));
    for epilogue in [forward.grad().unwrap(), forward] {
        assert_eq!(evaluate(&Epilogue::parse(&epilogue.to_string()).unwrap(), &values), evaluate(&epilogue, &values));
    }
}

#[test]
fn a_long_program_is_differentiated_without_deep_recursion() {
    let lines = (0..3000).map(|i| format!("let v{} = where(v{i} > 0, v{i} * 0.5, sin(v{i})) * 2\n", i + 1));
    let text = format!("epilogue f(v0[row, col]) {{\n{}out h[row, col] = v3000 }}", lines.collect::<String>());
    Epilogue::parse(&Epilogue::parse(&text).unwrap().grad().unwrap().to_string()).unwrap();
}
