{{> base}}

// ---- The plan ----
//
// A *pair* is two columns of the product that the epilogue takes together, such as SwiGLU's gate and up. Each is a *half*.

constexpr bool WGRAD = {{wgrad}};  // a weight gradient: the groups divide K, not the output's rows
constexpr bool STORED = {{stored}};  // there is no GEMM: the epilogue reads a stored tensor
constexpr u32 MAX_ROWS = {{max_rows}};  // of a tile
constexpr u32 WG_ROWS = {{wg_rows}};  // the most that one warpgroup has of them
constexpr bool ROWS_ON_M = {{rows_on_m}};  // the rows lie on the MMA's M axis, and not on N as usual
constexpr u32 SUBTILE = {{subtile}};  // rows that share one slot of a reduction, counted from their group's first row
constexpr u32 PRODUCT_HALVES = {{product_halves}};  // 2 if the product's columns are pairs
constexpr u32 INTERLEAVE = {{interleave}};  // halves alternate in blocks of this many columns; with 0, all first halves come first
constexpr bool INTERLEAVED_N_MAJOR = {{interleaved_n_major}};  // a pair's halves are neighbours along the weights' contiguous axis
constexpr u32 MAX_INDEXED_GROUPS = {{max_indexed_groups}};  // for pointer-array weights; 0 if the matrices are stacked
constexpr bool SPANS_CLUSTER = {{spans_cluster}};  // a quantised output's scale covers the columns of both blocks of a cluster
constexpr u32 SHARED_BYTES = {{shared_bytes}};  // without the quantisation buffers, which follow

{{> ptx}}

{{> arithmetic}}

{{> problem}}

{{> fragment}}

{{> math}}

{{#if draws}}
{{> random}}

{{/if}}
{{> store_patch}}

{{> aux_tensor}}

{{#if formats}}
{{> formats}}

{{/if}}
{{#if quantized_stores}}
{{> encode}}

{{> quantized_output}}

{{> (lookup by_axis "quantized_store")}}

{{/if}}
{{#if partials}}
{{> reduce}}

{{> (lookup by_axis "reductions")}}

{{/if}}
{{#if low_rank}}
{{> factors}}

{{> (lookup by_axis "low_rank")}}

{{/if}}
{{> epilogue}}

{{> epilogue_stages}}

{{> (lookup by_axis "epilogue_loop")}}

{{> epilogue_pipeline}}
