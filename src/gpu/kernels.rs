//! The kernels that are loaded on one GPU.

use std::sync::Arc;

use crate::common::once::Once;
use crate::driver::{Device, Function};
use crate::jit::{self, Key, WarnOnce};
use crate::lower::Kernel;
use crate::{Error, Reduce, Result, backend};

/// A kernel that a [`Launch`](super::Launch) or an [`Executable`](super::Executable) enqueues.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launched {
    /// Its name, as a profiler shows it.
    pub name: String,
    /// `rows`, `wgrad`, `apply`, `route`, `combine`, `narrow`, `sum_slots`, `repack`, `amax`, `quantize` or `dequantize`.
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
    by_id: Once<usize, Arc<Loaded>>,
    /// Different kernel keys can come to the same text.
    functions: Once<Key, Function>,
}

impl Kernels {
    pub fn get(&self, device: &Device, kernel: &'static Kernel) -> Result<Arc<Loaded>> {
        self.by_id.get_or_try_init(&kernel.id(), || {
            warn_if_slow(kernel)?;
            let jit::Compiled { key, cubin, .. } = jit::compile(&kernel.cuda, device.arch)?;
            let load = || device.enter()?.load(&cubin, &kernel.name, kernel.threads, kernel.shared_bytes);
            let reduce = kernel.plan.as_ref().and_then(|plan| plan.reduce());
            let about = Launched { name: kernel.name.clone(), kind: kernel.kind, key, reduce };
            Ok(Arc::new(Loaded { function: self.functions.get_or_try_init(&key, load)?, about }))
        })
    }

    /// Loads each new kernel on a thread of its own. If one of the `needed` is new, the `likely` ones are loaded too,
    /// and their errors are left for their own time.
    pub fn load_all(
        &self,
        device: &Device,
        needed: &[&'static Kernel],
        likely: impl FnOnce() -> Vec<&'static Kernel>,
    ) -> Result<()> {
        let is_new = |kernel: &&'static Kernel| !self.by_id.contains(&kernel.id());
        if !needed.iter().any(is_new) {
            return Ok(());
        }
        let mut new: Vec<_> = needed.iter().copied().chain(likely()).filter(is_new).collect();
        new.sort_by_key(|kernel| kernel.id());
        new.dedup_by_key(|kernel| kernel.id());
        let pool = rayon::ThreadPoolBuilder::new().num_threads(new.len().max(1)).build();
        let pool = pool.map_err(|cause| Error::Unavailable(format!("cannot start threads to compile on: {cause}")))?;
        let outcomes =
            pool.broadcast(|thread| new.get(thread.index()).map(|kernel| (kernel.id(), self.get(device, kernel))));
        // A warning comes only once, so it cannot be left.
        let matters =
            |id, error: &Error| matches!(error, Error::Warning(_)) || needed.iter().any(|kernel| kernel.id() == id);
        let mut errors =
            outcomes.into_iter().flatten().filter_map(|(id, outcome)| outcome.err().filter(|error| matters(id, error)));
        errors.next().map_or(Ok(()), Err)
    }
}

/// Warns once if a GEMM has the portable back end only because its card's own is untested.
fn warn_if_slow(kernel: &Kernel) -> Result<()> {
    static SLOW: WarnOnce = WarnOnce::new();
    let by_default = kernel.plan.as_ref().filter(|plan| plan.gemm.is_some() && plan.key.lines.backend.is_none());
    let Some((arch, name)) = by_default.and_then(|plan| Some((plan.arch(), backend::untested(plan.arch())?))) else {
        return Ok(());
    };
    SLOW.warn(&format!(
        "GEMMs on this {arch} card use the portable back end, which is slow here. The back end `{name}` was written for \
         it, but has never run on one. To check it, run `GROUPTILE_BACKEND={name} grouptile doctor --self-test`, and if \
         that passes, keep the variable set. GROUPTILE_BACKEND=portable silences this warning."
    ))
}
