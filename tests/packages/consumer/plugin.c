/* Someone else's shared object, which uses roikit. */
#include "roikit.h"

int plugin_get_threads(void) { return (int)roikit_get_num_threads(); }

int plugin_set_threads(int count) { return roikit_set_num_threads(count); }
