/* What the C files share. They use only IEEE arithmetic, in a fixed order, so that every machine
takes the same steps. */

#include <stdbool.h>
#include <stdint.h>

#include "library.h"

#define EACH(i, count) for (int64_t i = 0; i < (count); i++)

static inline double larger(double a, double b) { return a > b ? a : b; }
static inline double smaller(double a, double b) { return a < b ? a : b; }
