/* Only IEEE arithmetic is used, in a fixed order, so that every machine takes the same steps.
Nothing is allocated in C. library.py has each struct that Python fills in, field for field. */

#include <stdbool.h>
#include <stdint.h>

#define EACH(i, count) for (int64_t i = 0; i < (count); i++)

enum { MOST_LOADS = 64 };

static inline double larger(double a, double b) { return a > b ? a : b; }
static inline double smaller(double a, double b) { return a < b ? a : b; }
