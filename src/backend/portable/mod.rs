//! The back end for any card from sm_80 on: persistent kernels that load with `cp.async` and multiply with `mma.sync`.

mod mainloop;
mod shared_memory;

use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};

use self::mainloop::Mainloop;
use crate::call::Side;
use crate::codegen::abi::{self, record};
use crate::codegen::epilogue::{EpiloguePlan, EpilogueStages};
use crate::codegen::layout::{Address, Dimension, Layout};
use crate::codegen::{
    self, Backend, Block, Cards, KernelKey, LaunchAttributes, Plan, Shape, Templates, TensorCores, WG_COLS, embed,
};
use crate::common::schedule::{BackendName, ScheduleOptions};

static TEMPLATES: LazyLock<Templates> = LazyLock::new(|| {
    Templates::with(&embed! {
        "": kernel ptx arithmetic encode_pair store_patch epilogue_pipeline stored loader mma roles;
        "mainloop/": mainloop_16bit mainloop_dequantizing;
    })
});

#[derive(Debug)]
pub struct Portable;

impl Backend for Portable {
    fn name(&self) -> BackendName {
        BackendName::Portable
    }

    fn cards(&self) -> Cards {
        Cards::All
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
        Block { threads: 128, shared: shared_memory::stored(epilogue, stages, rows), epilogue_stages: stages }
    }

    fn stored_holes(&self, _: &Plan) -> Value {
        json!({})
    }

    fn tensor_map(&self) -> abi::Type {
        abi::Struct::new("TensorMap")
            .with(abi::Type::Pointer("char"), "data", "")
            .with(abi::Type::U64, "line plane group", "")
            .with(abi::Type::U32, "width", "elements in a line")
            .with(abi::Type::U32, "size", "bytes in an element")
            .into()
    }

    fn operand_maps(&self, _: &Plan) -> [abi::Type; 2] {
        [self.tensor_map(), self.tensor_map()]
    }

    fn aux_descriptor(&self, layout: &Layout) -> abi::Value {
        by_rows(layout)
    }

    fn operand_descriptors(&self, plan: &Plan, _: &Shape, [a, b]: &[Layout; 2]) -> [abi::Value; 2] {
        [if plan.key.a_is_mn_major() { by_rows(a) } else { strided(a, a.line, a.col) }, by_rows(b)]
    }

    fn launch_attributes(&self, plan: &Plan) -> LaunchAttributes {
        LaunchAttributes { clusters: false, pdl: plan.gemm.is_some() }
    }

    fn tensor_cores(&self, plan: &Plan) -> TensorCores {
        TensorCores { row_step: plan.height_step(), col_step: WG_COLS, fmas_per_cycle: None }
    }
}

/// A tensor whose columns are contiguous.
fn by_rows(layout: &Layout) -> abi::Value {
    strided(layout, layout.across().0, layout.line)
}

/// A plane is a half of the pairs, or else a group's matrix.
fn strided(layout: &Layout, inner: Dimension, outer: Dimension) -> abi::Value {
    let (plane, size) = (if layout.half.extent > 1 { layout.half } else { layout.batch }, layout.dtype.size());
    let [line, plane, group] = [outer, plane, layout.batch].map(|dimension| dimension.stride * size);
    let data = if layout.is_empty() { Address::Zeros } else { layout.address };
    record! { data, line, plane, group, width: inner.extent, size }
}
