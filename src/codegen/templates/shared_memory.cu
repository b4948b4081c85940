// ---- Shared memory, as the planner laid it out ----

struct Shared {
{{#each shared_fields}}
  {{declaration}};
{{/each}}
};
{{#each shared_fields}}
static_assert(OFFSET_OF(Shared, {{name}}) == {{offset}});
{{/each}}
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ __align__(1024) Shared dynamic_shared[];
#define SHARED dynamic_shared[0]
