// Passes everything on to the NVRTC at REAL, which it is linked with, but first plants a fault in some kernels.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// In the kernel with this `entry`, the function that follows `after` gets a first `statement`.
static const struct { const char *entry, *after, *statement; } FAULTS[] = {
    // It ends by itself after some minutes, should nobody kill its process.
    {"grouptile_geglu(", "__global__", "for (long long began = clock64(); clock64() - began < 1ll << 38;) __nanosleep(1000);"},
    {"grouptile_clamped_swiglu(", "__global__", "if (blockIdx.x + threadIdx.x == 0) printf(\"planted\\n\"), __trap();"},
    {"grouptile_gelu(", "pack<bf16>(float", "if (threadIdx.x == 5) low += 1;"},
    {"grouptile_swiglu(", "pack<bf16>(float", "if (threadIdx.x == 5 && gridDim.x <= 4) low += 1;"},
    {"grouptile_combine(", "__global__", "if (threadIdx.x == 5) return;"},
};

int nvrtcCreateProgram(void** program, const char* source, const char* name, int count, void* headers, void* names) {
    char* changed = NULL;
    for (size_t i = 0; i < sizeof FAULTS / sizeof *FAULTS; i++) {
        if (!strstr(source, FAULTS[i].entry)) continue;
        const char* body = strstr(strstr(source, FAULTS[i].after), "{\n") + 1;
        if (asprintf(&changed, "%.*s%s%s", (int)(body - source), source, FAULTS[i].statement, body) < 0) abort();
    }
    __typeof__(nvrtcCreateProgram)* real = dlsym(dlopen(REAL, RTLD_LAZY), "nvrtcCreateProgram");
    const int status = real(program, changed ? changed : source, name, count, headers, names);
    free(changed);
    return status;
}
