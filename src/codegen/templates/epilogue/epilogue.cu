// ---- The epilogue: {{name}} ----

struct Arguments {
{{fields.Arguments}}
};

{{#each aux_tensors}}
using {{name}}_aux = AuxTensor<{{dtype}}, {{halves}}, {{offset}}>;
{{/each}}
{{#each quantized_stores}}
using {{name}}_quantizer = QuantizedStore<{{format}}, {{halves}}, {{offset}}{{#if (eq keeps_bf16 true)}}, KeptBf16{{/if}}>;
{{/each}}

// Values that do not vary along both rows and columns. One warp computes them once a tile, during the mainloop.
constexpr bool HOISTS = {{hoists}};
struct alignas(8) Hoisted {
{{#each draws}}
  uint2 key{{this}}[ceil_div(WG_ROWS, 32) * 32];
{{/each}}
{{#each by_row.kept}}
  float {{name}}[ceil_div(WG_ROWS, 32) * 32];
{{/each}}
{{#each by_col.kept}}
  float {{name}}[WG_TILE_COLS];
{{/each}}
{{#each by_tile.kept}}
  float {{name}};
{{/each}}
};

DEVICE void hoist(const Arguments& arguments, const Problem& p, const Tile& tile, Hoisted& hoisted) {
{{#each by_tile.lines}}
  {{this}}
{{/each}}
{{#each by_tile.kept}}
  if (lane_id() == 0) hoisted.{{name}} = {{value}};
{{/each}}
{{#if by_col.kept}}
#pragma unroll{{#if (eq by_col.rolled true)}} 1{{/if}}
  for (u32 first = 0; first < WG_TILE_COLS; first += 32) {
    const u32 at = first + lane_id(), col = min(tile.col + at, p.cols - 1);
{{#each by_col.lines}}
    {{this}}
{{/each}}
{{#each by_col.kept}}
    hoisted.{{name}}[at] = {{value}};
{{/each}}
  }
{{/if}}
{{#if by_row.kept}}
#pragma unroll{{#if (eq by_row.rolled true)}} 1{{/if}}
  for (u32 first = 0; first < WG_ROWS; first += 32) {
    const u32 at = first + lane_id(), row = tile.row + min(at, tile.rows - 1);
{{#each by_row.lines}}
    {{this}}
{{/each}}
{{#each by_row.kept}}
    hoisted.{{name}}[at] = {{value}};
{{/each}}
  }
{{/if}}
{{#each draws}}
#pragma unroll 1
  for (u32 at = lane_id(); at < ceil_div(WG_ROWS, 32) * 32; at += 32)
    hoisted.key{{this}}[at] = row_key(arguments.random, {{this}}, tile.row + min(at, tile.rows - 1));
{{/each}}
}

struct Epilogue {
{{#each partials}}
  {{kind}} {{name}}_partial;
{{/each}}
{{#each quantized_stores}}
  {{name}}_quantizer {{name}}_pending;
{{/each}}

  DEVICE void compute(const ThreadCoord& coord, const Hoisted& hoisted, u32 buffer{{#if product}}, const float (*{{product}}_in)[8]{{/if}}) {
{{#each aux_tensors}}
{{#if (eq is_output true)}}
    {{name}}_aux::Values {{name}}_out;
{{else}}
    {{name}}_aux::Values {{name}}_in;
    {{name}}_aux::read(coord, buffer, {{name}}_in);
{{/if}}
{{/each}}
{{#each quantized_stores}}
    {{name}}_quantizer::Values {{name}}_out;
{{/each}}
#pragma unroll
    for (int i = 0; i < 8; ++i) {
{{#each by_element}}
      {{this}}
{{/each}}
    }
{{#each aux_tensors}}
{{#if (eq is_output true)}}
    {{name}}_aux::write(coord, buffer, {{name}}_out);
{{/if}}
{{/each}}
{{#each quantized_stores}}
    {{name}}_pending.write(coord, {{name}}_out);
{{/each}}
  }

  DEVICE void store_quantized(const Arguments& arguments, const ThreadCoord& coord) {
{{#each quantized_stores}}
    {{name}}_pending.flush(coord, arguments.{{name}}_destination);
{{/each}}
  }

  DEVICE void end_fragment(const Arguments& arguments, const ThreadCoord& coord, bool ends_subtile) {
{{#each quantized_stores}}
    {{name}}_pending.end_fragment(coord);
{{/each}}
{{#each partials}}
    {{#if (eq over_rows true)}}if (ends_subtile) {{/if}}{{name}}_partial.flush(coord, arguments.{{output}}_reduction);
{{/each}}
  }

{{#if (eq rows_on_m true)}}
  static DEVICE void init_quant_buffers(u32 thread) {
{{#each quantized_stores}}
    {{name}}_quantizer::init(thread);
{{/each}}
  }

{{/if}}
  static DEVICE void load_inputs(const Arguments& arguments, u32 buffer, EpiTileCoord coord, Barrier& barrier) {
{{#each aux_tensors}}
{{#if (eq is_output false)}}
    {{name}}_aux::load(arguments.{{name}}_map, buffer, coord, barrier);
{{/if}}
{{/each}}
  }

  static DEVICE void store_outputs(const Arguments& arguments, u32 buffer, EpiTileCoord coord) {
{{#each aux_tensors}}
{{#if (eq is_output true)}}
    {{name}}_aux::store(arguments.{{name}}_map, buffer, coord);
{{/if}}
{{/each}}
  }

  // Rows past the last group belong to no tile, and their outputs are zero.
  static DEVICE void clear_tail(const Arguments& arguments, const Problem& p, u64 thread, u64 threads) {
    const u32 end = min(start_of(p, p.groups), p.rows);
{{#each aux_tensors}}
{{#if (eq is_output true)}}
    clear_rows(arguments.{{name}}_memory, end, p.rows, thread, threads);
{{/if}}
{{/each}}
{{#each quantized_stores}}
    {{name}}_quantizer::clear(arguments.{{name}}_destination, p, end, thread, threads);
{{/each}}
  }
};
