#include "attribute_oracle.h"

extern "C" void check_attribute(const char* text) { oracle::check(text); }

// GCC reports coverage only through this hook, which libFuzzer refuses. It does read counters that
// are kept in this section.
__attribute__((used, retain, section("__libfuzzer_extra_counters"))) static uint8_t counters[1 << 16];

extern "C" void __wrap___sanitizer_cov_trace_pc() {
  ++counters[reinterpret_cast<uintptr_t>(__builtin_return_address(0)) % sizeof counters];
}
