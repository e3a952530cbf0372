/* The file of --placement, which says what group of ranks holds each expert. docs/scaling.md has the format. */
#pragma once

#include <json-c/json.h>
#include <stdint.h>

#include "common/error.h"

/* Reads the file, and checks all that can be checked without a model. The file must be made for `groups` groups of
 * ranks, unless that is 0. Release *ret with json_object_put(). */
int placement_read(const char *path, uint32_t groups, json_object **ret, struct error *err);

/* Fills in owners[] with the group of each of a layer's experts, and returns 1. Returns 0 if the file does not name
 * that layer. */
int placement_find(const json_object *placement, const char *model, uint32_t layer, uint32_t experts, uint16_t *owners,
		   struct error *err);
