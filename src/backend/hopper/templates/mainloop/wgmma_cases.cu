{{> register_mainloop}}

// The accumulators as asm operands, alternating between the two halves. A tile uses as many as it has rows.
#define TWO(n) "+f"(acc[0][n]), "+f"(acc[1][n])
#define EIGHT(n) TWO(n), TWO(n + 1), TWO(n + 2), TWO(n + 3), TWO(n + 4), TWO(n + 5), TWO(n + 6), TWO(n + 7)
#define ACCUMULATORS {{accumulators}}
{{#each heights}}
#define LOW_{{height}} {{low}}
#define HIGH_{{height}} {{high}}
{{/each}}

// One target of the jump that picks a k-tile's wgmma instructions. They are committed as one group.
#define CASE(label, k_steps) #label ": wgmma.fence.sync.aligned;" k_steps "wgmma.commit_group.sync.aligned; bra.uni DONE;"

DEVICE void wgmma_wait_all(Accumulators& acc) { asm volatile("wgmma.wait_group.sync.aligned 0;" : ACCUMULATORS :: "memory"); }
