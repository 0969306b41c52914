// This is what torch's C++ core asks of a CUDA build before it lets a tensor name a "cuda" device.
// No kernel is behind it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <utility>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr DeviceIndex kDevices = 8;
thread_local DeviceIndex current_index = 0;  // as in CUDA, each thread starts on the first GPU

struct FakeGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }

  Device getDevice() const override { return {c10::kCUDA, current_index}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = device.index(); }
  Device exchangeDevice(Device device) const override {
    return {c10::kCUDA, std::exchange(current_index, device.index())};
  }

  // There is one stream, and all its work is always done.
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device);
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

C10_REGISTER_GUARD_IMPL(CUDA, FakeGuard);

}  // namespace

namespace at {

struct FakeCUDAHooks : CUDAHooksInterface {
  explicit FakeCUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};

// A CUDA build registers hooks of this name too, and torch exits if two have the same priority.
C10_REGISTER_CLASS_WITH_PRIORITY(
    CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, FakeCUDAHooks)

}  // namespace at

// A CUDA build replaces the guard with its own as it loads, so this is called after that.
extern "C" void fake_cuda_take_over() {
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new FakeGuard());
}
extern "C" int fake_cuda_get_device() { return current_index; }
extern "C" void fake_cuda_set_device(int index) { current_index = index; }
