#ifndef TVMDEPLOY_NPZ_ZIP_H_
#define TVMDEPLOY_NPZ_ZIP_H_

#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/memory.h"
#include "tvmdeploy/bytes.h"

namespace tvmdeploy {

inline constexpr size_t kMaxZipMembers = 1 << 16;

// Points into the archive that it came from.
struct ZipMember {
  // Up to `limit` bytes from the start of the content, in the archive or in `storage`. The checksum
  // is verified when that is all of it. Throws FormatError.
  ByteSpan Read(size_t limit, Buffer& storage) const;

  std::string_view name;
  ByteSpan stored;
  bool is_deflated;
  uint64_t size;
  uint32_t crc32;
};

// Lists a ZIP or ZIP64 archive. Throws FormatError.
std::vector<ZipMember> ReadZip(ByteSpan archive);

// Writes an uncompressed archive. It always uses ZIP64, so that size changes nothing.
class ZipWriter {
 public:
  explicit ZipWriter(AtomicFile& file) : file_(file) {}

  // The member's content is `head` and then `body`.
  void Add(const std::string& name, ByteSpan head, ByteSpan body);
  void Finish();

 private:
  AtomicFile& file_;
  uint64_t written_ = 0;
  uint64_t member_count_ = 0;
  std::string directory_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_NPZ_ZIP_H_
