//! Enqueues a prepared call. The structs that it writes are those of the templates, field for field.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::kernels::{Launched, Loaded};
use super::operands::Readied;
use super::parameters::{Draft, Struct, TensorMap};
use super::totals::Fold;
use super::{DevicePtr, Gpu, Stream};
use crate::call::Sizes;
use crate::codegen::helpers::{ELEMENTS_PER_WARP, MAX_REDUCTIONS, THREADS};
use crate::codegen::layout::{ALIGNMENT, Address, Layout};
use crate::codegen::{Descriptor, LaunchAttributes, Plan, Shape, TmaMap};
use crate::common::error::refuse;
use crate::driver::{Current, Grid};
use crate::ir::Reduction;
use crate::{Arch, Result, Tensor};

const NULL: DevicePtr = DevicePtr(0);

/// A checked call whose kernels are loaded. It can be run any number of times.
pub struct Launch {
    pub(super) gpu: Arc<Gpu>,
    pub(super) steps: Vec<Step>,
    pub(super) outputs: Vec<(String, Tensor<()>)>,
    pub(super) workspace_bytes: usize,
}

pub enum Step {
    Repack { kernel: Arc<Loaded>, from: Layout, to: Layout, lines_innermost: bool },
    Fill { to: Address, value: f32, floats: usize },
    Convert { kernel: Arc<Loaded>, grid: Grid, pass: Draft },
    Main(Box<Main>),
    Fold { kernel: Arc<Loaded>, folds: Vec<Fold>, ends: Option<Address>, sizes: Sizes },
}

/// The kernel that has the epilogue.
pub struct Main {
    pub kernel: Arc<(Plan, Loaded)>,
    pub shape: Shape,
    pub ends: Option<Address>,
    pub bindings: Bindings,
}

/// The main kernel's tensors, in the plan's order.
#[derive(Default)]
pub struct Bindings {
    pub operands: Option<Readied>,
    /// The one of them whose rows are gathered, and the index.
    pub gathered: Option<(Layout, DevicePtr)>,
    pub streams: Vec<Layout>,
    /// A `Destination` for each tray.
    pub trays: Option<Draft>,
    pub vectors: Vec<Vector>,
    pub deposits: Vec<Address>,
    /// For listed matrices, where each lies along the group axis of its map.
    pub places: Vec<usize>,
}

pub enum Vector {
    Number(f32),
    Tensor(Layout),
}

impl Launch {
    /// The name, type and shape of each output, in the epilogue's order. Each is contiguous.
    pub fn outputs(&self) -> &[(String, Tensor<()>)] {
        &self.outputs
    }

    /// The scratch memory that a run needs, for slots and copies. It is often 0.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// The kernels that a run enqueues, in order.
    pub fn kernels(&self) -> impl Iterator<Item = &Launched> {
        self.steps.iter().filter_map(|step| match step {
            Step::Repack { kernel, .. } | Step::Convert { kernel, .. } | Step::Fold { kernel, .. } => {
                Some(&kernel.about)
            }
            Step::Main(main) => Some(&main.kernel.1.about),
            Step::Fill { .. } => None,
        })
    }

    /// There is none without columns.
    pub(super) fn main(&self) -> Option<&Main> {
        self.steps.iter().find_map(|step| if let Step::Main(main) = step { Some(&**main) } else { None })
    }

