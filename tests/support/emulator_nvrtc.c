// Makes NVRTC edit each source, and compile for sm_90a what is meant for sm_100a. Every other function is NVRTC's own,
// on which this library depends. `edits.h` has pairs of strings: a text, and what replaces its first occurrence.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char* const EDITS[][2] = {
#include "edits.h"
};

int nvrtcCreateProgram(void** program, const char* source, const char* name, int count, const char** headers, const char** names) {
    char* text = strdup(source);
    for (size_t edit = 0; edit < sizeof EDITS / sizeof *EDITS; edit++) {
        const char *old = EDITS[edit][0], *at = strstr(text, old);
        char* edited;
        if (!at) continue;
        if (asprintf(&edited, "%.*s%s%s", (int)(at - text), text, EDITS[edit][1], at + strlen(old)) < 0) abort();
        free(text), text = edited;
    }
    __typeof__(&nvrtcCreateProgram) real = dlsym(RTLD_NEXT, __func__);
    const int status = real(program, text, name, count, headers, names);
    free(text);
    return status;
}

int nvrtcCompileProgram(void* program, int count, const char** options) {
    const char* edited[count];
    for (int at = 0; at < count; at++)
        edited[at] = strcmp(options[at], "--gpu-architecture=sm_100a") ? options[at] : "--gpu-architecture=sm_90a";
    __typeof__(&nvrtcCompileProgram) real = dlsym(RTLD_NEXT, __func__);
    return real(program, count, edited);
}
