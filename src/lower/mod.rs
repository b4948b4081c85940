//! From a program to launches: which kernels run, on what grids and with what parameters. Addresses stay symbolic, so
//! nothing here needs a GPU, and `grouptile compile --step` finds the very kernels that a run will ask for.

mod call;
mod convert;
mod kernel;
mod legalize;
mod narrow;
mod operands;
mod pointer_array;
mod quantized;
mod reduce;
mod repack;
mod routing;

pub use kernel::Kernel;

use crate::call::{Checked, Side};
use crate::codegen::abi::{Packed, Value};
use crate::codegen::helpers::{Helper, NarrowKernel};
use crate::codegen::layout::{Address, Workspace};
use crate::codegen::{KernelKey, Shape, Written, cost};
use crate::common::environment::Environment;
use crate::program::{BufferId, Op, Program, Scatter};
use crate::quant::Quantized;
use crate::{Arch, Call, Result, Tensor, backend};

/// What a program is lowered for.
pub struct Target<'a> {
    pub arch: Arch,
    pub sms: u32,
    pub environment: Environment,
    pub tuning: Option<&'a dyn Tuning>,
}

pub trait Tuning {
    /// The call's kernel, once the schedule lines that it leaves open have been filled with any that are remembered.
    fn kernel_for(&self, checked: &mut Checked<Address>) -> Result<KernelKey>;
}

pub struct LoweredOp {
    pub steps: Vec<Step>,
    /// For slots, and for copies of tensors that a kernel cannot use as they lie.
    pub workspace_bytes: usize,
    /// The kernel that has the epilogue. There is none without columns.
    pub main: Option<(&'static Kernel, Shape)>,
}

pub enum Step {
    Fill { to: Address, value: f32, floats: usize },
    Launch { kernel: &'static Kernel, blocks: usize, cluster: Option<u32>, parameters: Vec<Packed> },
}

impl Step {
    pub fn helper(helper: Helper, blocks: usize, parameter: Value) -> Self {
        let kernel = Kernel::helper(helper);
        Self::Launch { kernel, blocks, cluster: None, parameters: kernel.pack(&[parameter]) }
    }
}

impl LoweredOp {
    pub fn kernels(&self) -> impl Iterator<Item = &'static Kernel> {
        self.steps.iter().filter_map(|step| if let Step::Launch { kernel, .. } = step { Some(*kernel) } else { None })
    }
}

impl Target<'_> {
    /// For finding kernels without a card. The number of multiprocessors only shapes their grids, except in an
    /// adapter's projection.
    pub const ANY_SMS: u32 = 1 << 10;

    /// Fuses what this target can, and lowers each operation that is left. `misalignments` are those of the first buffers.
    pub fn lower(&self, program: &mut Program, misalignments: &[u8]) -> Result<Vec<LoweredOp>> {
        let buffers = Buffers(misalignments);
        program.narrow_products(NarrowKernel::RANKS, |copy| routing::can_copy(copy, buffers));
        program.fuse_narrow_gradients();
        program.fuse_gathers(|call, source| self.gathers(call, &buffers.tensor(source)));
        program.fuse_projected_copies();
        program.fuse_routed_copy(|copy| routing::can_copy(copy, buffers));
        program.fuse_scatters();
        program.fuse_quantizers(|call| self.quantizes_last_output(call))?;
        program.overlap_narrow_gradients();
        program.ops.iter().map(|op| self.op(op, buffers)).collect()
    }

    /// Whether a GEMM can gather its rows, and gains by it. It copies them 16 bytes at a time, and counts the source's
    /// bytes in 31 bits. A pass that quantises them always gains. `dact` and `dw2` lose more than the copy costs.
    fn gathers(&self, call: &Call<BufferId>, source: &Tensor<Address>) -> bool {
        let is_addressable =
            source.data.is_aligned() && source.is_dense(0) && (1..1_000_000_000).contains(&source.count());
        let pays = |checked: Checked<BufferId>| {
            let Ok(key) = KernelKey::of(&checked, self.arch) else { return false };
            let is_wide = checked.sizes.cols * call.epilogue.inputs()[0].axes.halves() >= cost::COPIED_FROM_N;
            let is_slower = call.kernel() == crate::Kernel::Fc1 && key.gathers.is_some() && !key.small_batch && is_wide;
            !is_slower
        };
        is_addressable
            && source.dtype.size() == 2
            && source.shape[1].is_multiple_of(8)
            && (call.recipe(Side::B).is_some() || matches!(call.kernel(), crate::Kernel::Fc1 | crate::Kernel::Dw1))
            && Checked::new(call, self.environment).is_ok_and(pays)
    }

    /// Whether a call's kernel can write its last output quantised, without a second kernel.
    fn quantizes_last_output(&self, call: &Call<BufferId>) -> bool {
        let key = Checked::new(call, self.environment).and_then(|checked| KernelKey::of(&checked, self.arch));
        key.is_ok_and(|key| {
            matches!(key.outputs.last(), Some(Some(Written::Quantized(_))))
                && Kernel::planned(&call.epilogue, key).is_ok()
        })
    }

    fn op(&self, op: &Op, buffers: Buffers) -> Result<LoweredOp> {
        let (mut workspace, mut steps) = (Workspace::default(), Vec::new());
        match op {
            Op::Call { call, outputs, scatter, .. } => {
                let scatter = scatter.map(|Scatter { output, index }| Scatter {
                    output: buffers.address(output),
                    index: buffers.address(index),
                });
                let outputs: Vec<_> = outputs.iter().map(|&output| buffers.address(output)).collect();
                return call::lower(self, &call.try_map(|_, tensor| Ok(buffers.tensor(tensor)))?, &outputs, scatter);
            }
            Op::Narrow(pass) => return Ok(narrow::lower(pass, buffers, self)),
            Op::Route(route) => steps.push(routing::route(route, buffers, self)?),
            Op::Combine(combine) => steps.extend(routing::combine(combine, buffers, false)),
            Op::Quantize { x, recipe, tensor_scale, to, transposed } => {
                let (backend, x) = (backend::select(self.arch, self.environment.backend)?, buffers.tensor(x));
                let given = tensor_scale.as_ref().map(|scale| quantized::GivenScale::Tensor(buffers.tensor(scale)));
                let mut converter = convert::Converter { backend, workspace: &mut workspace, steps: &mut steps };
                let (source, to) = (convert::Source::whole("x", &x, *recipe), buffers.quantized(to)?);
                match transposed {
                    Some(transposed) => {
                        converter.quantize_both_ways(&source, [&to, &buffers.quantized(transposed)?])?
                    }
                    None => converter.quantize(&source, &to, given.as_ref())?,
                }
            }
            Op::Dequantize { from, to } => {
                steps.extend(convert::dequantize(&buffers.quantized(from)?, &buffers.tensor(to))?)
            }
        }
        Ok(LoweredOp { steps, workspace_bytes: workspace.bytes, main: None })
    }
}

/// Gives a program's buffers their symbolic addresses.
#[derive(Clone, Copy)]
struct Buffers<'a>(&'a [u8]);

impl Buffers<'_> {
    fn address(self, BufferId(buffer): BufferId) -> Address {
        Address::Buffer { buffer, offset: 0, misalignment: self.0.get(buffer).copied().unwrap_or(0) }
    }

    fn tensor(self, tensor: &Tensor<BufferId>) -> Tensor<Address> {
        tensor.with_data(self.address(tensor.data))
    }

    fn quantized(self, quantized: &Quantized<BufferId>) -> Result<Quantized<Address>> {
        quantized.try_map("", &mut |_, part| Ok(self.tensor(part)))
    }
}
