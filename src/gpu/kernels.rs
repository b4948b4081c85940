//! The kernels that are loaded on one GPU.

use std::sync::Arc;

pub use crate::codegen::helpers::Helper;
use crate::codegen::helpers::THREADS;
use crate::codegen::{Form, KernelKey, Plan};
use crate::driver::{Device, Function};
use crate::jit::{self, Key, Once};
use crate::{Epilogue, Reduce, Result};

/// A kernel that a [`Launch`](super::Launch) enqueues.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launched {
    /// Its name, as a profiler shows it.
    pub name: String,
    /// `rows`, `wgrad`, `apply`, `sum_slots`, `repack`, `amax`, `quantize` or `dequantize`.
    pub kind: &'static str,
    /// Its key in the cache.
    pub key: Key,
    /// How it ends its reductions, if it has any.
    pub reduce: Option<Reduce>,
}

pub struct Loaded {
    pub function: Function,
    pub about: Launched,
}

#[derive(Default)]
pub struct Kernels {
    /// So that a warm call neither plans nor emits.
    planned: Once<(blake3::Hash, KernelKey), Arc<(Plan, Loaded)>>,
    helpers: Once<Helper, Arc<Loaded>>,
    /// Different variants can come to the same text.
    functions: Once<Key, Function>,
}

impl Kernels {
    pub fn planned(&self, device: &Device, epilogue: &Epilogue, key: KernelKey) -> Result<Arc<(Plan, Loaded)>> {
        let key = (epilogue.identity(), key);
        self.planned.get_or_try_init(&key, || {
            let plan = Plan::of(epilogue.formula(), key.1.clone())?;
            let kind = match plan.key.form {
                Form::Rows { .. } => "rows",
                Form::Wgrad => "wgrad",
                Form::Stored => "apply",
            };
            let mut loaded =
                self.load(device, &plan.emit(), plan.entry(), kind, plan.block.threads, plan.shared_bytes())?;
            loaded.about.reduce = plan.reduce();
            Ok(Arc::new((plan, loaded)))
        })
    }

    pub fn helper(&self, device: &Device, helper: Helper) -> Result<Arc<Loaded>> {
        self.helpers.get_or_try_init(&helper, || {
            self.load(device, &helper.emit(), helper.entry(), helper.kind(), THREADS, 0).map(Arc::new)
        })
    }

    fn load(
        &self,
        device: &Device,
        cuda: &str,
        name: String,
        kind: &'static str,
        threads: u32,
        shared: u32,
    ) -> Result<Loaded> {
        let jit::Compiled { key, cubin, .. } = jit::compile(cuda, device.arch)?;
        let function = self.functions.get_or_try_init(&key, || device.enter()?.load(&cubin, &name, threads, shared))?;
        Ok(Loaded { function, about: Launched { name, kind, key, reduce: None } })
    }
}
