// Apart from libcxx.cc, because these sources declare their own copies of the classes.
#include "condition_variable_destructor.cpp"
#include "mutex_destructor.cpp"
