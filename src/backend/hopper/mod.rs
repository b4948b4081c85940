//! The back end for sm_90a: persistent, warp-specialised kernels that load by TMA and multiply with wgmma.

mod mainloop;
mod wgmma;

use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};

use self::mainloop::Mainloop;
use crate::Arch;
use crate::call::Side;
use crate::codegen::epilogue::{EpiloguePlan, EpilogueStages};
use crate::codegen::layout::Layout;
use crate::codegen::tma::{self, descriptors};
use crate::codegen::{
    self, Backend, Block, Cards, KernelKey, LaunchAttributes, Plan, Shape, Templates, TensorCores, abi, embed,
};
use crate::common::schedule::{BackendName, ScheduleOptions};

static TEMPLATES: LazyLock<Templates> = LazyLock::new(|| {
    let own = embed! {
        "": kernel consumer;
        "mainloop/": interface mainloop_base register_mainloop wgmma_cases wgmma_16bit fp8;
        "mainloop/": mainloop_16bit mainloop_gathering mainloop_dequantizing mainloop_mixed_input;
        "mainloop/": mainloop_scaled_fp8 mainloop_blockwise_fp8;
        "rows_on_m/": epilogue_loop low_rank quantized_store reductions;
    };
    tma::templates(&own)
});

#[derive(Debug)]
pub struct Hopper;

impl Backend for Hopper {
    fn name(&self) -> BackendName {
        BackendName::Hopper
    }

    fn cards(&self) -> Cards {
        Cards::Tested(&[Arch::Sm90])
    }

    fn templates(&self) -> &Templates {
        &TEMPLATES
    }

    /// It takes both blocks of a cluster to gather B, as each gathers half.
    fn can_gather(&self, side: Side, lines: &ScheduleOptions) -> bool {
        side == Side::A || lines.cluster != Some(1)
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

    /// In 16 bits and without pairs, the second half of a warpgroup tile is skipped if it has no columns.
    fn tensor_cores(&self, plan: &Plan) -> TensorCores {
        let is_fp8 = plan.key.promotes();
        TensorCores {
            row_step: if plan.epilogue.has_rows_on_m { 64 } else { plan.height_step() },
            col_step: if is_fp8 { codegen::WG_COLS } else { 64 * plan.epilogue.product_halves() },
            fmas_per_cycle: Some(if is_fp8 { 4096.0 } else { 2048.0 }),
        }
    }
}
