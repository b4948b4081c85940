//! Refuses work that is too large for the host. Linux grants such allocations, and then kills the process.

use bytesize::ByteSize;
use sysinfo::System;

use crate::call::{Checked, Operands};
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::{Call, Result};

/// Fails if `bytes` are more than the host has. They are a float so that no product of sizes overflows.
pub fn reserve(bytes: f64, purpose: &str) -> Result<()> {
    match available() {
        Some(limit) if bytes > limit as f64 => {
            refuse!(
                Argument,
                "{purpose} would take about {} of memory, and {} is available",
                ByteSize(bytes as u64),
                ByteSize(limit)
            )
        }
        _ => Ok(()),
    }
}

/// The bytes of a call's tensors and outputs, and of the product that the CPU keeps between them.
pub fn of_call<D>(call: &Call<D>) -> Result<f64> {
    let mut bytes: f64 = call.outputs()?.iter().map(|(_, output)| output.span() as f64).sum();
    call.try_map(|_, tensor| {
        bytes += tensor.span() as f64;
        Ok(tensor.with_data(()))
    })?;
    let Checked { sizes, dtype, .. } = Checked::new(call, Environment::default())?;
    let cols = sizes.cols * call.epilogue.inputs()[0].axes.halves();
    let per_group = 64.0 * sizes.groups as f64;
    Ok(bytes + per_group + sizes.rows as f64 * cols as f64 * dtype.arithmetic().size() as f64)
}

/// The same on the CPU, which holds each low-precision operand twice more, and each such output once, as float32.
pub fn of_reference<D>(call: &Call<D>) -> Result<f64> {
    let Checked { formats, outputs, quantized, .. } = Checked::new(call, Environment::default())?;
    let counts = match &call.operands {
        Operands::Linear { x, w } => [x, w].map(|operand| operand.described().count()),
        Operands::Wgrad { dy, x } => [dy.count(), x.count()],
        Operands::Stored(_) => [0; 2],
    };
    let operands = formats.iter().zip(counts).filter_map(|(format, count)| format.map(|_| 8.0 * count as f64));
    let outputs =
        quantized.iter().zip(outputs).filter_map(|(parts, wide)| Some(parts.as_ref().and(wide)?.span() as f64));
    Ok(of_call(call)? + operands.chain(outputs).sum::<f64>())
}

/// The lesser of the kernel's estimate and the container's limit, if the host's memory is known.
fn available() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    // A container's free memory leaves out the page cache, which the kernel would give up.
    let limit = || system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    (system.total_memory() > 0).then(|| system.available_memory().min(limit()))
}
