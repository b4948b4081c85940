//! Strided tensors, wherever their bytes lie.

use crate::common::error::refuse;
use crate::{DType, Result};

/// A tensor whose bytes are `D`: a `&[u8]` or `Vec<u8>` on the host, or a [`DevicePtr`](crate::gpu::DevicePtr).
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor<D = Vec<u8>> {
    /// The bytes, from the first element on.
    pub data: D,
    /// The type of the elements.
    pub dtype: DType,
    /// The extent of each dimension, outermost first.
    pub shape: Vec<usize>,
    /// The distance between neighbours in each dimension, in elements.
    pub strides: Vec<usize>,
}

impl<D> Tensor<D> {
    /// A row-major tensor without gaps.
    pub fn new(data: D, dtype: DType, shape: &[usize]) -> Self {
        let mut strides = vec![1usize; shape.len()];
        for dim in (1..shape.len()).rev() {
            strides[dim - 1] = strides[dim].saturating_mul(shape[dim]);
        }
        Self { data, dtype, shape: shape.to_vec(), strides }
    }

    /// The same bytes with the last two dimensions swapped, as PyTorch's `mT`.
    pub fn transposed(mut self) -> Self {
        for dims in [&mut self.shape, &mut self.strides] {
            if let [.., a, b] = dims.as_mut_slice() {
                std::mem::swap(a, b);
            }
        }
        self
    }

    /// The same layout over other bytes.
    pub fn with_data<E>(&self, data: E) -> Tensor<E> {
        Tensor { data, dtype: self.dtype, shape: self.shape.clone(), strides: self.strides.clone() }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().fold(1, |count, &extent| count.saturating_mul(extent))
    }

    /// Whether the dimensions from number `first` on are row-major and without gaps.
    pub(crate) fn is_dense(&self, first: usize) -> bool {
        let dense = Tensor::new((), self.dtype, &self.shape).strides;
        self.count() == 0 || (first..dense.len()).all(|dim| self.shape[dim] == 1 || self.strides[dim] == dense[dim])
    }

    /// Bytes from the first element to the end of the last.
    pub fn span(&self) -> usize {
        if self.count() == 0 {
            return 0;
        }
        let reach = self.shape.iter().zip(&self.strides).map(|(extent, &stride)| (extent - 1).saturating_mul(stride));
        reach.fold(1, usize::saturating_add).saturating_mul(self.dtype.size())
    }
}

impl Tensor {
    /// A tensor of zeros. Fails if there is no memory for it.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut tensor = Self::new(Vec::new(), dtype, shape);
        let bytes = tensor.span();
        if tensor.data.try_reserve_exact(bytes).is_err() {
            refuse!(Argument, "there is not enough memory for a {dtype} tensor of shape {shape:?}");
        }
        tensor.data.resize(bytes, 0);
        Ok(tensor)
    }

    /// A tensor whose elements, in row-major order, are `element(0)`, `element(1)` and so on, rounded to `dtype`.
    pub fn from_fn(dtype: DType, shape: &[usize], mut element: impl FnMut(usize) -> f64) -> Result<Self> {
        let mut tensor = Self::zeros(dtype, shape)?;
        for (index, bytes) in tensor.data.chunks_exact_mut(dtype.size()).enumerate() {
            dtype.write(element(index), bytes);
        }
        Ok(tensor)
    }

    /// The `offs` of groups of these sizes: each one's end row.
    pub fn offsets(sizes: &[usize]) -> Result<Self> {
        let mut end = 0.0;
        Self::from_fn(DType::I32, &[sizes.len()], |group| {
            end += sizes[group] as f64;
            end
        })
    }
}

impl<D: AsRef<[u8]>> Tensor<D> {
    /// The tensor that the caller knows as `name`, if it has enough bytes.
    pub(crate) fn readable(&self, name: &str) -> Result<&Self> {
        let (has, needs) = (self.data.as_ref().len(), self.span());
        if has < needs {
            refuse!(Argument, "`{name}` has {has} bytes; its shape and strides need {needs}");
        }
        Ok(self)
    }

    /// Borrows the bytes.
    pub fn view(&self) -> Tensor<&[u8]> {
        self.with_data(self.data.as_ref())
    }

    /// The elements in row-major order.
    ///
    /// # Panics
    /// If `data` is shorter than [`span`](Self::span).
    pub fn values(&self) -> impl Iterator<Item = f64> + '_ {
        (0..self.count()).map(|index| self.at(self.offset(index)))
    }

    /// How many elements after the first lies the one at `index` in row-major order.
    pub(crate) fn offset(&self, mut index: usize) -> usize {
        let mut offset = 0;
        for (extent, stride) in self.shape.iter().zip(&self.strides).rev() {
            offset += index % extent * stride;
            index /= extent;
        }
        offset
    }

    /// The element that lies `offset` elements after the first.
    pub(crate) fn at(&self, offset: usize) -> f64 {
        self.dtype.read(&self.data.as_ref()[offset * self.dtype.size()..])
    }
}
