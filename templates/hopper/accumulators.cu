// The accumulators as asm operands: those of the panel's two halves in turn. A tile uses as many as it has rows.
#define TWO(n) "+f"(acc[0][n]), "+f"(acc[1][n])
#define EIGHT(n) TWO(n), TWO(n + 1), TWO(n + 2), TWO(n + 3), TWO(n + 4), TWO(n + 5), TWO(n + 6), TWO(n + 7)
#define ACCUMULATORS {{accumulators}}
{{#each heights}}
#define LOW_{{height}} {{low}}
#define HIGH_{{height}} {{high}}
{{/each}}

// One target of a stage's jump: its products, as one group.
#define CASE(label, slices) #label ": wgmma.fence.sync.aligned;" slices "wgmma.commit_group.sync.aligned; bra.uni DONE;"

DEVICE void await_all_stages(Accumulators& acc) { asm volatile("wgmma.wait_group.sync.aligned 0;" : ACCUMULATORS :: "memory"); }
