// AES-256-GCM from the system's libcrypto: OpenSSL 1.1 or later, or Android's BoringSSL.
#ifndef TVMDEPLOY_SEAL_LIBCRYPTO_H_
#define TVMDEPLOY_SEAL_LIBCRYPTO_H_

#include <array>

#include "seal/seal.h"

namespace tvmdeploy::seal {

inline constexpr size_t kTagBytes = 16;
using Nonce = std::array<uint8_t, 12>;

// Overwrites a secret in a way that the compiler cannot drop.
void Wipe(void* secret, size_t size);

struct Key {
  ~Key() { Wipe(bytes, sizeof(bytes)); }
  uint8_t bytes[kSealKeyBytes] = {};
};

// This and the functions below throw Error if there is no usable libcrypto.
void RequireLibcrypto();

Nonce RandomNonce();

// Writes the cipher text and then the tag to `out`.
void Encrypt(const Key& key, const Nonce& nonce, ByteSpan associated, ByteSpan plain, uint8_t* out);

// `sealed` ends with its tag. If that does not match, returns false, and `out` must not be used.
[[nodiscard]] bool Decrypt(const Key& key, const Nonce& nonce, ByteSpan associated, ByteSpan sealed,
                           uint8_t* out);

}  // namespace tvmdeploy::seal

#endif  // TVMDEPLOY_SEAL_LIBCRYPTO_H_
