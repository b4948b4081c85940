//! The declarations of all kernels' parameters. `lower` gives the fields their values.

use super::Plan;
use super::abi::Struct;
use super::abi::Type::{self, Enum, F32, Pointer, U32, U64};
use super::helpers::MAX_REDUCTIONS;

/// Those of a kernel that has an epilogue: its tensors, the problem, and a GEMM's operands.
pub fn of_plan(plan: &Plan) -> Vec<Struct> {
    [arguments(plan), problem(plan)].into_iter().chain(plan.gemm.as_ref().map(|_| operands(plan))).collect()
}

/// A field of `Arguments`, with its index in the epilogue's list of that kind.
#[derive(Clone, Copy)]
pub enum Argument {
    AuxMap(usize),
    AuxMemory(usize),
    Destination(usize),
    Broadcast(usize),
    Reduction(usize),
    Random,
    LowRank,
}

/// The fields of `Arguments` that depend on the epilogue, with their names.
pub fn argument_fields(plan: &Plan) -> Vec<(String, Argument)> {
    let (epilogue, [inputs, outputs]) = (&plan.epilogue, plan.epilogue.stems());
    let aux = epilogue.aux.iter().enumerate();
    let aux =
        aux.map(|(at, aux)| (at, aux.is_output, if aux.is_output { &outputs[aux.index] } else { &inputs[aux.index] }));
    let mut fields: Vec<_> = aux.clone().map(|(at, _, stem)| (format!("{stem}_map"), Argument::AuxMap(at))).collect();
    fields.extend(
        aux.filter(|&(_, is_output, _)| is_output)
            .map(|(at, _, stem)| (format!("{stem}_memory"), Argument::AuxMemory(at))),
    );
    for (at, store) in epilogue.quantized.stores.iter().enumerate() {
        fields.push((format!("{}_destination", outputs[store.index]), Argument::Destination(at)));
    }
    for (at, &input) in epilogue.broadcasts.iter().enumerate() {
        fields.push((format!("{}_broadcast", inputs[input]), Argument::Broadcast(at)));
    }
    for (at, reduced) in epilogue.reductions.iter().enumerate() {
        fields.push((format!("{}_reduction", outputs[reduced.output]), Argument::Reduction(at)));
    }
    fields.extend(epilogue.is_random().then(|| ("random".to_owned(), Argument::Random)));
    fields.extend(plan.key.low_rank_in_epilogue().map(|_| ("low_rank".to_owned(), Argument::LowRank)));
    fields
}

fn arguments(plan: &Plan) -> Struct {
    let of = |field| match field {
        Argument::AuxMap(_) => plan.key.backend.tensor_map(),
        Argument::AuxMemory(_) => output_memory().into(),
        Argument::Destination(_) => destination().into(),
        Argument::Broadcast(_) => broadcast().into(),
        Argument::Reduction(_) => Pointer("float"),
        Argument::Random => random().into(),
        Argument::LowRank => low_rank().into(),
    };
    let fields = argument_fields(plan).into_iter();
    fields
        .fold(Struct::new("Arguments"), |all, (name, field)| all.with(of(field), &name, ""))
        .with(
            Pointer("Tile"),
            "trace",
            "the order of the tiles, and their times: both null unless the kernel is traced",
        )
        .with(Pointer("struct Log"), "log", "")
}

/// Those of its parameters, and those that the templates define whether or not a parameter has them.
pub fn types_of(plan: &Plan) -> Vec<Type> {
    let structs = of_plan(plan).into_iter().chain([output_memory(), broadcast()]);
    structs.map(Type::from).chain([plan.key.backend.tensor_map()]).collect()
}

fn output_memory() -> Struct {
    Struct::new("OutputMemory").with(Pointer("char"), "data", "").with(U64, "pitch", "")
}

fn broadcast() -> Struct {
    Struct::new("Broadcast")
        .with(Pointer("const void"), "data", "")
        .with(U64, "along across", "")
        .with(F32, "number", "")
}

fn random() -> Struct {
    Struct::new("Random").with(Pointer("const u32"), "seed", "two words").with(
        Pointer("const u32"),
        "rows",
        "null, or the number that each row draws with",
    )
}

fn low_rank() -> Struct {
    Struct::new("LowRank")
        .with(Pointer("const uint2"), "rows cols", "[rows, rank] and [groups, n, rank], in *quads* of four ranks")
        .with(U32, "row_pitch col_pitch group_pitch", "")
        .with(U32, "quads", "of a line, whose last is padded with zeros")
}

