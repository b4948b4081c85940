// ---- The problem: sizes are arguments, so they never cause a compile ----

// In host memory. A kernel that finds bad offsets fills it in, and the host's next call reports it.
struct Fault { u32 raised, group; i32 start, end; u32 rows; };

struct Problem {
{{fields.Problem}}

  // The index of the group's matrix along the group axis of its tensor map.
  DEVICE u32 group_index(u32 group) const { return MAX_INDEXED_GROUPS ? group_indices[group] : group; }
};

// At most MAX_ROWS rows of one group, from column `col` on. The width is a cluster's or a warpgroup's, by context.
struct Tile { u32 group, col, row, rows; };

DEVICE u32 start_of(const Problem& p, u32 group) {
  group = min(group, p.groups);
  if (!group) return 0;
  return STORED && !p.ends ? p.rows : __ldg(ptr_add(p.ends, group - 1));
}

// A negative offset reads as a large one, so this refuses it too.
DEVICE bool is_valid_range(const Problem& p, u32 start, u32 end) { return start <= end && end <= p.rows; }

// A whole warp looks for the first group with bad offsets.
DEVICE void report_bad_offsets(const Problem& p) {
  for (u32 group = lane_id(); group - lane_id() < p.groups; group += 32) {
    u32 start = start_of(p, group), end = start_of(p, group + 1);
    u32 bad = __ballot_sync(ALL_LANES, !is_valid_range(p, start, end));
    if (lane_id() + 1 == __ffs(bad)) {
      p.fault->group = group, p.fault->start = start, p.fault->end = end, p.fault->rows = p.rows;
      __threadfence_system();
      p.fault->raised = 1;
    }
    if (bad) return;
  }
}

// The index of one half of a pair in a `2*col` tensor of `cols` pairs.
DEVICE u32 position(u32 cols, u32 col, u32 half) {
  constexpr u32 BLOCK = INTERLEAVE ? INTERLEAVE : 1;
  return INTERLEAVE ? (col / BLOCK * 2 + half) * BLOCK + col % BLOCK : half * cols + col;
}
