//! What the back ends for cards with TMA share: a persistent kernel in which each warp has one role, with its loader,
//! its mainloop pipeline and its epilogue pipeline. They differ in how a consumer multiplies.

pub mod descriptors;
mod shared_memory;

pub use shared_memory::{Needs, WORK_QUEUE, fit, stored_block};

use super::{Templates, embed};

/// These templates, and a back end's `own`. It supplies `kernel`, `mainloop_base`, `consumer` and its mainloops.
pub fn templates(own: &[(&str, &str)]) -> Templates {
    let shared = embed! {
        "": ptx arithmetic encode_pair store_patch epilogue_pipeline stored;
        "": policy pipeline loader dequantizing_warpgroup roles;
    };
    Templates::with(&[&shared, own].concat())
}
