// Stands in for CUDA's runtime and driver: one GPU, whose memory is the host's.
// Whatever launches, copies, waits or records is passed to `hook`, which device.py sets.
#include <driver_types.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t word;
word (*hook)(const char *event, word a, word b, word c, word d);
static word handles = 64, capturing, graph;

static word tell(const char *event, word a, word b, word c, word d) {
  return hook ? hook(event, a, b, c, d) : 0;
}

#define IGNORE(name) int name(void) { return 0; }
#define GIVE(name, type, value) int name(type *out) { *out = (value); return 0; }
#define NEW(name) GIVE(name, word, handles += 64)
#define NOT_WHILE_RECORDING(name) \
  int name(void) { if (capturing) tell("illegal", (word)#name, 0, 0, 0); return 0; }
#define NOT_IMITATED(name) int name(void) { tell("illegal", (word)#name, 0, 0, 0); return 0; }

IGNORE(cudaSetDevice) IGNORE(cudaGetLastError) IGNORE(cudaPeekAtLastError)
IGNORE(cudaEventDestroy) IGNORE(cudaThreadExchangeStreamCaptureMode)
IGNORE(cudaGraphDestroy) IGNORE(cuCtxSetCurrent) IGNORE(cuFuncSetAttribute)
IGNORE(cuFuncSetCacheConfig) IGNORE(cuCtxGetLimit) IGNORE(cuCtxSetLimit) IGNORE(cuGetErrorString)
GIVE(cudaGetDeviceCount, int, 1) GIVE(cudaGetDevice, int, 0) GIVE(cuDeviceGet, int, 0)
GIVE(cuCtxGetDevice, int, 0) GIVE(cudaDriverGetVersion, int, 13000)
GIVE(cudaRuntimeGetVersion, int, 13000) GIVE(cuDriverGetVersion, int, 13000)
GIVE(cuCtxGetCurrent, word, 1) GIVE(cuDevicePrimaryCtxRetain, word, 1)
GIVE(cuFuncGetAttribute, int, 1024) GIVE(cuDeviceGetAttribute, int, 227 * 1024)
GIVE(cudaEventElapsedTime, float, 1 + rand() % 9)
NEW(cudaStreamCreateWithPriority) NEW(cudaEventCreateWithFlags) NEW(cuModuleLoadData)
NEW(cuModuleGetFunction)
NOT_WHILE_RECORDING(cudaGraphExecDestroy) NOT_WHILE_RECORDING(cuModuleUnload)
NOT_IMITATED(cudaLaunchKernel) NOT_IMITATED(__cudaLaunchKernel) NOT_IMITATED(cudaLaunchKernelExC)
NOT_IMITATED(cudaMemsetAsync) NOT_IMITATED(cuPointerGetAttribute)

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
  *properties = (struct cudaDeviceProp){
      .name = "mock", .major = 9, .totalGlobalMem = 1ul << 36, .multiProcessorCount = 132,
      .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048};
  return 0;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0, *greatest = -3;
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0, *active = 1;
  return 0;
}

// New memory holds NaNs, so that reading what nothing has written shows.
int cudaMalloc(void **out, size_t size) {
  return posix_memalign(out, 512, size) || !memset(*out, 0xFF, size);
}

int cudaHostAlloc(void **out, size_t size) {
  return cudaMalloc(out, size) || tell("pin", (word)*out, size, 0, 0);
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, word address) {
  int is_pinned = tell("is_pinned", address, 0, 0, 0);
  *out = (struct cudaPointerAttributes){is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered};
  return 0;
}

int cudaDeviceSynchronize(void) { return tell("finish_device", 0, 0, 0, 0); }
int cudaStreamSynchronize(word stream) { return tell("finish_stream", stream, 0, 0, 0); }
int cudaEventSynchronize(word event) { return tell("finish_event", event, 0, 0, 0); }
int cudaEventQuery(word event) { return tell("is_pending", event, 0, 0, 0) ? cudaErrorNotReady : 0; }
int cudaFree(void *memory) { return cudaDeviceSynchronize(), free(memory), 0; }
int cudaFreeHost(void *memory) { return tell("pin", (word)memory, 0, 0, 0), cudaFree(memory); }

int cudaMemcpyAsync(word to, word from, size_t size, enum cudaMemcpyKind kind, word stream) {
  if (capturing || (kind != cudaMemcpyHostToDevice && kind != cudaMemcpyDeviceToHost))
    tell("illegal", (word) "cudaMemcpyAsync", 0, 0, 0);
  return tell(kind == cudaMemcpyHostToDevice ? "upload" : "download", to, from, size, stream);
}

int cudaEventRecord(word event, word stream) { return tell("event", event, stream, 0, 0); }
int cudaEventRecordWithFlags(word event, word stream) { return cudaEventRecord(event, stream); }
int cudaStreamWaitEvent(word stream, word event) { return tell("wait", event, stream, 0, 0); }

int cudaStreamBeginCapture(word stream) {
  capturing = stream, graph = handles += 64;
  return tell("begin", stream, graph, 0, 0);
}

int cudaStreamEndCapture(word stream, word *out) {
  capturing = 0, *out = graph;
  return tell("end", 0, 0, 0, 0);
}

int cudaStreamIsCapturing(word stream, int *status) {
  return *status = capturing && stream == capturing, 0;
}

int cudaStreamGetCaptureInfo(word stream, int *status, word *id, word *out) {
  if (id) *id = graph;
  if (out) *out = graph;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(word recorded, word *nodes, size_t *count) { return *count = 1, 0; }
int cudaGraphInstantiateWithFlags(word *out, word recorded) { return *out = recorded, 0; }
int cudaGraphLaunch(word recorded, word stream) { return tell("replay", recorded, stream, 0, 0); }

struct launch { unsigned grid[3], block[3], shared; word stream; };

int cuLaunchKernelEx(struct launch *launch, word function, word parameters) {
  return tell("launch", function, launch->grid[0], parameters, launch->stream);
}
