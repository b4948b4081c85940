//! The grouped products, in float32 or float64.

use std::ops::Range;

use ndarray::{Array2, LinalgScalar};
use rayon::prelude::*;

use super::{CHUNK, View, split_off};
use crate::{DType, Result, Tensor};

trait Float: LinalgScalar + Send + Sync + Into<f64> {
    fn narrow(value: f64) -> Self;
}

impl Float for f32 {
    fn narrow(value: f64) -> Self {
        value as f32
    }
}

impl Float for f64 {
    fn narrow(value: f64) -> Self {
        value
    }
}

/// A matrix inside a tensor.
#[derive(Clone, Copy)]
struct Block<'a> {
    tensor: &'a View<'a>,
    start: usize,
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Block<'a> {
    fn rows(tensor: &'a View<'a>, rows: &Range<usize>) -> Self {
        let strides = [tensor.strides[0], tensor.strides[1]];
        Self { tensor, start: rows.start * strides[0], shape: [rows.len(), tensor.shape[1]], strides }
    }

    fn transposed(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]], ..self }
    }

    fn gather<T: Float>(self, rows: Range<usize>) -> Array2<T> {
        Array2::from_shape_fn((rows.len(), self.shape[1]), |(i, j)| {
            T::narrow(self.tensor.at(self.start + (rows.start + i) * self.strides[0] + j * self.strides[1]))
        })
    }
}

/// `x @ w[group].T`, as `[rows, n]`.
pub fn linear<'a>(x: &'a View<'a>, w: &'a View<'a>, groups: &[Range<usize>]) -> Result<Tensor> {
    let weights = |group: usize| {
        let (shape, strides) = ([w.shape[1], w.shape[2]], [w.strides[1], w.strides[2]]);
        Block { tensor: w, start: group * w.strides[0], shape, strides }
    };
    let factors = groups.iter().enumerate().map(|(group, rows)| (Block::rows(x, rows), weights(group)));
    stack(x.dtype, [x.shape[0], w.shape[1]], factors)
}

/// `dy.T @ x` for each group, as `[groups * n, k]`.
pub fn wgrad<'a>(dy: &'a View<'a>, x: &'a View<'a>, groups: &[Range<usize>]) -> Result<Tensor> {
    let factors = groups.iter().map(|rows| (Block::rows(dy, rows).transposed(), Block::rows(x, rows).transposed()));
    stack(x.dtype, [groups.len() * dy.shape[1], x.shape[1]], factors)
}

/// Each `a @ b.T`, one under the other, and zeros below the last.
fn stack<'a>(dtype: DType, shape: [usize; 2], factors: impl Iterator<Item = (Block<'a>, Block<'a>)>) -> Result<Tensor> {
    let mut product = Tensor::zeros(dtype.arithmetic(), &shape)?;
    let (pitch, mut rest) = (shape[1] * product.dtype.size(), product.data.as_mut_slice());
    let tasks: Vec<_> = factors.map(|(a, b)| (a, b, split_off(&mut rest, a.shape[0] * pitch))).collect();
    tasks.into_par_iter().filter(|(.., bytes)| !bytes.is_empty()).for_each(|(a, b, bytes)| match dtype {
        DType::F64 => multiply::<f64>(a, b, DType::F64, bytes),
        _ => multiply::<f32>(a, b, DType::F32, bytes),
    });
    Ok(product)
}

fn multiply<T: Float>(a: Block, b: Block, dtype: DType, product: &mut [u8]) {
    let b = b.gather::<T>(0..b.shape[0]);
    product.par_chunks_mut(CHUNK * b.nrows() * dtype.size()).enumerate().for_each(|(chunk, bytes)| {
        let a = a.gather::<T>(chunk * CHUNK..a.shape[0].min((chunk + 1) * CHUNK));
        for (&value, bytes) in a.dot(&b.t()).iter().zip(bytes.chunks_exact_mut(dtype.size())) {
            dtype.write(value.into(), bytes);
        }
    });
}