fn problem(plan: &Plan) -> Struct {
    Struct::new("Problem")
        .with(Pointer("const i32"), "ends", "each group's end row; null if all rows are one group")
        .with(Pointer("u32"), "counter", "of claimed tiles: 0 at the start, and left at 0")
        .with(Pointer("Fault"), "fault", "")
        .with(U32, "groups rows cols", "")
        .with(U32, "k", "K, or for a weight gradient the rows of one group's matrix")
        .with(U32, "ranks", "of a low-rank product")
        .with(U32, "col_tiles", "tiles across the columns, each as wide as a whole cluster's")
        .with(U32, "col_sets", "sets of columns, each of which one warp holds")
        .with(U32, "band", "row tiles in a band")
        .with(U32, "cluster", "blocks that share a tile's rows: 1 or 2")
        .with(U32.array(plan.key.max_indexed_groups() + 1), "group_indices", "for pointer-array weights")
}

fn operands(plan: &Plan) -> Struct {
    let [a, b] = plan.key.backend.operand_maps(plan);
    let maps = Struct::new("Operands").with(a.clone(), "a", "").with(b.clone(), "b", "");
    let maps = match plan.key.low_rank_in_mainloop() {
        Some(_) => maps.with(a, "factor_a", "").with(b, "factor_b", ""),
        None => maps,
    };
    let maps = if plan.key.small_batch { maps.with(prefetch(), "prefetch", "") } else { maps };
    if plan.key.gathers.is_some() {
        let gathered = Struct::new("Gathered").with(Pointer("const char"), "data", "");
        maps.with(gathered.with(Pointer("const i32"), "index", "").with(U32, "pitch", "in bytes"), "gathered", "")
    } else if plan.key.is_quantized() {
        let values = Struct::new("PackedValues").with(Pointer("const uint4"), "data", "").with(U32, "matrix line", "");
        let quantized = Struct::new("Quantized").with(values, "packed", "").with(scales(), "scales", "");
        maps.with(Type::from(quantized).array(2), "quantized", "A and B")
    } else {
        maps
    }
}

fn prefetch() -> Struct {
    Struct::new("Prefetch")
        .with(Pointer("const u8"), "ids", "")
        .with(Pointer("const char"), "weights", "")
        .with(U64, "id_stride matrix_stride piece_stride", "in bytes")
        .with(U32, "id_bytes", "")
        .with(U32, "choices", "the matrices to fetch from")
        .with(U32, "pieces piece_bytes", "of each, a block a piece")
}

fn scales() -> Struct {
    Struct::new("Scales").with(Pointer("void"), "data", "").with(Pointer("float"), "of_tensor", "").with(
        U32,
        "matrix line block shift tensor_stride half_stride line_stride",
        "",
    )
}

fn destination() -> Struct {
    let given = Struct::new("GivenScale").with(Pointer("const float"), "data", "").with(F32, "number", "");
    Struct::new("Destination")
        .with(Pointer("char"), "packed", "")
        .with(U64, "matrix pitch", "")
        .with(scales(), "scales", "")
        .with(given.with(U32, "stride", ""), "given", "")
        .with(U32, "carry", "is added to the bits of an amax, to round an e8m0 scale up")
}

pub fn repack() -> Struct {
    let layout = Struct::new("Layout")
        .with(Pointer("void"), "data", "")
        .with(U64, "batch_stride line_stride half_stride block_stride col_stride", "")
        .with(U32, "block", "")
        .with(Enum("Type"), "type", "");
    Struct::new("Copy").with(layout, "from to", "").with(U32, "batches lines halves cols by_line", "")
}

pub fn transpose() -> Struct {
    Struct::new("Transposition")
        .with(Pointer("const uint4"), "from", "")
        .with(Pointer("uint4"), "to", "")
        .with(U64, "from_batch from_pitch to_batch to_pitch", "in chunks")
        .with(U32, "batches", "")
        .with(U32, "across down", "the squares of one matrix of `from`")
}

pub fn sum_slots() -> Struct {
    let reduction = Struct::new("Reduction")
        .with(Pointer("const float"), "slots", "")
        .with(Pointer("void"), "results", "")
        .with(Pointer("const i32"), "index", "null, or the place of each result")
        .with(U64, "slot_stride result_stride", "in `slots`")
        .with(U32, "first_block width count is_amax", "")
        .with(Enum("Kind"), "kind", "")
        .with(Enum("Type"), "type", "");
    Struct::new("Reductions").with(Pointer("const i32"), "ends", "").with(U32, "groups rows subtile", "").with(
        Type::from(reduction).array(MAX_REDUCTIONS),
        "each",
        "",
    )
}

pub fn compare() -> Struct {
    Struct::new("Comparison").with(Pointer("const u16"), "a b", "").with(U64, "count", "").with(
        Pointer("u64"),
        "first",
        "",
    )
}

