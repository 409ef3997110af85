/* As much of libcuda as shows a sticky error, and a fork. As in the real one, each thread has its own current context. */
#include <stdlib.h>
#include <unistd.h>

enum { NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, NOT_READY = 600, ASSERT = 710 };

static _Atomic int references;
static _Atomic int started_by;
static _Thread_local int is_current;

/* A test fails an assert, in any framework, by making this file. The first process to notice is broken for good. */
int last_error(void) {
    static _Atomic int error;
    if (!error && unlink(getenv("FAILED_ASSERT")) == 0) error = ASSERT;
    return error;
}

__attribute__((constructor)) static void use_the_gpu(void) { references++; }
int references_held(void) { return references + is_current; }

int cuInit(unsigned flags) { return (started_by = started_by ?: getpid()) == getpid() ? 0 : NOT_INITIALIZED; }
int cuDeviceGetCount(int *count) { *count = 1; return started_by == getpid() ? 0 : NOT_INITIALIZED; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = references > 0; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { references++; *context = &references; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { references--; return 0; }
int cuCtxPushCurrent_v2(void *context) { return (is_current = context == &references) ? 0 : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void **context) { is_current = 0; return 0; }
int cuStreamQuery(void *stream) { return !is_current ? INVALID_CONTEXT : last_error() ? ASSERT : NOT_READY; }
