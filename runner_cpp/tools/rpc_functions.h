// The server's global functions that hold no state but the files in the current folder.
#ifndef TVMDEPLOY_TOOLS_RPC_FUNCTIONS_H_
#define TVMDEPLOY_TOOLS_RPC_FUNCTIONS_H_

#include "options.h"
#include "rpc_kernels.h"

namespace tvmdeploy::rpc {

// Null if there is no such function. `server` must outlive it.
Function FindStatelessFunction(std::string_view name, const Options& server);

// The path of an uploaded file. Clients pass their own paths, of which only the last part counts.
std::string UploadPath(std::string_view name);

}  // namespace tvmdeploy::rpc

#endif  // TVMDEPLOY_TOOLS_RPC_FUNCTIONS_H_
