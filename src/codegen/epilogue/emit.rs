//! Fills `templates/epilogue/epilogue.cu`: the user's arithmetic, sorted into the loops where it belongs.

use std::collections::HashMap;

use serde_json::json;

use super::cuda::{Cuda, identifier, number};
use super::hoist::cost;
use super::{Onto, ReducedOutput};
use crate::codegen::{Form, Plan};
use crate::ir::listing::{Dialect, Names, Text, list};
use crate::ir::{Along, Formula, Graph, Level, Node, Value};

/// A hoisted loop of more instructions than this is not unrolled: the warp that runs it may have few registers.
const UNROLL_LIMIT: u32 = 16;

struct Writer<'a> {
    plan: &'a Plan,
    graph: &'a Graph,
    /// The stems of the tensors' names.
    inputs: Vec<String>,
    outputs: Vec<String>,
    cuda: Cuda,
    /// How the hoisted code refers to a value, and how the element loop does.
    in_hoist: HashMap<Value, Text>,
    in_loop: HashMap<Value, Text>,
}

pub fn stems(formula: &Formula, names: &mut Names) -> [Vec<String>; 2] {
    let inputs = formula.inputs.iter().map(|input| names.fresh(&identifier(&input.name))).collect();
    [inputs, formula.outputs.iter().map(|output| names.fresh(&identifier(&output.name))).collect()]
}

pub fn holes(plan: &Plan) -> serde_json::Value {
    let (formula, hoisted, mut names) = (&plan.epilogue.formula, &plan.epilogue.hoisted, Names::default());
    let [inputs, outputs] = stems(formula, &mut names);
    let mut writer = Writer {
        plan,
        graph: &formula.graph,
        inputs,
        outputs,
        cuda: Cuda::default(),
        in_hoist: HashMap::new(),
        in_loop: HashMap::new(),
    };
    let by_tile = writer.hoist(Level::Tile, &hoisted.by_tile, "");
    let by_col = writer.hoist(Level::Col, &hoisted.by_col, "[coord.tile_col(i)]");
    let by_row = writer.hoist(Level::Row, &hoisted.by_row, "[coord.tile_row(i)]");
    let (by_element, partials) = writer.element_loop(&mut names);

    let Writer { inputs, outputs, .. } = &writer;
    let aux_tensors = plan.epilogue.aux.iter().map(|aux| {
        let name = if aux.is_output { &outputs[aux.index] } else { &inputs[aux.index] };
        let (is_output, dtype) = (aux.is_output, aux.dtype.word());
        json!({ "name": name, "is_output": is_output, "dtype": dtype, "halves": aux.halves, "offset": aux.offset })
    });
    let quantized_stores = plan.epilogue.quantized.stores.iter().map(|store| {
        let (name, format) = (&outputs[store.index], store.format.word());
        json!({ "name": name, "format": format, "halves": store.halves, "offset": store.offset, "keeps_bf16": store.keeps_bf16 })
    });
    let read = formula
        .inputs
        .iter()
        .zip(inputs)
        .zip(formula.reads())
        .enumerate()
        .filter(|&(index, (_, read))| read || index == 0);
    let read: Vec<_> = read.map(|(_, ((input, name), _))| format!("{name}{}", input.axes)).collect();
    let written: Vec<_> =
        formula.outputs.iter().zip(outputs).map(|(output, name)| format!("{name}{}", output.axes)).collect();
    json!({
        "name": identifier(&formula.name),
        "signature": format!("{}({}) -> {}", identifier(&formula.name), read.join(", "), written.join(", ")),
        "product": (plan.key.form != Form::Stored).then(|| &inputs[0]),
        "aux_tensors": aux_tensors.collect::<Vec<_>>(),
        "quantized_stores": quantized_stores.collect::<Vec<_>>(),
        "cooperating_wgs": plan.epilogue.quantized.cooperating_wgs,
        "quant_buffer_bytes": plan.epilogue.quantized.buffer_bytes,
        "quant_warp_bytes": plan.epilogue.quantized.warp_bytes(),
        "spans_cluster": plan.epilogue.quantized.spans_cluster,
        "hoists": !hoisted.is_empty(),
        "draws": hoisted.draws,
        "by_tile": by_tile,
        "by_col": by_col,
        "by_row": by_row,
        "by_element": by_element,
        "partials": partials,
    })
}

fn declaration(name: &str, text: &Text) -> String {
    format!("const {} {name} = {};", if text.is_test { "bool" } else { "float" }, text.code)
}

