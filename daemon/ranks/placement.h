/* The file of --placement, which says what group of ranks holds each expert. docs/scaling.md has the format. */
#pragma once

#include <json-c/json.h>
#include <stdint.h>

#include "common/error.h"

/* Checks all of it that needs no model. `groups` is 0 for any number. Release *ret with json_object_put(). */
int placement_read(const char *path, uint32_t groups, json_object **ret, struct error *err);

/* Returns 1 and fills in owners[experts], or 0 if it does not name that layer. */
int placement_find(const json_object *placement, const char *model, uint32_t layer, uint32_t experts, uint16_t *owners,
		   struct error *err);
