// A stand-in for NVRTC that compiles nothing, and logs LOG. No compile ends until TOGETHER have begun, and one that has
// waited for 30 s fails.
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

static const char CUBIN[] = "\177ELF", REPORT[] = "ptxas info    : Compiling entry function 'k'\n" LOG;

int nvrtcCompileProgram(void* program, int count, const char** options) {
    static atomic_int begun;
    begun++;
    for (int waits = 0; begun < TOGETHER; waits++) {
        if (waits == 30000) return 11;  // NVRTC_ERROR_INTERNAL_ERROR
        usleep(1000);
    }
    return 0;
}

int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 99, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, 0; }
int nvrtcGetSupportedArchs(int* targets) { return *targets = 90, 0; }
int nvrtcCreateProgram(void** program) { return *program = program, 0; }
int nvrtcDestroyProgram(void** program) { return 0; }
int nvrtcGetProgramLogSize(void* program, size_t* size) { return *size = sizeof REPORT, 0; }
int nvrtcGetProgramLog(void* program, char* log) { return strcpy(log, REPORT), 0; }
int nvrtcGetCUBINSize(void* program, size_t* size) { return *size = sizeof CUBIN, 0; }
int nvrtcGetCUBIN(void* program, char* cubin) { return strcpy(cubin, CUBIN), 0; }

// This only has to exist.
void nvrtcGetLTOIR(void) {}
