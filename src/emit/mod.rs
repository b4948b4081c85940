//! From a plan to CUDA C. Rust computes every number, and the templates in `templates/` have named holes for them.
//! Every user error has been raised before this stage, so it cannot fail.

mod cuda;
mod gemm;
mod narrow;
mod program;
mod wgmma;

use std::sync::LazyLock;

use handlebars::Handlebars;
use serde_json::{Value, json};

pub use narrow::{Direction, QUANTIZE_SIDE, QUANTIZE_THREADS, Quantizer, dequantize};

use crate::common::schedule::Backend;
use crate::plan::{Form, Plan};
use crate::{DType, Reduce};

/// Threads in a block of the repacking kernel, and elements that each warp copies.
pub const REPACK_THREADS: u32 = 256;
pub const REPACK_RUN: u32 = 512;

/// Warps in a block of the kernel that sums slots, and the most reductions that one launch takes.
pub const SUM_WARPS: u32 = 8;
pub const MAX_FOLDS: usize = 8;

macro_rules! templates {
    ($($folder:literal: $($name:ident)*;)*) => {
        [$($((stringify!($name), include_str!(concat!("../../templates/", $folder, stringify!($name), ".cu"))),)*)*]
    };
}

/// A back end is a set of partials under the same names.
fn registry(backend: &[(&str, &str)]) -> Handlebars<'static> {
    let shared = templates! {
        "": base common problem gemm tile_scheduler timeline register_accumulators find_tile convert repack sum_slots;
        "epilogue/": fragment math aux_tensor reduce quantized_store epilogue epilogue_loop;
        "quantized/": formats encode quantize dequantize operands promote expand dequantizers;
    };
    let mut registry = Handlebars::new();
    registry.set_strict_mode(true);
    registry.register_escape_fn(handlebars::no_escape);
    for (name, text) in shared.iter().chain(backend) {
        registry.register_template_string(name, text).expect("the templates are tested");
    }
    registry
}

static HOPPER: LazyLock<Handlebars> = LazyLock::new(|| {
    registry(&templates! {
        "hopper/": kernel ptx arithmetic encode_pair store_transposed epilogue_pipeline stored pipeline loader roles;
        "hopper/mainloop/": interface mainloop_base register_mainloop wgmma_cases wgmma_16bit fp8;
        "hopper/mainloop/": mainloop_16bit mainloop_gathering mainloop_dequantizing mainloop_mixed_input;
        "hopper/mainloop/": mainloop_scaled_fp8 mainloop_blockwise_fp8;
    })
});
static PORTABLE: LazyLock<Handlebars> = LazyLock::new(|| {
    registry(&templates! {
        "portable/": kernel ptx arithmetic encode_pair store_transposed epilogue_pipeline stored loader mma roles;
        "portable/mainloop/": mainloop_16bit mainloop_dequantizing;
    })
});

fn render(backend: Backend, template: &str, parts: impl IntoIterator<Item = Value>) -> String {
    let holes: serde_json::Map<_, _> =
        parts.into_iter().filter_map(|part| part.as_object().cloned()).flatten().collect();
    let registry = if backend == Backend::Hopper { &HOPPER } else { &PORTABLE };
    registry.render(template, &holes).expect("every hole has a value")
}

/// The name of a plan's kernel.
pub fn entry(plan: &Plan) -> String {
    format!("grouptile_{}", cuda::identifier(&plan.formula.name))
}

pub fn kernel(plan: &Plan) -> String {
    let (variant, dock, halves) = (&plan.variant, &plan.dock, plan.formula.inputs[0].axes.halves());
    let common = json!({
        "entry": entry(plan),
        "arch": variant.arch.to_string(),
        "hopper": variant.backend == Backend::Hopper,
        "wgrad": variant.form == Form::Wgrad,
        "stored": variant.form == Form::Stored,
        "gathers": variant.gathers.is_some(),
        "narrow": variant.is_narrow(),
        "promotes": variant.promotes(),
        "upright": variant.is_upright(),
        "unpacks": variant.unpacks(),
        "widens": variant.widens(),
        "max_rows": plan.walk.max_rows,
        "product_halves": halves,
        "interleave": variant.interleave(),
        "woven": halves == 2 && variant.interleave() == 1 && variant.form == Form::Rows { transposed: true },
        "listed": variant.places(),
        "shared_bytes": plan.bytes_before_trays(),
        "slots": plan.reduce() != Some(Reduce::Atomic),
        "buffers": dock.buffers,
        "parcel": dock.parcel,
        "unit_bytes": dock.unit_bytes(),
        "fetched_bytes": dock.fetched_bytes(),
        "is_exposed": variant.promotes() || variant.unpacks() || plan.trays.bytes > 0,
        "unrolled": dock.unrolled,
    });
    let formats = variant.formats.into_iter().flatten().chain(plan.trays.trays.iter().map(|tray| tray.format));
    render(
        variant.backend,
        "kernel",
        [common, narrow::formats(formats), program::holes(plan)].into_iter().chain(
            plan.ring.iter().flat_map(|ring| wgmma::holes(plan, ring).into_iter().chain([gemm::holes(plan, ring)])),
        ),
    )
}

/// The CUDA C of the kernel that copies tensors between layouts.
pub fn repack() -> String {
    render(Backend::Portable, "repack", [types(), json!({ "run": REPACK_RUN, "threads": REPACK_THREADS })])
}

/// The CUDA C of the kernel that combines slots.
pub fn sum_slots() -> String {
    render(Backend::Portable, "sum_slots", [types(), json!({ "warps": SUM_WARPS, "max_folds": MAX_FOLDS })])
}

/// The kernels number the types as Rust does.
fn types() -> Value {
    json!({ "types": DType::ALL.iter().map(|dtype| format!("{dtype:?}")).collect::<Vec<_>>().join(", ") })
}
