// A stand-in for NVIDIA's driver, with one card of compute capability MAJOR.MINOR and SHARED bytes of shared memory a
// block. It can be opened and described, and runs nothing. With STUB, it answers as the toolkit's stub does.
// It ends its process when it is to load a kernel whose name has CRASHES in it, and never returns for HANGS.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef STUB
int cuInit(unsigned flags) { return 34; }  // CUDA_ERROR_STUB_LIBRARY
#else
int cuInit(unsigned flags) { return 0; }
#endif

int cuGetErrorString(int error, const char** text) { return *text = "CUDA driver is a stub library", 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int length, int device) { return strncpy(name, "Stand-in", length), 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return *context = context, 0; }
int cuCtxPushCurrent_v2(void* context) { return 0; }
int cuCtxPopCurrent_v2(void** context) { return 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return 0; }
int cuMemHostAlloc(void** block, size_t bytes, unsigned flags) { return *block = malloc(bytes), 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuMemAlloc_v2(void** block, size_t bytes) { return *block = malloc(bytes), 0; }
int cuMemsetD8Async(void* block, unsigned char byte, size_t bytes, void* stream) { return memset(block, byte, bytes), 0; }
int cuStreamCreate(void** stream, unsigned flags) { return *stream = stream, 0; }
int cuStreamSynchronize(void* stream) { return 0; }
int cuStreamDestroy_v2(void* stream) { return 0; }
int cuMemFree_v2(void* block) { return free(block), 0; }
int cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
    switch (attribute) {
        case 16: return *value = 7, 0;       // MULTIPROCESSOR_COUNT
        case 75: return *value = MAJOR, 0;   // COMPUTE_CAPABILITY_MAJOR
        case 76: return *value = MINOR, 0;   // COMPUTE_CAPABILITY_MINOR
        case 97: return *value = SHARED, 0;  // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        default: return 1;
    }
}

#if defined CRASHES && defined HANGS
int cuModuleLoadData(void** module, const void* image) { return *module = module, 0; }
int cuModuleGetFunction(void** function, void* module, const char* name) {
    if (strstr(name, CRASHES)) _exit(9);
    while (strstr(name, HANGS)) pause();
    return 34;
}
#else
int cuModuleLoadData(void** module, const void* image) { return 209; }  // CUDA_ERROR_NO_BINARY_FOR_GPU
#endif

// These only have to exist.
void cuTensorMapEncodeTiled(void) {}
void cuStreamGetId(void) {}
