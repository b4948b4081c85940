//! Runs a program on PyTorch's CPU tensors, through the reference.
#![allow(unsafe_code)]

use std::borrow::Cow;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::torch::{Reader, Torch};
use crate::call::group_ends;
use crate::gpu::{Allocator, DevicePtr};
use crate::program::{Binding, Bindings, Program};
use crate::{Result, Tensor, cpu};

/// # Safety
/// The arguments, and what the allocator gives, must be host memory as large as their descriptions say.
pub unsafe fn run<A: Allocator>(
    build: impl FnOnce(&Bindings<Cow<[u8]>>) -> Result<Program>,
    arguments: &Bindings<DevicePtr>,
    allocator: &mut A,
) -> Result<Bindings<A::Memory>, A::Error> {
    // SAFETY: the caller vouches for the memory.
    let stacked = unsafe { read(arguments) };
    let program = build(&stacked)?;
    let Bindings(mut results) = allocator.blocking(|| cpu::execute(&program, &stacked))?;
    drop(stacked);
    let write = |bytes: &[u8], DevicePtr(to): DevicePtr| {
        if !bytes.is_empty() {
            // SAFETY: `to` is a dense tensor or matrix of so many bytes, and the arguments are no longer borrowed.
            unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), to as *mut u8, bytes.len()) };
        }
    };
    let written = Bindings(results.split_off(program.results.0.len()));
    for (name, _) in written.iter() {
        let (bytes, starts) = (&written.tensor(name)?.data, starts(arguments.required(name)?));
        bytes.chunks((bytes.len() / starts.len()).max(1)).zip(starts).for_each(|(matrix, to)| write(matrix, to));
    }
    let results = Bindings(results);
    let copies = results
        .tensors()
        .map(|result| allocator.allocate(&result.with_data(())).inspect(|&(to, _)| write(&result.data, to)));
    let mut copies = copies.collect::<Result<Vec<_>, _>>()?.into_iter();
    Ok(results.map(|_| copies.next().expect("each tensor has been copied").1))
}

/// The address of a tensor, or of each matrix of a list.
fn starts(binding: &Binding<DevicePtr>) -> Vec<DevicePtr> {
    match binding {
        Binding::Matrices(stack, offsets) => {
            offsets.iter().map(|&offset| DevicePtr(stack.data.0 + offset as u64)).collect()
        }
        _ => binding.tensors().map(|tensor| tensor.data).collect(),
    }
}

/// Borrows each tensor's bytes, and copies a list's matrices into one stack.
///
/// # Safety
/// The arguments must describe host memory that outlives `'a`.
unsafe fn read<'a>(arguments: &Bindings<DevicePtr>) -> Bindings<Cow<'a, [u8]>> {
    let bytes = |DevicePtr(start), count| match count {
        0 => &[][..],
        // SAFETY: the caller vouches for the memory.
        _ => unsafe { std::slice::from_raw_parts(start as *const u8, count) },
    };
    let mut all = Bindings::default();
    for (name, binding) in arguments.iter() {
        all = if let Binding::Matrices(stack, _) = binding {
            let span = Tensor { shape: [&[1], &stack.shape[1..]].concat(), ..stack.clone() }.span();
            let matrices: Vec<_> = starts(binding).into_iter().map(|start| bytes(start, span)).collect();
            let strides = [&[span / stack.dtype.size()], &stack.strides[1..]].concat();
            all.with(name, Tensor { strides, ..stack.with_data(Cow::Owned(matrices.concat())) })
        } else {
            all.and(
                Bindings::default().with(name, binding.clone()).map(|tensor| bytes(tensor.data, tensor.span()).into()),
            )
        };
    }
    all
}

/// Checks the offsets `offs`, which lie on the CPU.
#[pyfunction]
pub fn check_offsets<'py>(
    torch: &Torch,
    arguments: &Bound<'py, PyDict>,
    device: Bound<'py, PyAny>,
    rows: usize,
) -> PyResult<()> {
    let mut reader = Reader { torch, device, held: Vec::new() };
    // SAFETY: the reader has checked that this is a host tensor with memory, and holds it.
    let offsets = unsafe { read(&reader.bindings(arguments)?) };
    Ok(group_ends(&offsets.tensor("offs")?.view(), rows).map(drop)?)
}
