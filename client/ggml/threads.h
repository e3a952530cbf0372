/* llama.cpp's threads spin between the parts of a graph, so a direct call must run on them and not beside them. */
#pragma once

#include <moe.h>

/* Returns the options that lend that many of llama.cpp's threads, if it uses OpenMP. Otherwise libmoe starts as many.
 */
struct moe_direct_options threads_lend(int count);
