#include "runtime/random_bits.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/file.h"
#include "base/text.h"

namespace tvmdeploy {

uint64_t RandomBits::Next() {
  if (!state_) {
    const FileDescriptor file(open("/dev/urandom", O_RDONLY | O_CLOEXEC));
    uint64_t seed = 0;
    if (read(file.get(), &seed, sizeof(seed)) != sizeof(seed)) {
      Fail(ErrorKind::kDevice, "Cannot read a seed from /dev/urandom. Give one.");
    }
    state_ = seed;
  }
  uint64_t bits = *state_ += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

}  // namespace tvmdeploy
