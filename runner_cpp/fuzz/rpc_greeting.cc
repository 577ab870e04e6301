// The parser of the greeting is private to its file. Nothing else in that file is called.
#include "rpc_server.cc"

namespace tvmdeploy::fuzz {

bool IsAdmitted(const FileDescriptor& client) {
  return rpc::Admit(client, "key", Options{}).has_value();
}

}  // namespace tvmdeploy::fuzz