pub fn quantize() -> Struct {
    let output = Struct::new("Output")
        .with(destination(), "to", "")
        .with(U32, "width", "bytes to write of each line")
        .with(U32, "stores_whole", "runs are aligned");
    Struct::new("Pass")
        .with(Pointer("const Source"), "data", "")
        .with(U64, "matrix_stride outer_stride inner_stride", "")
        .with(Pointer("const i32"), "index", "null unless the outer axis is gathered rows")
        .with(Pointer("const i32"), "ends", "null unless it is rows in groups. Rows past the last group read as zeros.")
        .with(Pointer("u32"), "amaxes", "as bits; null if the scale is given")
        .with(U32, "groups lines length line_tiles k_tiles", "")
        .with(U32, "loads_whole", "runs are aligned")
        .with(random(), "random", "without a seed, values round to nearest")
        .with(U32, "place", "at which it draws")
        .with(output, "output transposed", "")
}

pub fn quantize_gathered() -> Struct {
    Struct::new("Pass")
        .with(Pointer("const uint4"), "data", "[rows, runs]")
        .with(Pointer("const u32"), "copies", "[rows, copies_each]: the lines that each row is written to")
        .with(U32, "rows runs copies_each threads_per_row", "")
        .with(U32, "width", "bytes to write of each line, with its padding")
        .with(destination(), "to", "")
}

pub fn dequantize() -> Struct {
    Struct::new("Pass")
        .with(Pointer("const u8"), "packed", "")
        .with(U64, "matrix_stride line_stride k_stride", "")
        .with(scales(), "scales", "")
        .with(Pointer("void"), "result", "")
        .with(U32, "matrices lines length", "")
        .with(Enum("Type"), "type", "")
}

pub fn route() -> Struct {
    Struct::new("Routing")
        .with(Pointer("const void"), "ids weights", "[tokens, top]")
        .with(U64.array(2), "id_strides weight_strides", "")
        .with(Pointer("i32"), "ends", "each group's end row")
        .with(Pointer("void"), "prob", "each row's weight")
        .with(Pointer("i32"), "tokens", "each row's token")
        .with(Pointer("i32"), "choices", "each row's choice")
        .with(Pointer("i32"), "rows", "each choice's row")
        .with(Pointer("const uint4"), "from", "the tokens")
        .with(Pointer("uint4"), "to", "a copy with a row for each choice")
        .with(U64, "from_pitch", "in chunks of 16 bytes")
        .with(U32, "chunks", "of a token, or 0 for no copy")
        .with(U32, "count", "of the choices")
        .with(U32, "top groups", "")
        .with(U32, "span", "the choices that one block places")
        .with(U32, "cluster", "its blocks")
        .with(U32, "weight_bytes", "")
}

pub fn combine() -> Struct {
    Struct::new("Combination")
        .with(Pointer("const void"), "from", "")
        .with(Pointer("const void"), "addend", "null, or laid out like `from` and added to it")
        .with(Pointer("const i32"), "index", "[rows, terms]; null if each row is its own source")
        .with(Pointer("void"), "to", "contiguous")
        .with(U64, "row_stride col_stride", "of `from`, in elements")
        .with(U32, "rows terms width", "")
        .with(Enum("Type"), "from_type to_type", "")
        .with(Enum("Mode"), "mode", "")
        .with(U32, "overlaps", "see `griddep_wait_unless`")
}

pub fn narrow() -> Struct {
    Struct::new("Narrow")
        .with(
            Pointer("const uint4"),
            "x other factor",
            "[rows, length], [rows, ranks] and [groups, ranks, length], in *chunks* of 8 padded with zeros",
        )
        .with(Pointer("const i32"), "index", "null, or each row's place in `x`")
        .with(Pointer("uint4"), "copy", "null, or where the gathered rows go")
        .with(Pointer("const i32"), "ends", "")
        .with(Pointer("u16"), "to gradient", "[rows, ranks] and [groups, ranks, length]")
        .with(Pointer("float2"), "slots", "[slabs, octets, rows, 8]")
        .with(Pointer("float4"), "gradient_slots", "")
        .with(Pointer("const void"), "scale", "null if it is `number`")
        .with(U64, "x_pitch other_pitch", "")
        .with(U64.array(2), "factor_pitches", "of its matrices and of their lines")
        .with(U64.array(3), "gradient_strides", "")
        .with(U32, "rows groups ranks length chunks slabs", "")
        .with(U32, "span", "the most rows of a part")
        .with(U32, "overlaps", "see `griddep_wait_unless`")
        .with(U32, "has_ranks_inner", "whether the factor's chunks run along its ranks")
        .with(Enum("Type"), "scale_type", "")
        .with(F32, "number", "")
}
