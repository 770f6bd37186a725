// A stand-in for the CUDA runtime, so that torch's real torch.cuda runs on a machine with no GPU.
//
// - A device pointer faults when the host touches it. The bytes live in a second mapping of a memfd.
// - Work on a stream happens as late as CUDA allows, so a missing wait gives stale bytes.
// - A memory handle opens in other processes only.
// - A test can hold a stream up, limit the memory, and break handles.
// - No kernel runs. cudasim.py computes on the CPU instead.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

struct CUstream_st {
  int device;
  size_t queued = 0, done = 0;
  bool held = false;  // whoever polls sees no progress, and freeing memory waits; a synchronization gets through
  std::deque<std::function<void()>> work;
  void add(std::function<void()> step) { work.push_back(std::move(step)), queued++; }
  void run_to(size_t mark) {
    while (done < mark && !work.empty()) {
      auto step = std::move(work.front());
      work.pop_front(), done++;
      step();
    }
  }
  void drain() { run_to(queued); }
};

struct CUevent_st {
  bool interprocess;
  CUstream_st* stream = nullptr;
  size_t mark = 0;
  int queries = 0;
};

namespace {
struct Allocation { size_t size; char* bytes; int fd, device; bool own; };
struct Handle { pid_t pid; int fd, device; size_t size; };
enum Counter { TO_DEVICE, TO_HOST, ON_DEVICE, SYNCHRONIZATIONS, HANDLES_OPENED, HANDLES_CLOSED, ALLOCATED, COUNTERS };
enum Handles { WORK, FAIL_TO_OPEN, OPEN_OTHER_MEMORY };

struct State {
  std::recursive_mutex lock;
  std::condition_variable_any let_go;
  std::map<char*, Allocation> memory;
  std::map<char*, size_t> pinned;
  std::vector<CUstream_st*> streams;  // each device's default stream comes first
  size_t counters[COUNTERS] = {};
  size_t capacity = SIZE_MAX;  // of all devices together, for this process
  int handles = WORK;
  int devices = getenv("CUDASIM_DEVICES") ? atoi(getenv("CUDASIM_DEVICES")) : 4;
  State() { for (int d = 0; d < devices; d++) streams.push_back(new CUstream_st{d}); }
};
State& state() { static State* s = new State; return *s; }
thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;
#define LOCKED std::lock_guard<std::recursive_mutex> guard(state().lock)

cudaError_t fail(cudaError_t error) { return last_error = error; }
CUstream_st* resolve(cudaStream_t s) { return reinterpret_cast<size_t>(s) > 2 ? s : state().streams[current]; }
void drain_device(int device) { for (auto* s : state().streams) if (s->device == device) s->drain(); }

size_t size_of(size_t size) { return size; }
size_t size_of(const Allocation& a) { return a.size; }
template <class Map> auto containing(Map& map, const void* pointer) {
  auto at = map.upper_bound((char*)pointer);
  if (at == map.begin()) return map.end();
  --at;
  return (char*)pointer < at->first + size_of(at->second) ? at : map.end();
}
bool on_device(const void* p) { return containing(state().memory, p) != state().memory.end(); }
bool is_pinned(const void* p) { return containing(state().pinned, p) != state().pinned.end(); }
char* bytes(const void* p) {
  auto at = containing(state().memory, p);
  return at == state().memory.end() ? (char*)p : at->second.bytes + ((char*)p - at->first);
}

cudaError_t map(void** pointer, int fd, size_t size, int device, bool own) {
  void* real = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  *pointer = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (real == MAP_FAILED || *pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  state().memory[(char*)*pointer] = {size, (char*)real, fd, device, own};
  if (own) state().counters[ALLOCATED] += size;
  return cudaSuccess;
}
}  // namespace

extern "C" {
#define SUCCEEDS(name) int name##_stub() __asm__(#name); int name##_stub() { return 0; }
SUCCEEDS(cudaDeviceEnablePeerAccess) SUCCEEDS(cudaThreadExchangeStreamCaptureMode) SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaProfilerStart) SUCCEEDS(cudaProfilerStop) SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent)
#define REFUSES(name) int name##_stub() __asm__(#name); int name##_stub() { return fail(cudaErrorNotSupported); }
REFUSES(cudaLaunchKernel) REFUSES(cudaLaunchKernelExC) REFUSES(__cudaLaunchKernel) REFUSES(cudaMallocAsync)