    /// Enqueues the call on `stream`, without waiting for anything. The stream may be capturing a graph.
    ///
    /// Neither the outputs nor the workspace need to be initialised. All must start at multiples of 16 bytes.
    ///
    /// # Safety
    /// The call's tensors, `outputs` and `workspace` must be memory of this GPU, as large as their descriptions say,
    /// and stay so until the stream has run the call. What is written must overlap nothing else, but for a weight
    /// gradient and its `onto`. `stream` must belong to the GPU's primary context.
    pub unsafe fn run(&self, outputs: &[DevicePtr], workspace: DevicePtr, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.run_traced(outputs, workspace, stream, [NULL; 2]) }
    }

    /// # Safety
    /// As for [`run`](Self::run). If the kernel is traced, `trace` must be room for all of its tiles, and a log.
    pub(super) unsafe fn run_traced(
        &self,
        outputs: &[DevicePtr],
        workspace: DevicePtr,
        stream: Stream,
        trace: [DevicePtr; 2],
    ) -> Result<()> {
        if outputs.len() != self.outputs.len() {
            refuse!(Argument, "{} output addresses were given; expected {}", outputs.len(), self.outputs.len());
        }
        let names = self.outputs.iter().map(|(name, _)| name.as_str()).chain(["workspace"]);
        for (name, DevicePtr(address)) in names.zip(outputs.iter().chain([&workspace])) {
            if address % ALIGNMENT as u64 != 0 {
                refuse!(Argument, "`{name}` starts at {address:#x}; expected a multiple of {ALIGNMENT}");
            }
        }
        let current = self.gpu.device.enter()?;
        // SAFETY: the caller vouches for the stream.
        let id = unsafe { current.identify(stream) }?;
        // SAFETY: as above.
        let counter = unsafe { self.gpu.scratch.counter(&current, stream, id) }?;
        // Not every driver can capture an overlap in a graph.
        let overlaps = id.is_some() && self.gpu.arch() == Arch::Sm90;
        let run = Run { launch: self, current: &current, outputs, workspace, counter, trace, overlaps };
        for step in &self.steps {
            let (kernel, (grid, mut parameters)) = match step {
                Step::Fill { to, value, floats } => {
                    // SAFETY: `to` lies in an output or in the workspace, for which the caller vouches.
                    unsafe { current.fill(run.resolve(*to), value.to_bits(), *floats, stream) }?;
                    continue;
                }
                Step::Repack { kernel, from, to, lines_innermost } => {
                    (&**kernel, run.repack(from, to, *lines_innermost))
                }
                Step::Convert { kernel, grid, pass } => (&**kernel, (*grid, vec![run.complete(pass)])),
                Step::Main(main) => (&main.kernel.1, run.main(main)?),
                Step::Fold { kernel, folds, ends, sizes } => (&**kernel, run.fold(folds, *ends, *sizes)),
            };
            let parameters: Vec<_> = parameters.iter_mut().map(Struct::finish).collect();
            // SAFETY: the parameters mirror the template's, and name only memory for which the caller vouches.
            unsafe { current.launch(kernel.function, grid, stream, &parameters) }?;
        }
        Ok(())
    }
}

/// A launch with its addresses known.
struct Run<'a> {
    launch: &'a Launch,
    current: &'a Current,
    outputs: &'a [DevicePtr],
    workspace: DevicePtr,
    counter: DevicePtr,
    trace: [DevicePtr; 2],
    /// Whether a kernel that can may start while the one before it finishes.
    overlaps: bool,
}

/// A kernel's grid and parameters.
type Order = (Grid, Vec<Struct>);

