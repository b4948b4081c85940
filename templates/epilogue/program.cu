// ---- The epilogue: {{name}} ----

struct Arguments {
{{#each streams}}
  TensorMap {{name}}_map;
{{/each}}
{{#each streams}}
{{#if (eq is_output true)}}
  Plane {{name}}_plane;
{{/if}}
{{/each}}
{{#each trays}}
  Destination {{name}}_destination;
{{/each}}
{{#each vectors}}
  Vector {{this}}_vector;
{{/each}}
{{#each totals}}
  float* {{this}}_total;
{{/each}}
  Tile* trace;  // the walk, and the timeline: null unless the kernel is traced
  struct Log* log;
};

{{#each streams}}
using {{name}}_stream = Stream<{{dtype}}, {{halves}}, {{offset}}>;
{{/each}}
{{#each trays}}
using {{name}}_tray = Tray<{{format}}, {{halves}}, {{offset}}>;
{{/each}}

// What does not vary along both rows and columns. One warp computes it for each tile, while the product is under way.
constexpr bool HOISTS = {{hoists}};
struct alignas(8) Hoisted {
{{#each by_row.kept}}
  float {{name}}[ceil_div(MAX_ROWS, 32) * 32];
{{/each}}
{{#each by_col.kept}}
  float {{name}}[TILE_COLS];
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
  for (u32 first = 0; first < TILE_COLS; first += 32) {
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
  for (u32 first = 0; first < MAX_ROWS; first += 32) {
    const u32 at = first + lane_id(), row = tile.row + min(at, tile.rows - 1);
{{#each by_row.lines}}
    {{this}}
{{/each}}
{{#each by_row.kept}}
    hoisted.{{name}}[at] = {{value}};
{{/each}}
  }
{{/if}}
}

struct Epilogue {
{{#each partials}}
  {{kind}} {{name}}_partial;
{{/each}}
{{#each trays}}
  {{name}}_tray {{name}}_taken;
{{/each}}

  DEVICE void compute(const Site& site, const Hoisted& hoisted, u32 buffer{{#if product}}, const float (*{{product}}_in)[8]{{/if}}) {
{{#each streams}}
{{#if (eq is_output true)}}
    {{name}}_stream::Values {{name}}_out;
{{else}}
    {{name}}_stream::Values {{name}}_in;
    {{name}}_stream::read(site, buffer, {{name}}_in);
{{/if}}
{{/each}}
{{#each trays}}
    {{name}}_tray::Values {{name}}_out;
{{/each}}
#pragma unroll
    for (int i = 0; i < 8; ++i) {
{{#each by_element}}
      {{this}}
{{/each}}
    }
{{#each streams}}
{{#if (eq is_output true)}}
    {{name}}_stream::write(site, buffer, {{name}}_out);
{{/if}}
{{/each}}
{{#each trays}}
    {{name}}_tray::write(site, {{name}}_out);
{{/each}}
  }

  DEVICE void empty_trays(const Arguments& arguments, const Site& site) const {
{{#each trays}}
    {{name}}_taken.empty(site, arguments.{{name}}_destination);
{{/each}}
  }

  DEVICE void end_fragment(const Arguments& arguments, const Site& site, bool ends_subtile) {
{{#each trays}}
    {{name}}_taken.take();
{{/each}}
{{#each partials}}
    {{#if (eq over_rows true)}}if (ends_subtile) {{/if}}{{name}}_partial.flush(site, arguments.{{output}}_total);
{{/each}}
  }

  static DEVICE void fetch(const Arguments& arguments, u32 buffer, Spot spot, Barrier& barrier) {
{{#each streams}}
{{#if (eq is_output false)}}
    {{name}}_stream::fetch(arguments.{{name}}_map, buffer, spot, barrier);
{{/if}}
{{/each}}
  }

  static DEVICE void ship(const Arguments& arguments, u32 buffer, Spot spot) {
{{#each streams}}
{{#if (eq is_output true)}}
    {{name}}_stream::ship(arguments.{{name}}_map, buffer, spot);
{{/if}}
{{/each}}
  }

  // Rows past the last group belong to no tile, and their outputs are zero.
  static DEVICE void clear_tail(const Arguments& arguments, const Problem& p, u64 thread, u64 threads) {
    const u32 end = min(start_of(p, p.groups), p.rows);
{{#each streams}}
{{#if (eq is_output true)}}
    clear_rows(arguments.{{name}}_plane, end, p.rows, thread, threads);
{{/if}}
{{/each}}
{{#each trays}}
    {{name}}_tray::clear(arguments.{{name}}_destination, p, end, thread, threads);
{{/each}}
  }
};
