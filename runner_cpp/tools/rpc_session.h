#ifndef TVMDEPLOY_TOOLS_RPC_SESSION_H_
#define TVMDEPLOY_TOOLS_RPC_SESSION_H_

#include "base/file.h"
#include "options.h"

namespace tvmdeploy::rpc {

// Answers an admitted client until it leaves. Its files go to the current folder. A request that is
// malformed or fails gets an exception; only an impossible packet length ends the session.
void AnswerClient(const FileDescriptor& client, const Options& options);

}  // namespace tvmdeploy::rpc

#endif  // TVMDEPLOY_TOOLS_RPC_SESSION_H_
