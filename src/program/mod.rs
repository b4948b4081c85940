//! A layer's forward or backward pass as a graph of operations over symbolic buffers.
//!
//! A [`Program`] is built from types and shapes alone, and belongs to no device.
//! [`cpu::execute`](crate::cpu::execute) interprets it, and [`Gpu::compile`](crate::gpu::Gpu::compile) turns it into
//! kernels that are then only bound and run.

mod activation;
mod bindings;
mod builder;
mod first;
mod fuse;
mod layer;
mod mlp;
mod moe;
mod narrow;
mod op;
mod single;
mod stages;
mod weight;

pub use bindings::{Binding, Bindings};
pub use layer::{Layer, Operation, Pass, Wanted};
pub(crate) use op::{Combine, Factor, Narrow, Op, Route, Scatter};
pub(crate) use stages::{first_stage, stages};

use crate::common::error::refuse;
use crate::{Call, Result, Tensor};

/// A tensor's memory, by its number in a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BufferId(pub usize);

/// Operations in the order in which they run, each reading the arguments and the buffers of those before it.
#[derive(Clone, Debug, Default)]
pub struct Program {
    /// The layout of each buffer. The arguments' tensors come first, in their order.
    pub(crate) buffers: Vec<Tensor<()>>,
    /// How many of the buffers are the arguments'.
    pub(crate) inputs: usize,
    pub(crate) arguments: Bindings<BufferId>,
    pub(crate) ops: Vec<Op>,
    pub(crate) results: Bindings<BufferId>,
    /// For each result, its rows for each row of the first argument, if it has a row axis.
    pub(crate) rows: Vec<Option<usize>>,
}

impl Program {
    /// The name, type and shape of each result.
    pub fn results(&self) -> Bindings<()> {
        self.results.map(|_| ())
    }

    /// Refuses arguments other than those that it was built for.
    pub(crate) fn check<D>(&self, arguments: &Bindings<D>) -> Result<()> {
        if arguments.signature() != self.arguments.signature() {
            refuse!(Argument, "the arguments differ from the program's in their names, order, layouts or numbers");
        }
        Ok(())
    }

    /// A program of one call, and the call's data in the order of the program's inputs.
    pub(crate) fn of_call<D: Clone>(call: &Call<D>) -> Result<(Self, Vec<D>)> {
        let (mut program, mut data) = (Self::default(), Vec::new());
        let call = call.try_map(|_, tensor| {
            data.push(tensor.data.clone());
            Ok(program.input(tensor))
        })?;
        for (name, output) in program.call(call.kernel().word(), call)? {
            program.result(&name, output, None);
        }
        Ok((program, data))
    }
}
