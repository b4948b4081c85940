//! The back end for sm_100a and sm_103a: the warp-specialised kernel of [`tma`], with `tcgen05.mma` into tensor memory.
//!
//! It has never run on its cards. `docs/blackwell.md` says how it was checked without one.

mod mainloop;

use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};

use self::mainloop::Mainloop;
use crate::Arch;
use crate::call::Side;
use crate::codegen::epilogue::{EpiloguePlan, EpilogueStages};
use crate::codegen::layout::Layout;
use crate::codegen::tma::{self, descriptors};
use crate::codegen::{
    self, Backend, Block, Cards, KernelKey, LaunchAttributes, Plan, Shape, Templates, TensorCores, WG_COLS, abi, embed,
};
use crate::common::schedule::{BackendName, ScheduleOptions};

static TEMPLATES: LazyLock<Templates> = LazyLock::new(|| {
    tma::templates(&embed! {
        "": kernel tcgen05 tensor_memory descriptors accumulator_buffers consumer;
        "mainloop/": mainloop_base mainloop_16bit mainloop_dequantizing;
    })
});

#[derive(Debug)]
pub struct Blackwell;

impl Backend for Blackwell {
    fn name(&self) -> BackendName {
        BackendName::Blackwell
    }

    fn cards(&self) -> Cards {
        Cards::Untested(&[Arch::Sm100, Arch::Sm103])
    }

    fn templates(&self) -> &Templates {
        &TEMPLATES
    }

    fn can_gather(&self, _: Side, _: &ScheduleOptions) -> bool {
        false
    }

    fn mainloop(&self, key: &KernelKey) -> Arc<dyn codegen::Mainloop> {
        Arc::new(Mainloop::of(key))
    }

    fn stored_block(&self, epilogue: &EpiloguePlan, stages: EpilogueStages, rows: u32) -> Block {
        tma::stored_block(epilogue, stages, rows)
    }

    fn stored_holes(&self, plan: &Plan) -> Value {
        json!({ "io_warp_fences": !plan.epilogue.quantized.stores.is_empty() })
    }

    fn tensor_map(&self) -> abi::Type {
        abi::Type::TmaMap
    }

    fn operand_maps(&self, plan: &Plan) -> [abi::Type; 2] {
        descriptors::counts(plan).map(|count| abi::Type::TmaMap.array(count))
    }

    fn aux_descriptor(&self, layout: &Layout) -> abi::Value {
        descriptors::aux(layout)
    }

    fn operand_descriptors(&self, plan: &Plan, shape: &Shape, layouts: &[Layout; 2]) -> [abi::Value; 2] {
        descriptors::operands(plan, shape, layouts)
    }

    fn launch_attributes(&self, plan: &Plan) -> LaunchAttributes {
        LaunchAttributes { clusters: plan.gemm.is_some(), pdl: plan.gemm.is_some() }
    }

    fn tensor_cores(&self, plan: &Plan) -> TensorCores {
        TensorCores { row_step: plan.height_step(), col_step: WG_COLS, fmas_per_cycle: None }
    }
}
