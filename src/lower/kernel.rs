//! A kernel's text, with all that is needed to load and launch it. Each is planned and emitted once in a process.

use std::sync::LazyLock;

use crate::codegen::abi::{Packed, Struct, Value};
use crate::codegen::helpers::Helper;
use crate::codegen::{Form, KernelKey, Plan, parameters};
use crate::common::once::Once;
use crate::{Epilogue, Result};

pub struct Kernel {
    /// Its entry point.
    pub name: String,
    /// Its word in `gt.record()`.
    pub kind: &'static str,
    pub cuda: String,
    pub threads: u32,
    pub shared_bytes: u32,
    /// Whether it waits for the kernel before it by itself, and so allows programmatic dependent launch.
    pub waits_for_previous: bool,
    /// A helper has none.
    pub plan: Option<Plan>,
    parameters: Vec<Struct>,
}

impl Kernel {
    pub fn planned(epilogue: &Epilogue, key: KernelKey) -> Result<&'static Self> {
        static ALL: LazyLock<Once<(blake3::Hash, KernelKey), &Kernel>> = LazyLock::new(Once::default);
        let key = (epilogue.identity(), key);
        ALL.get_or_try_init(&key, || {
            let plan = Plan::of(epilogue.formula(), key.1.clone())?;
            Ok(Box::leak(Box::new(Self {
                name: plan.entry(),
                kind: match plan.key.form {
                    Form::Rows { .. } => "rows",
                    Form::Wgrad => "wgrad",
                    Form::Stored => "apply",
                },
                cuda: plan.emit(),
                threads: plan.block.threads,
                shared_bytes: plan.shared_bytes(),
                waits_for_previous: plan.key.backend.launch_attributes(&plan).pdl,
                parameters: parameters::of_plan(&plan),
                plan: Some(plan),
            })))
        })
    }

    pub fn helper(helper: Helper) -> &'static Self {
        static ALL: LazyLock<Once<Helper, &Kernel>> = LazyLock::new(Once::default);
        let made = ALL.get_or_try_init(&helper, || {
            Ok(Box::leak(Box::new(Self {
                name: helper.entry(),
                kind: helper.kind(),
                cuda: helper.emit(),
                threads: helper.threads(),
                shared_bytes: 0,
                waits_for_previous: helper.waits_for_previous(),
                plan: None,
                parameters: vec![helper.parameter()],
            })))
        });
        made.expect("emitting cannot fail")
    }

    /// A number that no other kernel of this process has.
    pub fn id(&'static self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Takes a value for each parameter.
    pub(super) fn pack(&self, values: &[Value]) -> Vec<Packed> {
        assert_eq!(values.len(), self.parameters.len(), "the parameters of {}", self.name);
        self.parameters.iter().zip(values).map(|(parameter, value)| parameter.pack(value)).collect()
    }
}
