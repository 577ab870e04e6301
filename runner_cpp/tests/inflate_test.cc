#include "npz/inflate.h"

#include "harness.h"

namespace tvmdeploy {
namespace {

// zlib would hand out the bytes that are there, and fail only after them.
TEST(ACutStoredBlockIsRefusedEvenIfItHoldsWhatIsWanted) {
  std::vector<uint8_t> stream = {0x00, 0x58, 0x02, 0xa7, 0xfd};  // A stored block of 600 bytes.
  const size_t header_size = stream.size();
  std::vector<uint8_t> content(432);
  const auto inflate = [&] { Inflate(SpanOf(stream), content.data(), content.size()); };

  stream.resize(header_size + content.size(), 7);
  CHECK(Throws("damaged", inflate));

  stream.resize(header_size + 600, 7);
  inflate();
  CHECK(content == std::vector<uint8_t>(432, 7));
}

}  // namespace
}  // namespace tvmdeploy
