//! Any text is either refused with a message, or goes through every stage up to CUDA C.

#![no_main]

use grouptile::quant::Precision;
use grouptile::{Arch, Call, DType, Epilogue, Error, Kernel, Options, Plan, Tensor};

libfuzzer_sys::fuzz_target!(|text: &str| {
    // The length picks the options, so that a find is a `.gt` file like any other.
    let mut choices = Choices(text.len());
    for epilogue in Epilogue::parse_all(text, "fuzz.gt").unwrap_or_default().iter().take(2) {
        parses_again(epilogue);
        if let Ok(backward) = epilogue.grad() {
            parses_again(&backward);
        }
        let derived = match choices.next(4) {
            0 => Ok(epilogue.clone()),
            1 => Ok(epilogue.backward().epilogue),
            2 => epilogue.expert().map(|expert| expert.keeping_product()),
            _ => epilogue.expert().and_then(|expert| expert.for_kernel(Kernel::Dact)),
        };
        if let Ok(derived) = derived {
            emit(&derived, &mut choices);
        }
    }
});

struct Choices(usize);

impl Choices {
    fn next(&mut self, among: usize) -> usize {
        let choice = self.0 % among;
        self.0 /= among;
        choice
    }
}

fn parses_again(epilogue: &Epilogue) {
    let text = epilogue.to_string();
    match Epilogue::parse(&text) {
        Ok(again) => assert_eq!(again.signature(), epilogue.signature()),
        // A backward is larger than its forward, so it may pass a limit that the forward kept.
        Err(error) => assert!(error.to_string().contains("limit"), "{text}\n{error}"),
    }
}

fn emit(epilogue: &Epilogue, choices: &mut Choices) {
    let (groups, rows, k, cols) = (2, 64, 64, 64);
    let n = cols * epilogue.inputs()[0].axes.halves();
    let tensor = |shape: &[usize]| Tensor::new((), DType::Bf16, shape);
    let offs = Tensor::new((), DType::I32, &[groups]);
    let mut call = match choices.next(3) {
        0 => Call::linear(epilogue, tensor(&[rows, k]), tensor(&[groups, n, k]), offs),
        1 => Call::linear(epilogue, tensor(&[rows, k]), tensor(&[groups, k, n]).transposed(), offs),
        _ => Call::apply(epilogue, tensor(&[rows, n]), Some(offs)),
    };
    let mut options = Options::default();
    options.arch = [Arch::Sm90, Arch::Sm86][choices.next(2)];
    options.pairs = ["halves", "interleave:1", "interleave:32"][choices.next(3)].parse().unwrap();
    options.precision = Precision::ALL.get(choices.next(2 * Precision::ALL.len())).copied();
    let folds_defaults = choices.next(2) == 1;
    for input in epilogue.inputs()[1..].iter().filter(|input| !folds_defaults || input.default.is_none()) {
        call = call.input(&input.name, tensor(&input.axes.shape(groups, rows, cols)));
    }
    match Plan::stages(&call.seed(Tensor::new((), DType::I64, &[])).with_options(options)) {
        Ok(plans) => assert!(plans.iter().all(|plan| plan.emit().is_ascii())),
        Err(error) => assert!(matches!(error, Error::Plan(_)), "{error}"),
    }
}