// For cudasim.py and for tests.
void* cudasim_bytes(void* pointer) { LOCKED; return bytes(pointer); }
size_t cudasim_counter(int which) { LOCKED; return state().counters[which]; }
void cudasim_hold(cudaStream_t s, int held) { LOCKED; resolve(s)->held = held, state().let_go.notify_all(); }
void cudasim_limit(size_t capacity) { LOCKED; state().capacity = capacity; }
void cudasim_break_handles(int how) { LOCKED; state().handles = how; }
void cudasim_drain(cudaStream_t s) { LOCKED; resolve(s)->drain(); }
void cudasim_store(void* to, const void* from, size_t size, cudaStream_t s) {
  LOCKED;
  resolve(s)->add([to = bytes(to), copy = std::string((const char*)from, size)] { memcpy(to, copy.data(), copy.size()); });
}

cudaError_t cudaGetLastError() { auto error = last_error; last_error = cudaSuccess; return error; }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t) { return "cudasimError"; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorNotSupported ? "cudasim runs no kernel" : error == cudaErrorInvalidDevice ? "invalid device ordinal" : "cudasim refused the call";
}
cudaError_t cudaDriverGetVersion(int* version) { *version = CUDART_VERSION; return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { *count = state().devices; return cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { *device = current; return cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= state().devices) return fail(cudaErrorInvalidDevice);
  current = device;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  *p = {};
  strcpy(p->name, "cudasim");
  p->major = 9, p->multiProcessorCount = 1, p->warpSize = 32, p->maxThreadsPerBlock = 1024;
  p->maxThreadsPerMultiProcessor = 2048, p->totalGlobalMem = 8ul << 30, p->pciBusID = p->uuid.bytes[0] = device + 1;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { *value = 0; return cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { *can = 1; return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { *least = 0, *most = -3; return cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { *free = *total = 8ul << 30; return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { LOCKED; state().counters[SYNCHRONIZATIONS]++; drain_device(current); return cudaSuccess; }
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* result) {
  static auto absent = +[] { return 801; };
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : (void*)absent;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) { *flags = 0, *active = 1; return 0; }
int cuCtxGetCurrent(void** context) { *context = &state(); return 0; }

cudaError_t cudaMalloc(void** pointer, size_t size) {
  LOCKED;
  if (state().counters[ALLOCATED] + size > state().capacity) return fail(cudaErrorMemoryAllocation);
  int fd = memfd_create("cudasim", MFD_CLOEXEC);
  return fd < 0 || ftruncate(fd, size) ? fail(cudaErrorMemoryAllocation) : map(pointer, fd, size, current, true);
}
cudaError_t cudaFree(void* pointer) {
  std::unique_lock guard(state().lock);
  // Memory is freed by threads that a test does not control. They must not end its hold.
  auto is_held_up = [](CUstream_st* s) { return s->held && !s->work.empty(); };
  state().let_go.wait(guard, [&] { return std::none_of(state().streams.begin(), state().streams.end(), is_held_up); });
  auto at = state().memory.find((char*)pointer);
  if (at == state().memory.end()) return pointer ? fail(cudaErrorInvalidValue) : cudaSuccess;
  for (auto* s : state().streams) s->drain();
  if (at->second.own) state().counters[ALLOCATED] -= at->second.size;
  munmap(pointer, at->second.size), munmap(at->second.bytes, at->second.size), close(at->second.fd);
  state().memory.erase(at);
  return cudaSuccess;
}
cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) { LOCKED; state().pinned[(char*)pointer] = size; return cudaSuccess; }
cudaError_t cudaHostUnregister(void* pointer) {
  LOCKED;
  for (auto* s : state().streams) s->drain();
  state().pinned.erase((char*)pointer);
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return posix_memalign(pointer, 4096, size) ? fail(cudaErrorMemoryAllocation) : cudaHostRegister(*pointer, size, 0);
}
cudaError_t cudaFreeHost(void* pointer) { cudaHostUnregister(pointer), free(pointer); return cudaSuccess; }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* a, const void* pointer) {
  LOCKED;
  *a = {};
  if (on_device(pointer)) a->type = cudaMemoryTypeDevice, a->device = containing(state().memory, pointer)->second.device;
  else a->type = is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t s) {
  LOCKED;
  state().counters[!on_device(from) ? TO_DEVICE : on_device(to) ? ON_DEVICE : TO_HOST] += size;
  // A pageable source is read at once, and a pageable target is waited for.
  if (!on_device(from) && !is_pinned(from)) return cudasim_store(to, from, size, s), cudaSuccess;
  resolve(s)->add([to = bytes(to), from = bytes(from), size] { memmove(to, from, size); });
  if (!on_device(to) && !is_pinned(to)) resolve(s)->drain();
  return cudaSuccess;
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t s) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, s);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, nullptr), cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t s) {
  LOCKED;
  resolve(s)->add([to = bytes(to), value, size] { memset(to, value, size); });
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* s) { LOCKED; state().streams.push_back(*s = new CUstream_st{current}); return cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned) { return cudaStreamCreate(s); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned, int) { return cudaStreamCreate(s); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { *priority = 0; return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t s) { LOCKED; state().counters[SYNCHRONIZATIONS]++; resolve(s)->drain(); return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t s) {
  LOCKED;
  if (resolve(s)->work.empty()) return cudaSuccess;
  if (!resolve(s)->held) resolve(s)->run_to(resolve(s)->done + 1);  // whoever polls sees progress
  return fail(cudaErrorNotReady);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) { *status = cudaStreamCaptureStatusNone; return cudaSuccess; }
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(s, status);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t e, unsigned) {
  LOCKED;
  if (e->stream) resolve(s)->add([other = e->stream, mark = e->mark] { other->run_to(mark); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned flags) { *e = new CUevent_st{bool(flags & cudaEventInterprocess)}; return cudaSuccess; }
cudaError_t cudaEventCreate(cudaEvent_t* e) { return cudaEventCreateWithFlags(e, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t e) { delete e; return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) {
  LOCKED;
  e->stream = resolve(s), e->mark = e->stream->queued, e->queries = 0;
  // No process can run another's work, so a missing wait for such an event goes unseen.
  if (e->interprocess) e->stream->drain();
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned) { return cudaEventRecord(e, s); }
cudaError_t cudaEventSynchronize(cudaEvent_t e) {
  LOCKED;
  state().counters[SYNCHRONIZATIONS]++;
  if (e->stream) e->stream->run_to(e->mark);
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t e) {
  LOCKED;
  if (!e->stream || e->stream->done >= e->mark) return cudaSuccess;
  if (e->stream->held || e->queries++ < 2) return fail(cudaErrorNotReady);
  e->stream->run_to(e->mark);
  return cudaSuccess;
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { *ms = 1; return cudaSuccess; }

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t e) {
  *handle = {};
  return e->interprocess ? cudaSuccess : fail(cudaErrorInvalidValue);
}
cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* e, cudaIpcEventHandle_t) { return cudaEventCreateWithFlags(e, cudaEventInterprocess); }
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* out, void* pointer) {
  LOCKED;
  auto at = containing(state().memory, pointer);
  if (at == state().memory.end()) return fail(cudaErrorInvalidValue);
  *out = {};
  Handle handle{getpid(), at->second.fd, at->second.device, at->second.size};
  memcpy(out, &handle, sizeof handle);
  memcpy(out->reserved + sizeof handle, &at->first, sizeof at->first);
  return cudaSuccess;
}
cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t in, unsigned) {
  LOCKED;
  Handle handle;
  memcpy(&handle, &in, sizeof handle);
  if (handle.pid == getpid()) return fail(cudaErrorDeviceUninitialized);
  if (state().handles == FAIL_TO_OPEN) return fail(cudaErrorInvalidResourceHandle);
  int fd = open(("/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.fd)).c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0) return fail(cudaErrorInvalidResourceHandle);
  if (state().handles == OPEN_OTHER_MEMORY) {
    close(fd), fd = memfd_create("cudasim", MFD_CLOEXEC);
    if (ftruncate(fd, handle.size)) return fail(cudaErrorMemoryAllocation);
  }
  state().counters[HANDLES_OPENED]++;
  return map(pointer, fd, handle.size, handle.device, false);
}
cudaError_t cudaIpcCloseMemHandle(void* pointer) {
  auto status = cudaFree(pointer);
  LOCKED;
  state().counters[HANDLES_CLOSED]++;
  return status;
}
}
