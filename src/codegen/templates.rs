//! The CUDA templates. Rust computes every number, and a template has a named hole for each.

use handlebars::Handlebars;
use serde_json::Value;

/// Paths and texts of files in the `templates/` folder beside the file that calls this.
macro_rules! embed {
    ($($folder:literal: $($name:ident)*;)*) => {
        [$($((concat!($folder, stringify!($name)), include_str!(concat!("templates/", $folder, stringify!($name), ".cu"))),)*)*]
    };
}
pub(crate) use embed;

/// A set of templates that include each other by the file's name, or by its path where two folders have that name.
pub struct Templates(Handlebars<'static>);

impl Templates {
    /// The shared templates, and a back end's `own`.
    pub fn with(own: &[(&str, &str)]) -> Self {
        let shared = embed! {
            "": base common problem shared_memory gemm tile_scheduler timeline prefetch register_accumulators find_tile;
            "epilogue/": fragment math random factors aux_tensor reduce quantized_output epilogue epilogue_stages;
            "epilogue/rows_on_n/": epilogue_loop low_rank quantized_store reductions;
            "quantized/": formats encode operands promote expand dequantizers;
            "helpers/": convert repack transpose sum_slots compare quantize quantize_gathered dequantize route combine narrow;
        };
        let mut registry = Handlebars::new();
        registry.set_strict_mode(true);
        registry.register_escape_fn(handlebars::no_escape);
        for (path, text) in shared.iter().chain(own) {
            let name = &path[path.find("rows_on_").or(path.rfind('/').map(|slash| slash + 1)).unwrap_or(0)..];
            registry.register_template_string(name, text).expect("the templates are tested");
        }
        Self(registry)
    }

    /// Fills a template from several objects of holes.
    pub fn render(&self, template: &str, parts: impl IntoIterator<Item = Value>) -> String {
        self.0.render(template, &merged(parts)).expect("every hole has a value")
    }
}

/// One object with the entries of all.
pub fn merged(parts: impl IntoIterator<Item = Value>) -> Value {
    let entries = |part| if let Value::Object(entries) = part { Some(entries) } else { None };
    Value::Object(parts.into_iter().filter_map(entries).flatten().collect())
}
