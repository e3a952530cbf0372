/* The limits of a placement file, which `moectl placement` writes and `moed --placement` reads. docs/scaling.md has the
 * format. */
#pragma once

#define PLACEMENT_VERSION 1
#define PLACEMENT_MAX_GROUPS 1024
