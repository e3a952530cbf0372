/* Tells whether a checkpoint or an adapter has changed on disk, without reading it. */
#pragma once

#include <stdint.h>

/* A hash of the identity, size and time of each JSON and safetensors file in a folder or a hub id's snapshot, through
 * links. 0 if they cannot be listed. */
uint64_t folder_stamp(const char *name);
