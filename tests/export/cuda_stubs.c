/* Enough of CUDA for ONNX Runtime's provider to start and to partition a graph. Nothing is ever computed.
   Every other function that the provider imports is generated, and returns 0 for success. */
#include <stdlib.h>
#include <string.h>

/* The start of CUDA 13's cudaDeviceProp. */
struct properties {
    char name[256], uuid[16], luid[8];
    unsigned luid_mask;
    size_t memory, shared_memory;
    int registers, warp_size;
    size_t pitch;
    int threads, block[3], grid[3];
    size_t constant_memory;
    int major, minor;
};

int cudaGetDeviceProperties(struct properties *found, int device) {
    *found = (struct properties){.name = "Stub", .memory = 1ul << 36, .warp_size = 32, .threads = 1024, .major = 8};
    return 0;
}
int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaDeviceGetAttribute(int *value, int attribute, int device) { *value = 0; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = 1ul << 36; return 0; }
int cudaMalloc(void **memory, size_t bytes) { return posix_memalign(memory, 256, bytes); }
int cudaMallocHost(void **memory, size_t bytes) { return cudaMalloc(memory, bytes); }
