// A library with each kind of relocation that the loader supports, and variants that it refuses.
float twice(float x);
float absent(float x);
__attribute__((weak)) extern int optional;

const float table[] = {10, 20, 30};
const float* third = &table[2];
static float hundred = 100;
float* local = &hundred;
int calls;

float compute(float x) { return &optional ? 0 : twice(x) + *third + *local + ++calls; }

#if defined(MISSING_IMPORT)
float call_absent(float x) { return absent(x); }
#elif defined(CONSTRUCTOR)
__attribute__((constructor)) static void start(void) { calls = 1; }
#elif defined(THREAD_LOCAL)
__thread int per_thread = 1;
#endif
