// Make requests of torch's own caching allocator, in libc10_cuda.
//
// The one argument is the limit in bytes. Each line of the input is a request: a block's number,
// its size or 0 to free it, and its stream. The output is the peak of the reserved bytes, the
// number of retries, and whether it ran out of memory.

#include <c10/cuda/CUDACachingAllocator.h>

#include <iostream>
#include <unordered_map>

namespace allocator = c10::cuda::CUDACachingAllocator;

int main(int, char** arguments) {
  size_t free_bytes, total_bytes;
  cudaMemGetInfo(&free_bytes, &total_bytes);
  allocator::init(1);
  allocator::setMemoryFraction(std::stod(arguments[1]) / total_bytes, 0);

  std::unordered_map<size_t, void*> blocks;
  size_t number, size_bytes, stream;
  bool ran_out = false;
  try {
    while (std::cin >> number >> size_bytes >> stream) {
      if (size_bytes) {
        auto on_stream = reinterpret_cast<cudaStream_t>(stream);
        blocks[number] = allocator::raw_alloc_with_stream(size_bytes, on_stream);
      } else {
        allocator::raw_delete(blocks.at(number));
      }
    }
  } catch (const c10::Error&) {
    // The report of an OOM may itself fail, for want of NVIDIA's management library.
    if (!allocator::getDeviceStats(0).num_ooms) throw;
    ran_out = true;
  }
  auto stats = allocator::getDeviceStats(0);
  std::cout << stats.reserved_bytes[0].peak << ' ' << stats.num_alloc_retries << ' ' << ran_out
            << std::endl;
  std::_Exit(0);  // the blocks are never freed
}
