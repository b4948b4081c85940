// Tells grouptile's Python extension that a Hopper card is sm_100. Everyone else is told the truth, and every other
// function is the driver's own, on which this library depends.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

int cuDeviceGetAttribute(int* value, int attribute, int device) {
    enum { COMPUTE_CAPABILITY_MAJOR = 75 };
    int (*real)(int*, int, int) = dlsym(RTLD_NEXT, __func__);
    const int status = real(value, attribute, device);
    Dl_info caller;
    const int is_ours = dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "grouptile/_native");
    if (!status && is_ours && attribute == COMPUTE_CAPABILITY_MAJOR && *value == 9) *value = 10;
    return status;
}
