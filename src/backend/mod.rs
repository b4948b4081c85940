//! The back ends, and the choice between them. Each lies in a folder with its templates, and none imports another.

mod blackwell;
mod hopper;
mod portable;
mod tile_order;

pub use tile_order::{TileOrder, planned_lines};

use crate::call::Checked;
use crate::codegen::{Backend, Cards, KernelKey, Plan};
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::common::schedule::BackendName;
use crate::{Arch, Call, Result, program};

fn named(name: BackendName) -> &'static dyn Backend {
    match name {
        BackendName::Blackwell => &blackwell::Blackwell,
        BackendName::Hopper => &hopper::Hopper,
        BackendName::Portable => &portable::Portable,
    }
}

/// The back end that is asked for. Otherwise it is the one made for and tested on this card, or else the portable one.
pub fn select(arch: Arch, asked: Option<BackendName>) -> Result<&'static dyn Backend> {
    let is_default = |&name: &_| matches!(named(name).cards(), Cards::Tested(cards) if cards.contains(&arch));
    let name = asked.or_else(|| BackendName::ALL.iter().copied().find(is_default)).unwrap_or(BackendName::Portable);
    match named(name).cards() {
        Cards::Tested(cards) | Cards::Untested(cards) if !cards.contains(&arch) => {
            let cards: Vec<_> = cards.iter().map(Arch::to_string).collect();
            refuse!(Plan, "the back end `{name}` needs {}, and this is {arch}", cards.join(" or "))
        }
        _ => Ok(named(name)),
    }
}

/// The back end that was made for this card, if it has never run on one.
pub fn untested(arch: Arch) -> Option<BackendName> {
    let is_untested = |&name: &_| matches!(named(name).cards(), Cards::Untested(cards) if cards.contains(&arch));
    BackendName::ALL.iter().copied().find(is_untested)
}

impl KernelKey {
    /// The kernel that a call needs on this architecture.
    pub fn of<D>(checked: &Checked<D>, arch: Arch) -> Result<Self> {
        Self::new(checked, arch, select(arch, checked.lines.backend)?)
    }
}

impl Plan {
    /// Plans the GPU kernel of a call, or the first of its [stages](Self::stages). Only the tensors' types and layouts
    /// matter, so their data may be `()`.
    pub fn new<D>(call: &Call<D>) -> Result<Self> {
        Self::of_stage(&program::stages(call)?[0])
    }

    /// Plans each of a call's kernels, in order. There are several if its epilogue has row statistics.
    pub fn stages<D>(call: &Call<D>) -> Result<Vec<Self>> {
        program::stages(call)?.iter().map(Self::of_stage).collect()
    }

    fn of_stage(call: &Call<()>) -> Result<Self> {
        Self::of(call.epilogue.formula(), KernelKey::of(&Checked::new(call, Environment::read()?)?, call.options.arch)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::codegen::helpers::{Helper, NarrowKernel};
    use crate::jit::Cache;
    use crate::quant::Format;
    use crate::tune::tests::{linear, scheduled};

    /// The command line cannot emit these, so no test in `tests/` compiles them without a GPU.
    #[test]
    fn traced_kernels_and_the_rarer_helpers_compile() {
        let traced = BackendName::ALL.iter().map(|&name| {
            let mut call = scheduled(linear([2, 8, 8, 8]), &format!("backend {name}; tile 32 x 128"));
            call.options.trace = true;
            if let Cards::Tested(cards) | Cards::Untested(cards) = named(name).cards() {
                call.options.arch = cards[0];
            }
            (Plan::new(&call).unwrap().emit(), call.options.arch, "grouptile_swiglu".to_owned())
        });
        let narrow = [[1, 1, 0], [1, 0, 0], [1, 0, 1], [0, 1, 0], [0, 0, 0]].map(|flags| {
            let [projects, sums_gradient, takes_whole_rows] = flags.map(|flag| flag == 1);
            Helper::Narrow(NarrowKernel { dtype: DType::F16, projects, sums_gradient, takes_whole_rows })
        });
        let helpers = [Helper::Compare, Helper::Dequantize(Format::Nvfp4)].into_iter().chain(narrow);
        let helpers = helpers.map(|helper| (helper.emit(), Arch::Sm90, helper.entry()));
        let dir = tempfile::tempdir().unwrap();
        for (cuda, arch, entry) in traced.chain(helpers) {
            let compiled = Cache::at(dir.path()).compile(&cuda, arch).unwrap();
            assert_eq!((compiled.name(), compiled.resources.spill_bytes), (&*entry, 0));
        }
    }

    #[test]
    fn only_factors_with_ranks_and_of_the_operands_type_extend_k() {
        let extends_k = |dtype, rank| {
            let factor = |shape: &[usize]| crate::Tensor::new((), dtype, shape);
            let mut call = scheduled(linear([2, 8, 64, 16]), "backend hopper")
                .plus_low_rank(factor(&[8, rank]), factor(&[2, 16, rank]));
            call.options.arch = Arch::Sm90;
            Plan::new(&call).unwrap().key.low_rank_in_mainloop().is_some()
        };
        assert!(extends_k(DType::Bf16, 1) && !extends_k(DType::Bf16, 0) && !extends_k(DType::F16, 1));
    }

    #[test]
    fn each_card_gets_its_own_back_end_or_the_portable_one() {
        let chosen = ["sm_80", "sm_90a", "sm_100", "sm_130"].map(|arch| select(arch.parse().unwrap(), None).unwrap());
        assert_eq!(chosen.map(|backend| backend.name().word()), ["portable", "hopper", "portable", "portable"]);
        assert!(BackendName::ALL.iter().all(|&name| named(name).name() == name));
    }
}
