#include "seal/libcrypto.h"

#include <dlfcn.h>

#include <cstring>
#include <memory>

#include "base/text.h"

namespace tvmdeploy::seal {
namespace {

constexpr int kGetTag = 0x10, kSetTag = 0x11;  // EVP_CTRL_GCM_GET_TAG and _SET_TAG.

struct Api {
  const void* (*EVP_aes_256_gcm)();
  void* (*EVP_CIPHER_CTX_new)();
  void (*EVP_CIPHER_CTX_free)(void* context);
  int (*EVP_CIPHER_CTX_ctrl)(void* context, int command, int size, void* data);
  int (*EVP_CipherInit_ex)(void* context, const void* cipher, void* engine, const uint8_t* key,
                           const uint8_t* nonce, int encrypts);
  int (*EVP_CipherUpdate)(void* context, uint8_t* out, int* out_size, const uint8_t* in, int size);
  int (*EVP_CipherFinal_ex)(void* context, uint8_t* out, int* out_size);
  int (*RAND_bytes)(uint8_t* out, size_t size);  // OpenSSL reads the same register as an int.
};

#ifdef TVMDEPLOY_STATIC

Api OpenApi() {
  Fail(ErrorKind::kDevice,
       "This runner is linked statically, so it cannot open the libcrypto that a sealed package "
       "needs. Use a runner that is linked dynamically: for Android, set ANDROID_NDK_HOME to an "
       "NDK; for Linux, use a device with glibc.");
}

#else

Api OpenApi() {
  for (const char* name :
       {"libcrypto.so.3", "libcrypto.so.4", "libcrypto.so.1.1", "libcrypto.so"}) {
    void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) continue;
    Api api;
#define FIND(function) \
  (api.function = reinterpret_cast<decltype(api.function)>(dlsym(library, #function)))
    if (FIND(EVP_aes_256_gcm) && FIND(EVP_CIPHER_CTX_new) && FIND(EVP_CIPHER_CTX_free) &&
        FIND(EVP_CIPHER_CTX_ctrl) && FIND(EVP_CipherInit_ex) && FIND(EVP_CipherUpdate) &&
        FIND(EVP_CipherFinal_ex) && FIND(RAND_bytes)) {
      return api;
    }
#undef FIND
    dlclose(library);
  }
  Fail(ErrorKind::kDevice,
       "Cannot open the libcrypto that a sealed package needs. Install OpenSSL 1.1 or later "
       "(Debian's libssl3), or decrypt in the application and load the package from memory.");
}

#endif

const Api& Libcrypto() {
  static const Api api = OpenApi();
  return api;
}

void Check(bool succeeded) {
  if (succeeded) return;
  Fail(ErrorKind::kDevice,
       "The system's libcrypto failed at AES-256-GCM. Check its configuration.");
}

// Returns whether the last step succeeded, which for decryption is the check of `tag`.
bool RunCipher(bool encrypts, const Key& key, const Nonce& nonce, ByteSpan associated, ByteSpan in,
               uint8_t* out, uint8_t* tag) {
  const Api& api = Libcrypto();
  const std::unique_ptr<void, void (*)(void*)> owner(api.EVP_CIPHER_CTX_new(),
                                                     api.EVP_CIPHER_CTX_free);
  void* context = owner.get();
  int size = 0;
  Check(context != nullptr);
  Check(api.EVP_CipherInit_ex(context, api.EVP_aes_256_gcm(), nullptr, key.bytes, nonce.data(),
                              encrypts) == 1);
  Check(api.EVP_CipherUpdate(context, nullptr, &size, associated.data,
                             static_cast<int>(associated.size)) == 1);
  Check(api.EVP_CipherUpdate(context, out, &size, in.data, static_cast<int>(in.size)) == 1);
  Check(static_cast<size_t>(size) == in.size);
  if (!encrypts) Check(api.EVP_CIPHER_CTX_ctrl(context, kSetTag, kTagBytes, tag) == 1);
  if (api.EVP_CipherFinal_ex(context, out + in.size, &size) != 1) return false;
  return !encrypts || api.EVP_CIPHER_CTX_ctrl(context, kGetTag, kTagBytes, tag) == 1;
}

}  // namespace

void Wipe(void* secret, size_t size) {
  std::memset(secret, 0, size);
  asm volatile("" : : "r"(secret) : "memory");
}

void RequireLibcrypto() { Libcrypto(); }

Nonce RandomNonce() {
  Nonce nonce;
  Check(Libcrypto().RAND_bytes(nonce.data(), nonce.size()) == 1);
  return nonce;
}

void Encrypt(const Key& key, const Nonce& nonce, ByteSpan associated, ByteSpan plain,
             uint8_t* out) {
  Check(RunCipher(true, key, nonce, associated, plain, out, out + plain.size));
}

bool Decrypt(const Key& key, const Nonce& nonce, ByteSpan associated, ByteSpan sealed,
             uint8_t* out) {
  const ByteSpan text{sealed.data, sealed.size - kTagBytes};
  uint8_t tag[kTagBytes];
  std::memcpy(tag, text.data + text.size, kTagBytes);
  return RunCipher(false, key, nonce, associated, text, out, tag);
}

}  // namespace tvmdeploy::seal