impl Run<'_> {
    fn resolve(&self, address: Address) -> DevicePtr {
        match address {
            Address::Given(pointer) => pointer,
            Address::Output(index) => self.outputs[index],
            Address::Workspace(offset) => DevicePtr(self.workspace.0 + offset as u64),
            Address::Zeros => DevicePtr(self.counter.0 + 16),
        }
    }

    fn or_null(&self, address: Option<Address>) -> DevicePtr {
        address.map_or(NULL, |address| self.resolve(address))
    }

    fn complete(&self, draft: &Draft) -> Struct {
        let mut whole = Struct::default();
        whole.draft(draft, |address| self.resolve(address));
        whole
    }

    fn describe(&self, descriptor: Descriptor, to: &mut Struct) -> Result<()> {
        match descriptor {
            Descriptor::Tma(TmaMap { address, element_bytes, rank, extents, strides, box_extents }) => {
                let (extents, strides, box_extents) = (&extents[..rank], &strides[1..rank], &box_extents[..rank]);
                to.map(self.current.tensor_map(self.resolve(address), element_bytes, extents, strides, box_extents)?)
            }
            Descriptor::Unused => to.map(TensorMap::default()),
            Descriptor::Strided { address, strides, width, element_bytes } => {
                to.pointer(self.resolve(address)).longs(&strides).words(&[width, element_bytes])
            }
        };
        Ok(())
    }

    fn main(&self, Main { kernel, shape, ends, bindings }: &Main) -> Result<Order> {
        let plan = &kernel.0;
        let backend = plan.key.backend;
        let mut arguments = Struct::default();
        for layout in &bindings.streams {
            self.describe(backend.aux_descriptor(layout), &mut arguments)?;
        }
        for (layout, _) in bindings.streams.iter().zip(&plan.epilogue.aux).filter(|(_, stream)| stream.is_output) {
            arguments.pointer(self.resolve(layout.address)).longs(&[layout.line.stride * layout.dtype.size()]);
        }
        if let Some(trays) = &bindings.trays {
            arguments.draft(trays, |address| self.resolve(address));
        }
        for vector in &bindings.vectors {
            let (data, strides, number) = match vector {
                Vector::Number(number) => (NULL, [0, 0], *number),
                Vector::Tensor(layout) => (self.resolve(layout.address), [layout.line.stride, layout.col.stride], 0.0),
            };
            arguments.pointer(data).longs(&strides).float(number).align(8);
        }
        for &deposits in &bindings.deposits {
            arguments.pointer(self.resolve(deposits));
        }
        arguments.pointer(self.trace[0]).pointer(self.trace[1]);

        let (mut problem, sizes) = (Struct::default(), shape.sizes);
        problem.pointer(self.or_null(*ends)).pointer(self.counter).pointer(self.launch.gpu.scratch.fault());
        problem.words(&[sizes.groups, sizes.rows, sizes.cols, sizes.k, shape.col_tiles, shape.col_sets, shape.band]);
        problem.words(&[shape.cluster as usize]);
        problem.words(&bindings.places).words(&vec![0; plan.key.max_indexed_groups() + 1 - bindings.places.len()]);

        let mut parameters = vec![arguments, problem];
        if let Some(Readied { layouts, quantized }) = &bindings.operands {
            let mut operands = Struct::default();
            for descriptor in backend.operand_descriptors(plan, shape, layouts) {
                self.describe(descriptor, &mut operands)?;
            }
            if let Some((source, index)) = bindings.gathered {
                let pitch = source.col.extent * source.dtype.size();
                operands.pointer(self.resolve(source.address)).pointer(index).words(&[pitch]);
            }
            if let Some(quantized) = quantized {
                operands.draft(quantized, |address| self.resolve(address));
            }
            parameters.push(operands);
        }
        let LaunchAttributes { clusters, pdl } = backend.launch_attributes(plan);
        let (cluster, overlaps) = (clusters.then_some(shape.cluster), self.overlaps && pdl);
        Ok((Grid { blocks: shape.blocks, cluster, overlaps }, parameters))
    }

    fn repack(&self, from: &Layout, to: &Layout, lines_innermost: bool) -> Order {
        let mut copy = Struct::default();
        for Layout { address, dtype, batch, line, col, half, pairs } in [from, to] {
            let block = pairs.block(col.extent);
            copy.pointer(self.resolve(*address));
            copy.longs(&[batch.stride, line.stride, half.stride, 2 * block * col.stride, col.stride]);
            copy.words(&[block, *dtype as usize]);
        }
        let [batches, lines, halves, cols] = [to.batch, to.line, to.half, to.col].map(|dimension| dimension.extent);
        copy.words(&[batches, lines, halves, cols, lines_innermost.into()]);
        let (inner, outer) = if lines_innermost { (lines, cols) } else { (cols, lines) };
        let warps = batches * outer * halves * inner.div_ceil(ELEMENTS_PER_WARP as usize);
        (Grid { blocks: warps.div_ceil(THREADS as usize / 32), ..Grid::default() }, vec![copy])
    }

    fn fold(&self, folds: &[Fold], ends: Option<Address>, sizes: Sizes) -> Order {
        let (mut all, mut blocks) = (Struct::default(), 0);
        all.pointer(self.or_null(ends)).words(&[sizes.groups, sizes.rows]);
        // The spare entries repeat the last, and start past the grid's end.
        for index in 0..MAX_REDUCTIONS {
            let fold = &folds[index.min(folds.len() - 1)];
            let is_amax = usize::from(fold.reduction == Reduction::Amax);
            all.pointer(self.resolve(fold.slots)).pointer(self.resolve(fold.results));
            all.longs(&[fold.slot_stride, fold.result_stride]);
            all.words(&[blocks, fold.width, fold.count, is_amax, fold.kind as usize, fold.dtype as usize]);
            blocks += if index < folds.len() { fold.lines(sizes.groups) * fold.width.div_ceil(32) } else { 0 };
        }
        (Grid { blocks, cluster: None, overlaps: self.overlaps }, vec![all])
    }
}
