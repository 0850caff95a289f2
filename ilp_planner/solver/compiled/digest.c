/* Stamps the library with the digest of its sources, which setup.py passes to the compiler. */

#include "common.h"

uint64_t source_digest(void) { return SOURCE_DIGEST; }
