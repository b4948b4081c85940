//! Decides between the GPU and the CPU. Once a GPU is chosen, no failure leads back to the CPU.

use std::fmt;
use std::sync::Arc;

use super::arguments::Device;
use crate::common::error::refuse;
use crate::gpu::Gpu;
use crate::{DType, Error, Result};

pub enum Place {
    Gpu(Arc<Gpu>),
    /// With the reason, unless the user asked for it.
    Cpu(Option<String>),
}

/// The first GPU that `CUDA_VISIBLE_DEVICES` leaves.
pub fn open() -> Result<Arc<Gpu>> {
    Gpu::open(0)
}

/// Where a call with operands of this type runs.
pub fn choose(choice: Device, operands: Option<DType>) -> Result<Place> {
    match (choice, operands) {
        (Device::Cpu, _) => Ok(Place::Cpu(None)),
        (Device::Cuda, _) => open().map(Place::Gpu).or_else(|cause| refuse!(Unavailable, "`--device cuda`: {cause}")),
        (Device::Auto, Some(dtype @ (DType::F32 | DType::F64))) => {
            Ok(Place::Cpu(Some(format!("the operands are {dtype}, and the GPU takes bf16 or f16"))))
        }
        (Device::Auto, _) => match open() {
            Err(Error::Unavailable(reason)) => Ok(Place::Cpu(Some(reason))),
            opened => opened.map(Place::Gpu),
        },
    }
}

impl Place {
    pub fn gpu(self) -> Option<Arc<Gpu>> {
        if let Self::Gpu(gpu) = self { Some(gpu) } else { None }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gpu(gpu) => write!(f, "the GPU ({})", gpu.name()),
            Self::Cpu(None) => write!(f, "the CPU"),
            Self::Cpu(Some(reason)) => write!(f, "the CPU, because {reason}"),
        }
    }
}
