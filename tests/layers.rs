//! Each folder of `src/` is a layer, and imports only from those below it.

use std::collections::HashMap;
use std::fs;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// From the lowest to the highest.
const LAYERS: [&str; 16] = [
    "common", "quant", "ir", "lang", "call", "program", "cpu", "codegen", "backend", "lower", "jit", "driver", "gpu",
    "tune", "cli", "python",
];

const SRC: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/");

type Path = Vec<String>;

/// Every path in the code, also inside macros. `a::{b, c}` gives `a::b` and `a::c`.
fn paths(code: TokenStream, prefix: &[String], found: &mut Vec<Path>) {
    let (mut path, mut colons) = (Vec::new(), 0);
    for token in code {
        match token {
            TokenTree::Punct(punct) if punct.as_char() == ':' => {
                colons += 1;
                continue;
            }
            TokenTree::Ident(name) if colons == 2 => path.push(name.to_string()),
            TokenTree::Ident(name) => found.push(std::mem::replace(&mut path, [prefix, &[name.to_string()]].concat())),
            TokenTree::Group(list) if colons == 2 && list.delimiter() == Delimiter::Brace => {
                paths(list.stream(), &std::mem::take(&mut path), found)
            }
            TokenTree::Group(group) => paths(group.stream(), &[], found),
            _ => {}
        }
        colons = 0;
    }
    found.push(path);
}

/// The paths in a file, but for those of its unit tests, which may use any layer.
fn paths_in(text: &str) -> Vec<Path> {
    let mut found = Vec::new();
    paths(text.split("mod tests {").next().unwrap().parse().unwrap(), &[], &mut found);
    found
}

/// What is wrong with the imports of `file`, which is named from `src/`.
fn faults(file: &str, text: &str) -> Vec<String> {
    // `crate::Plan` stands for whatever `lib.rs` exports under that name.
    let exports = paths_in(&fs::read_to_string(format!("{SRC}lib.rs")).unwrap());
    let exports: HashMap<_, _> =
        exports.iter().filter(|path| path.len() > 1).map(|path| (&path[path.len() - 1], &path[0])).collect();
    let module: Path = file.trim_end_matches(".rs").trim_end_matches("/mod").split('/').map(str::to_owned).collect();
    let rank = |name: &str| LAYERS.iter().position(|&layer| layer == name);
    let back_end = |path: &[String]| {
        let folder =
            path.get(1).filter(|name| path[0] == "backend" && fs::exists(format!("{SRC}backend/{name}")).unwrap());
        folder.cloned()
    };
    let Some(own) = rank(&module[0]) else { return vec![format!("{file} is in no layer")] };

    let fault = |path: &Path| {
        if module[0] != "backend" && names_a_back_end(path) {
            return Some("asks which back end it has");
        }
        let supers = path.iter().take_while(|&name| name == "super").count();
        let target = match path.first()?.as_str() {
            "crate" => path[1..].to_vec(),
            "super" => [&module[..module.len().saturating_sub(supers)], &path[supers..]].concat(),
            _ => return None,
        };
        if rank(target.first()?).or_else(|| rank(exports.get(&target[0])?))? > own {
            return Some("imports from a higher layer");
        }
        (back_end(&module)? != back_end(&target)?).then_some("imports from another back end")
    };
    paths_in(text).iter().filter_map(|path| Some(format!("{file} {}: {}", fault(path)?, path.join("::")))).collect()
}

/// Whether the path is that of a variant, such as `BackendName::Hopper`.
fn names_a_back_end(path: &[String]) -> bool {
    path.windows(2).any(|pair| pair[0] == "BackendName" && pair[1].starts_with(char::is_uppercase) && pair[1] != "ALL")
}

#[test]
fn imports_point_down_and_no_back_end_knows_another() {
    let files = glob::glob(&format!("{}*/**/*.rs", glob::Pattern::escape(SRC))).unwrap().map(Result::unwrap);
    let files: Vec<_> = files.map(|file| file.to_str().unwrap()[SRC.len()..].to_owned()).collect();
    assert!(files.contains(&"backend/hopper/mod.rs".to_owned()));
    let found: Vec<_> =
        files.iter().flat_map(|file| faults(file, &fs::read_to_string(format!("{SRC}{file}")).unwrap())).collect();
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn a_wrong_import_is_found_however_it_is_spelt() {
    for (file, text) in [
        ("ir/graph.rs", "use crate::gpu::Gpu;"),
        ("ir/graph.rs", "use crate::{Result, jit::{self}};"),
        ("ir/graph.rs", "use crate::{DType, Plan};"),
        ("ir/mod.rs", "fn f() { assert!(super::cpu::run().is_ok()) }"),
        ("backend/hopper/wgmma.rs", "use super::super::portable::Portable;"),
        ("backend/portable/mod.rs", "use crate::backend::hopper;"),
        ("gpu/launch.rs", "const OURS: BackendName = BackendName::Hopper;"),
        ("unlisted/mod.rs", ""),
    ] {
        assert_eq!(faults(file, text).len(), 1, "{file}: {text}");
    }
}
