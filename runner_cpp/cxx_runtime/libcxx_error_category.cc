// Apart from libcxx.cc, because this source changes what the headers declare.
#include "error_category.cpp"
