// A package's tar, as it is and with its checksums repaired.
#include <cstring>
#include <numeric>
#include <vector>

#include "harness.h"
#include "package/tar.h"

namespace tvmdeploy::fuzz {
namespace {

constexpr size_t kBlockSize = 512, kChecksumOffset = 148, kChecksumSize = 8, kMagicOffset = 257;

void RepairChecksum(uint8_t* header) {
  char* field = reinterpret_cast<char*>(header + kChecksumOffset);
  std::memset(field, ' ', kChecksumSize);
  std::snprintf(field, kChecksumSize, "%06o", std::accumulate(header, header + kBlockSize, 0u));
}

void Check(ByteSpan tar) {
  for (const auto& [path, content] : ReadTar(tar)) {
    RequireWithin(content, tar);
    Require(!StartsWith(path, "/") && Concat("/", path, "/").find("/../") == std::string::npos,
            "a path stays within the archive's folder");
  }
}

}  // namespace

void Fuzz(ByteSpan input) {
  Attempt([&] { Check(input); });
  std::vector<uint8_t> tar(input.data, input.data + input.size);
  for (size_t start = 0; start + kBlockSize <= tar.size(); start += kBlockSize) {
    if (tar[start + kMagicOffset] == 'u') RepairChecksum(&tar[start]);
  }
  Check({tar.data(), tar.size()});
}

}  // namespace tvmdeploy::fuzz
