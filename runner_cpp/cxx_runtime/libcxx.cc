// The parts of libc++ that the runner uses, from zig's copy of its sources. zig would build all of
// it, with locales, streams and the filesystem, which takes minutes. If a cross build cannot find a
// symbol of namespace std, add its source here, or in a file of its own if the two clash.
#include "call_once.cpp"
#include "chrono.cpp"
#include "condition_variable.cpp"
#include "exception.cpp"
#include "functional.cpp"
#include "hash.cpp"
#include "mutex.cpp"
#include "new.cpp"
#include "new_handler.cpp"
#include "new_helpers.cpp"
#include "optional.cpp"
#include "stdexcept.cpp"
#include "string.cpp"
#include "system_error.cpp"
#include "variant.cpp"
#include "verbose_abort.cpp"
