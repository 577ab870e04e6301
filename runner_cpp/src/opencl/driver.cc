#include "opencl/driver.h"

#ifndef TVMDEPLOY_STATIC

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>

namespace tvmdeploy::cl {
namespace {

std::vector<std::string> UsualLibraries() {
  // libOpenCL is Linux's ICD loader, Adreno's driver, and a link to most others. Pixels have the
  // next, and then come Mali's and PowerVR's own names.
  std::vector<std::string> libraries = {"libOpenCL.so.1",  "libOpenCL.so", "libOpenCL-pixel.so",
                                        "libGLES_mali.so", "libmali.so",   "libPVROCL.so"};
  // A preloaded implementation, such as Oclgrind's, comes first: beside another it would crash.
  Dl_info loaded = {};
  if (void* entry = dlsym(RTLD_DEFAULT, "clGetPlatformIDs"); entry && dladdr(entry, &loaded)) {
    libraries.insert(libraries.begin(), loaded.dli_fname);
  }
  // Android's linker does not search the vendor's folders for a program in /data.
  const char* lib = sizeof(void*) == 8 ? "/lib64/" : "/lib/";
  for (const char* root : {"/vendor", "/system/vendor", "/system"}) {
    if (access(root, F_OK) != 0) continue;
    for (const char* name :
         {"libOpenCL.so", "libOpenCL-pixel.so", "egl/libGLES_mali.so", "libPVROCL.so"}) {
      libraries.push_back(Concat(root, lib, name));
    }
  }
  return libraries;
}

// The functions below throw FormatError with the reason why a library is of no use.
Api OpenLibrary(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    const char* message = dlerror();
    const std::string_view reason = message != nullptr ? message : "it does not load";
    const bool is_absent = StartsWith(reason, path + ": cannot open shared object file: No such") ||
                           EndsWith(reason, path + "\" not found");
    Malformed(is_absent ? "not found" : Printable(reason));
  }
  // A Pixel's library has to be switched on, and hands out its entry points itself.
  const auto enable = reinterpret_cast<void (*)()>(dlsym(library, "enableOpenCL"));
  const auto load = reinterpret_cast<void* (*)(const char*)>(dlsym(library, "loadOpenCLPointer"));
  if (enable != nullptr) enable();
  const auto find = [&](const char* name) {
    void* address = load != nullptr ? load(name) : dlsym(library, name);
    if (address == nullptr) Malformed("it lacks ", name);
    return address;
  };
  Api api;
#define TVMDEPLOY_FIND(Result, name, ...) \
  api.name = reinterpret_cast<decltype(api.name)>(find("cl" #name));
  TVMDEPLOY_OPENCL_FUNCTIONS(TVMDEPLOY_FIND)
#undef TVMDEPLOY_FIND
  return api;
}

std::vector<std::string> SplitWords(std::string_view text) {
  std::vector<std::string> words;
  while (!text.empty()) {
    const size_t end = std::min(text.find(' '), text.size());
    if (end != 0) words.emplace_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return words;
}

template <class Value>
Value DeviceValue(const Api& api, DeviceId device, uint32_t name) {
  Value value{};
  const Status status = api.GetDeviceInfo(device, name, sizeof(value), &value, nullptr);
  if (status != kSuccess) Malformed("clGetDeviceInfo failed with ", StatusName(status));
  return value;
}

DeviceInfo Describe(const Api& api, PlatformId platform, DeviceId id) {
  const auto text = [&](uint32_t name) {
    return Printable(QueryText([&](auto... rest) { return api.GetDeviceInfo(id, name, rest...); }));
  };
  DeviceInfo device{};
  device.platform_id = platform;
  device.id = id;
  device.name = text(kDeviceName);
  device.vendor = text(kDeviceVendor);
  const auto type = DeviceValue<uint64_t>(api, id, kDeviceType);
  device.type = (type & kDeviceTypeGpu) != 0   ? "gpu"
                : (type & kDeviceTypeCpu) != 0 ? "cpu"
                                               : "other";
  device.driver_version = text(kDriverVersion);
  device.device_version = text(kDeviceVersion);
  device.platform_version = Printable(QueryText(
      [&](auto... rest) { return api.GetPlatformInfo(platform, kPlatformVersion, rest...); }));
  device.max_work_group_size = DeviceValue<size_t>(api, id, kDeviceMaxWorkGroupSize);
  // A device may have more than three dimensions, and then refuses a shorter array.
  const auto dimensions = DeviceValue<uint32_t>(api, id, kDeviceMaxWorkItemDimensions);
  std::vector<size_t> sizes(std::max<size_t>(dimensions, 3), 1);
  const Status status = api.GetDeviceInfo(id, kDeviceMaxWorkItemSizes, dimensions * sizeof(size_t),
                                          sizes.data(), nullptr);
  if (status != kSuccess) Malformed("clGetDeviceInfo failed with ", StatusName(status));
  device.max_work_item_sizes = {sizes[0], sizes[1], sizes[2]};
  device.local_memory_bytes = DeviceValue<uint64_t>(api, id, kDeviceLocalMemSize);
  device.max_allocation_bytes = DeviceValue<uint64_t>(api, id, kDeviceMaxMemAllocSize);
  device.compute_units = DeviceValue<uint32_t>(api, id, kDeviceMaxComputeUnits);
  device.native_float_width = DeviceValue<uint32_t>(api, id, kDeviceNativeVectorWidthFloat);
  device.extensions = SplitWords(text(kDeviceExtensions));
  // 64-bit integers are optional only in the embedded profile.
  device.has_int64 =
      text(kDeviceProfile) == "FULL_PROFILE" ||
      std::count(device.extensions.begin(), device.extensions.end(), "cles_khr_int64") != 0;
  return device;
}

std::vector<DeviceInfo> ListDevices(const Api& api) {
  uint32_t count = 0;
  Status status = api.GetPlatformIDs(0, nullptr, &count);
  std::vector<PlatformId> platforms(status == kSuccess ? count : 0);
  if (!platforms.empty()) status = api.GetPlatformIDs(count, platforms.data(), nullptr);
  if (status != kSuccess) Malformed("no platform, ", StatusName(status));

  std::vector<DeviceInfo> devices;
  for (size_t platform = 0; platform < platforms.size(); ++platform) {
    // One platform without devices must not hide the others.
    const PlatformId id = platforms[platform];
    if (api.GetDeviceIDs(id, kDeviceTypeAll, 0, nullptr, &count) != kSuccess) continue;
    std::vector<DeviceId> ids(count);
    if (api.GetDeviceIDs(id, kDeviceTypeAll, count, ids.data(), nullptr) != kSuccess) continue;
    for (size_t index = 0; index < ids.size(); ++index) {
      if (DeviceValue<uint32_t>(api, ids[index], kDeviceAvailable) == 0) continue;
      DeviceInfo& device = devices.emplace_back(Describe(api, id, ids[index]));
      device.platform = platform;
      device.index = index;
    }
  }
  if (devices.empty()) Malformed("no device");
  return devices;
}

std::string LowerCase(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<uint8_t>(c)));
  return text;
}

size_t SelectDevice(const std::vector<DeviceInfo>& devices, const std::string& wanted) {
  // A number that is no position may still be part of a name, as 740 is of an Adreno's.
  const int64_t position = ParseInteger(wanted).value_or(-1);
  if (position >= 0 && position < static_cast<int64_t>(devices.size())) {
    return static_cast<size_t>(position);
  }
  const bool may_be_name = position < 0 || wanted.size() > 2;
  std::optional<size_t> best;
  for (size_t i = 0; i < devices.size() && may_be_name; ++i) {
    if (LowerCase(devices[i].name).find(LowerCase(wanted)) == std::string::npos) continue;
    if (!best || (devices[i].type == "gpu" && devices[*best].type != "gpu")) best = i;
  }
  if (best) return *best;
  const auto describe = [&](const DeviceInfo& device) {
    return Concat(&device - devices.data(), " for ", Quote(device.name));
  };
  Fail(ErrorKind::kDevice, "No OpenCL device matches ", Quote(wanted), ". Give --opencl-device ",
       Join(devices, describe), ".");
}

}  // namespace

Driver OpenDriver(const OpenClOptions& options) {
  std::string tried;
  for (const std::string& library :
       options.library.empty() ? UsualLibraries() : std::vector{options.library}) {
    try {
      Driver driver{Printable(library), OpenLibrary(library), {}};
      driver.devices = ListDevices(driver.api);
      driver.selected = SelectDevice(driver.devices, options.device);
      return driver;
    } catch (const FormatError& reason) {
      tried += Concat(tried.empty() ? "" : ", ", Printable(library), " (", reason.what(), ")");
    }
  }
  Fail(ErrorKind::kDevice, "Found no OpenCL device. Tried ", tried,
       ". Install an OpenCL driver, or name its library with --opencl-library.");
}

}  // namespace tvmdeploy::cl

#endif  // TVMDEPLOY_STATIC
