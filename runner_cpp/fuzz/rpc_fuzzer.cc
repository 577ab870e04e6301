// What an RPC client sends, through a socket pair into the real session.
#include <sys/socket.h>

#include <algorithm>

#include "harness.h"
#include "rpc_session.h"
#include "rpc_wire.h"

namespace tvmdeploy::fuzz {

bool IsAdmitted(const FileDescriptor& client);  // In rpc_greeting.cc.

void Fuzz(ByteSpan input) {
  // The session reuses its packet buffer, which would hide a read past the end of a short packet.
  Attempt([&] {
    ByteReader body(input, sizeof(uint64_t) + sizeof(rpc::Code));
    const rpc::Arguments arguments(body);
    for (const rpc::Value& value : arguments.values()) {
      if (value.type == kTVMFFIRawStr) RequireWithin(value.bytes, input);
      Require(value.tensor.byte_count <= kMaxTensorBytes, "a tensor's size is bounded");
    }
  });

  // Nobody reads the replies. Without blocking, a full socket ends the session and not the fuzzer.
  int ends[2];
  Require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0, "there is a socket pair");
  const FileDescriptor client(ends[0]), server(ends[1]);
  constexpr size_t kFitsInSocket = 1 << 16;
  Require(client.WriteAll({input.data, std::min(input.size, kFitsInSocket)}), "the input is sent");
  shutdown(client.get(), SHUT_WR);
  // The greeting is optional here, so that a change to it does not hide the packets.
  if (StartsWith(input.text(), "\x71") && !IsAdmitted(server)) return;
  rpc::AnswerClient(server, Options{});
}

}  // namespace tvmdeploy::fuzz