impl Writer<'_> {
    /// One section of `hoist`. The element loop finds the `kept` values at `subscript`.
    fn hoist(&mut self, level: Level, kept: &[Value], subscript: &str) -> serde_json::Value {
        let (graph, formula) = (self.graph, &self.plan.epilogue.formula);
        let is_here = |value: Value| graph.axes(value).level() == level && graph.as_constant(value).is_none();
        // The tile's section also computes what the other two read.
        let mut roots = graph.reachable_until(&formula.roots(), is_here);
        roots.retain(|&value| is_here(value));

        let (mut lines, mut work) = (Vec::new(), 0);
        for value in graph.reachable_until(&roots, |value| !is_here(value)).into_iter().filter(|&value| is_here(value))
        {
            work += 1 + cost(graph, value);
            let text = match graph[value] {
                Node::Cols => Text::atom("float(p.cols)"),
                Node::Input { index, half } => {
                    let suffix = if formula.inputs[index].axes.halves() == 2 { ["_0", "_1"][half] } else { "" };
                    let name = self.cuda.variable(&format!("{}{suffix}", formula.inputs[index].name));
                    lines.push(declaration(&name, &Text::atom(self.load(index, half))));
                    Text::atom(name)
                }
                _ => continue,
            };
            self.in_hoist.insert(value, text);
        }
        let listed = list(graph, &roots, &mut self.in_hoist, &mut self.cuda);
        lines.extend(listed.iter().map(|line| declaration(&line.name, &line.text)));
        for root in roots {
            let text = &self.in_hoist[&root];
            if !text.code.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                let name = self.cuda.variable(graph.name(root).unwrap_or("t"));
                lines.push(declaration(&name, text));
                self.in_hoist.insert(root, Text { is_test: text.is_test, ..Text::atom(name) });
            }
        }
        let kept = kept.iter().map(|value| {
            let text = &self.in_hoist[value];
            self.in_loop.insert(*value, Text::atom(format!("hoisted.{}{subscript}", text.code)));
            json!({ "name": text.code, "value": number(text).code })
        });
        json!({ "kept": kept.collect::<Vec<_>>(), "lines": lines, "rolled": work > UNROLL_LIMIT })
    }

    fn load(&self, index: usize, half: usize) -> String {
        let (axes, name) = (self.plan.epilogue.formula.inputs[index].axes, &self.inputs[index]);
        let dtype = self.plan.key.inputs[index].expect("an input that is read is present").word().replace("bool", "u8");
        let along = match axes.along {
            Along::None => "0",
            Along::Group => "tile.group",
            Along::Row => "row",
        };
        let place = match (axes.level(), axes.halves()) {
            (Level::Col, 2) => format!(", {along}, position(p.cols, col, {half})"),
            (Level::Col, _) => format!(", {along}, col"),
            _ if axes.along == Along::None => String::new(),
            _ => format!(", {along}, 0"),
        };
        format!("load<{dtype}>(arguments.{name}_broadcast{place})")
    }

    /// The loop's statements, and the partial results that it adds to.
    fn element_loop(&mut self, names: &mut Names) -> (Vec<String>, Vec<serde_json::Value>) {
        let (graph, formula, mut draws) = (self.graph, &self.plan.epilogue.formula, Vec::new());
        for value in graph.reachable(&formula.roots()).into_iter().filter(|&value| graph.axes(value).is_element()) {
            let code = match graph[value] {
                Node::Input { index, half } => format!("{}_in[{half}][i]", self.inputs[index]),
                Node::Uniform(place) => {
                    let name = self.cuda.variable(graph.name(value).unwrap_or("u"));
                    let code =
                        format!("draw(hoisted.key{place}[coord.tile_row(i)], coord.tile.col + coord.tile_col(i))");
                    draws.push(declaration(&name, &Text::atom(code)));
                    name
                }
                _ => continue,
            };
            self.in_loop.insert(value, Text::atom(code));
        }
        // Each statement is `before`, a value, and `after`.
        let (mut statements, mut partials) = (Vec::new(), Vec::new());
        for ((index, output), stem) in formula.outputs.iter().enumerate().zip(&self.outputs) {
            let reduced = self.plan.epilogue.reductions.iter().find(|reduced| reduced.output == index);
            let store_rounds =
                self.plan.epilogue.quantized.stores.iter().any(|store| store.index == index && store.keeps_bf16);
            for (half, &value) in output.values.iter().enumerate() {
                let Some(reduced) = reduced else {
                    let value = if store_rounds { graph.operands(value)[0] } else { value };
                    statements.push((format!("{stem}_out[{half}][i] = "), value, ";"));
                    continue;
                };
                let name = if output.values.len() == 2 { names.fresh(&format!("{stem}_{half}")) } else { stem.clone() };
                statements.push((format!("{name}_partial.add(coord, i, "), value, ");"));
                let kind = partial_type(reduced, output.values.len(), half);
                partials.push(
                    json!({ "name": name, "output": stem, "kind": kind, "over_rows": reduced.onto != Onto::Row }),
                );
            }
        }
        let roots: Vec<_> = statements.iter().map(|&(_, value, _)| value).collect();
        let listed = list(graph, &roots, &mut self.in_loop, &mut self.cuda);
        let statements = statements
            .iter()
            .map(|(before, value, after)| format!("{before}{}{after}", number(&self.in_loop[value]).code));
        let lines = listed.iter().map(|line| declaration(&line.name, &line.text));
        (draws.into_iter().chain(lines).chain(statements).collect(), partials)
    }
}

fn partial_type(
    &ReducedOutput { reduction, onto, by_group, .. }: &ReducedOutput,
    halves: usize,
    half: usize,
) -> String {
    match onto {
        Onto::Row => format!("RowReduction<{reduction:?}>"),
        Onto::Col => format!("ColReduction<{reduction:?}, {by_group}, {halves}, {half}>"),
        Onto::Whole => format!("ScalarReduction<{reduction:?}, {by_group}>"),
    }
}
