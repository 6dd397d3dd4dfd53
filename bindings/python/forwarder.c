/* The wheel's libroikit.so, which passes every call on to libroikit.so.0.
 *
 * Programs that were linked with -lroikit against a wheel ask the loader for libroikit.so, and all
 * others for libroikit.so.0. A wheel can hold no link, and a second copy would have its own thread
 * pool and settings. This library depends on libroikit.so.0, so the loader gives it the one that the
 * process already has, or else the one beside it.
 *
 * It defines the functions because ld does not look for them in a library's dependencies. An ELF
 * filter would do the same with no code, but dlopen mishandles filters before glibc 2.32. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "roikit.h"

/* The library that the loader chose, unless it is older than the wheel. Our callers may need
 * functions and fields that an older one lacks, so then the wheel's own is loaded as well. */
static void* real_library(void) {
  void* chosen = dlopen("libroikit.so.0", RTLD_LAZY | RTLD_NOLOAD);
  void* version = chosen ? dlsym(chosen, "roikit_version") : NULL;
  if (version && strverscmp(((const char* (*)(void))version)(), WHEEL_VERSION) >= 0) return chosen;
  return dlopen("$ORIGIN/libroikit.so.0", RTLD_LAZY);
}

/* Looks a function up at its first call. Like the loader, it ends the process if there is none. */
static void* resolve(void* _Atomic* cache, const char* name) {
  void* function = *cache;
  if (function) return function;
  void* library = real_library();
  function = library ? dlsym(library, name) : NULL;
  if (!function) {
    fprintf(stderr, "roikit: cannot call %s: %s\n", name, dlerror());
    abort();
  }
  *cache = function;
  return function;
}

#define REAL(name, cache) ((__typeof__(&name))resolve(&cache, #name))

#include "forwarded.inc"
