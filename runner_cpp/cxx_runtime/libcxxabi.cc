// Exceptions and run-time types, from zig's copy of libc++abi. The demangler is left out.
#define _LIBCXXABI_BUILDING_LIBRARY
#define LIBCXXABI_NON_DEMANGLING_TERMINATE

#include "abort_message.cpp"
#include "cxa_aux_runtime.cpp"
#include "cxa_default_handlers.cpp"
#include "cxa_exception.cpp"
#include "cxa_exception_storage.cpp"
#include "cxa_guard.cpp"
#include "cxa_handlers.cpp"
#include "cxa_personality.cpp"
#include "cxa_thread_atexit.cpp"
#include "cxa_virtual.cpp"
#include "fallback_malloc.cpp"
#include "private_typeinfo.cpp"
#include "stdlib_exception.cpp"
#include "stdlib_stdexcept.cpp"
#include "stdlib_typeinfo.cpp"
