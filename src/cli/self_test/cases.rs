//! The cases, in the order in which they run.

use super::gemms;
use super::layers::{self, Problem};
use crate::Result;
use crate::cli::arguments::Widths;
use crate::cli::job::Extents;
use crate::common::error::{hint, refuse};
use crate::lower::{Kernel, Target};

pub struct Case {
    pub name: &'static str,
    pub test: Test,
}

#[derive(Clone, Copy)]
pub enum Test {
    /// Compiles the kernels of the other cases.
    Compile,
    /// The GEMM that these options of `run` describe, on ragged groups.
    Gemm(&'static str, Widths),
    /// Whole passes, on numbers that make every result exact.
    Layers(fn() -> Result<Vec<Problem>>),
    /// A GEMM of a real model's size.
    Timed(&'static str, Extents),
}

/// The rows of each group: none, less than a fragment, and more than a tile.
pub const SIZES: [usize; 9] = [0, 1, 7, 17, 0, 193, 33, 290, 0];

/// Some rows lie past the last group.
pub const ROWS: usize = 546;

/// Neither is a multiple of a tile, or of any format's block.
const RAGGED: Widths = Widths { k: 328, n: 400 };

/// A quarter of an OLMoE layer's experts, and a step of decoding with half of them.
const TRAINING: Extents = Extents { groups: 16, rows: 16384, widths: Widths { k: 2048, n: 2048 } };
const DECODING: Extents = Extents { groups: 32, rows: 128, ..TRAINING };

const fn case(name: &'static str, test: Test) -> Case {
    Case { name, test }
}

pub const ALL: &[Case] = &[
    case("compile", Test::Compile),
    case("fc1", Test::Gemm("swiglu", RAGGED)),
    case("fc1_f16", Test::Gemm("geglu --dtype f16 --weights n", RAGGED)),
    case("interleave_1", Test::Gemm("clamped_swiglu --pairs interleave:1", RAGGED)),
    case("interleave_32", Test::Gemm("swiglu --pairs interleave:32 --weights n", Widths { n: 448, ..RAGGED })),
    case("unaligned", Test::Gemm("gelu", Widths { k: 100, n: 36 })),
    case("dact", Test::Gemm("swiglu --kernel dact", RAGGED)),
    case("dw", Test::Gemm("swiglu --kernel dw1", RAGGED)),
    case("reductions", Test::Gemm("reductions", RAGGED)),
    case("atomics", Test::Gemm("atomics", RAGGED)),
    case("row_statistics", Test::Gemm("norm_and_dropout", RAGGED)),
    case("fp8_output", Test::Gemm("fp8_output", Widths { n: 512, ..RAGGED })),
    case("fp8_block", Test::Gemm("fp8_output --precision fp8_block", Widths { n: 512, ..RAGGED })),
    case("fp8_block_dact", Test::Gemm("srelu --kernel dact --precision fp8_block", RAGGED)),
    case("mxfp4", Test::Gemm("silu --precision mxfp4", RAGGED)),
    case("nvfp4", Test::Gemm("swiglu --precision nvfp4", RAGGED)),
    case("nvfp4_dw", Test::Gemm("swiglu --kernel dw1 --precision nvfp4", RAGGED)),
    case("moe", Test::Layers(layers::moe)),
    case("moe_mxfp8", Test::Layers(layers::moe_in_mxfp8)),
    case("routing", Test::Layers(layers::routing)),
    case("decoding", Test::Layers(layers::decoding)),
    case("listed_weights", Test::Layers(layers::listed_weights)),
    case("lora", Test::Layers(layers::lora)),
    case("apply", Test::Layers(layers::apply)),
    case("fp8_weights", Test::Layers(layers::fp8_weights)),
    case("fp4_weights", Test::Layers(layers::fp4_weights)),
    case("conversions", Test::Layers(layers::conversions)),
    case("time_fc1", Test::Timed("swiglu", TRAINING)),
    case("time_dact", Test::Timed("swiglu --kernel dact", TRAINING)),
    case("time_dw", Test::Timed("swiglu --kernel dw1", TRAINING)),
    case("time_few_rows", Test::Timed("swiglu", DECODING)),
];

pub fn named(names: &[String]) -> Result<Vec<&'static Case>> {
    let find = |name: &String| match ALL.iter().find(|case| case.name == name) {
        Some(case) => Ok(case),
        None => {
            refuse!(Argument, "--only: there is no case `{name}`; {}", hint(name, ALL.iter().map(|case| case.name)))
        }
    };
    names.iter().map(find).collect()
}

/// All cases, or `compile` and those that are named.
pub fn selected(only: &[String]) -> Result<Vec<&'static Case>> {
    let only = named(only)?;
    let is_named = |case: &Case| only.iter().any(|other| other.name == case.name);
    Ok(ALL.iter().filter(|case| only.is_empty() || matches!(case.test, Test::Compile) || is_named(case)).collect())
}

impl Case {
    pub fn kernels(&self, target: &Target) -> Result<Vec<&'static Kernel>> {
        let programs = match self.test {
            Test::Compile => Vec::new(),
            Test::Gemm(line, widths) => vec![gemms::program(line, gemms::ragged(widths))?],
            Test::Layers(problems) => layers::programs(&problems()?)?,
            Test::Timed(line, extents) => vec![gemms::program(line, extents)?],
        };
        let mut kernels = Vec::new();
        for mut program in programs {
            kernels.extend(target.lower(&mut program, &[])?.iter().flat_map(|op| op.kernels()));
        }
        Ok(kernels)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::Arch;
    use crate::codegen::KernelKey;
    use crate::common::environment::Environment;
    use crate::common::schedule::BackendName;

    #[test]
    fn every_back_end_plans_the_cases_and_they_reach_every_kind_of_kernel() {
        let mut mainloops = BTreeSet::new();
        for &name in BackendName::ALL {
            let arches = ["sm_90", "sm_100"].map(|arch| arch.parse::<Arch>().unwrap());
            let arch = arches.into_iter().find(|&arch| crate::backend::select(arch, Some(name)).is_ok()).unwrap();
            let environment = Environment { backend: Some(name), ..Environment::default() };
            let target = Target { arch, sms: 132, environment, tuning: None };
            let kernels: Vec<_> = ALL.iter().flat_map(|case| case.kernels(&target).expect(case.name)).collect();

            let kinds = Vec::from_iter(BTreeSet::from_iter(kernels.iter().map(|kernel| kernel.kind))).join(" ");
            assert_eq!(kinds, "amax apply combine dequantize narrow quantize repack route rows sum_slots wgrad");
            let plans = || kernels.iter().filter_map(|kernel| kernel.plan.as_ref());
            let variants: [fn(&KernelKey) -> bool; 3] =
                [|key| key.small_batch, |key| key.pointer_array, |key| key.low_rank.is_some()];
            assert!(variants.iter().all(|is_variant| plans().any(|plan| is_variant(&plan.key))));
            let widths = BTreeSet::from_iter(plans().filter_map(|plan| Some(plan.gemm.as_ref()?.wg_tiles)));
            assert_eq!(widths, [1, 2].into(), "{name}");
            mainloops.extend(plans().filter_map(|plan| Some(format!("{name} {:?}", plan.gemm.as_ref()?.mainloop))));
        }
        for mainloop in
            ["SixteenBit", "Gathering(A)", "Gathering(B)", "Dequantizing", "MixedInput", "ScaledFp8", "BlockwiseFp8"]
        {
            assert!(mainloops.contains(&format!("hopper {mainloop}")), "{mainloop} is not among {mainloops:?}");
        }
    }
}
