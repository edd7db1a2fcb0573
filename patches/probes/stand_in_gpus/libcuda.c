/* As much of the CUDA driver as Triton needs to load and launch a kernel. Python sets the three callbacks. */
#include <stdint.h>

int (*current_device)(void);
int (*is_reachable)(uint64_t address);
void (*on_launch)(int loaded_on, const unsigned *grid, void **parameters);

enum { INVALID_VALUE = 1, SHARED_PER_MULTIPROCESSOR = 81, SHARED_PER_BLOCK = 97, MAX_THREADS = 0 };

int cuPointerGetAttribute(uint64_t *out, int attribute, uint64_t address) {
  if (!is_reachable(address)) return INVALID_VALUE;
  *out = address;
  return 0;
}

/* A function belongs to the device that was current when it was loaded. Its handle is that index plus one. */
int cuModuleGetFunction(intptr_t *function, void *module, char *name) {
  *function = current_device() + 1;
  return 0;
}

/* A launch's configuration starts with its grid. */
int cuLaunchKernelEx(const unsigned *configuration, intptr_t function, void **parameters, void **extra) {
  on_launch(function - 1, configuration, parameters);
  return 0;
}

int cuLaunchKernel(intptr_t function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared, void *stream, void **parameters, void **extra) {
  unsigned grid[] = {x, y, z};
  return cuLaunchKernelEx(grid, function, parameters, extra);
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == SHARED_PER_BLOCK || attribute == SHARED_PER_MULTIPROCESSOR ? 101376 : 32;
  return 0;
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
  *value = attribute == MAX_THREADS ? 1024 : 0;
  return 0;
}

int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuCtxGetDevice(int *device) { *device = current_device(); return 0; }
int cuStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cuCtxGetCurrent(intptr_t *context) { *context = 1; return 0; }
int cuModuleLoadData(intptr_t *module, void *image) { *module = 1; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "stand-in driver"; return 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuMemAlloc_v2)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemcpyHtoD_v2)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuOccupancyMaxActiveClusters)
SUCCEEDS(cuPointerGetAttributes)
