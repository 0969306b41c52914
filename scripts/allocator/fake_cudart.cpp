// A stand-in for libcudart, with one idle device whose memory is only addresses.
// Torch's caching allocator never reads the memory that it manages, so it runs on this as it is.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>

static constexpr size_t kDeviceBytes = size_t{1} << 40;
static size_t next_address = size_t{1} << 62;

// The real driver is assumed to hand out addresses from the top down too.
static size_t new_address(size_t size_bytes) { return next_address -= size_bytes; }

static int succeed() { return 0; }

static int reserve_addresses(CUdeviceptr* address, size_t size_bytes) {
  *address = new_address(size_bytes);
  return 0;
}

cudaError_t cudaMalloc(void** address, size_t size_bytes) {
  *address = reinterpret_cast<void*>(new_address(size_bytes));
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  bool reserves = std::strcmp(name, "cuMemAddressReserve") == 0;
  *function = reserves ? reinterpret_cast<void*>(reserve_addresses) : reinterpret_cast<void*>(succeed);
  *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  properties->totalGlobalMem = kDeviceBytes;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = *total_bytes = kDeviceBytes;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaFree(void*) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "a fake error"; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -1, cudaSuccess;
}
