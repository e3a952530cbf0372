/* The shapes that `moectl synth` knows. */
#pragma once

#include <stdint.h>

#include "checkpoint/config/family.h"

struct synth_shape {
	struct model_family family;
	uint32_t hidden, width, experts, top_k;
	/* Each is used only if the family has such a thing. */
	uint32_t shared;	     /* the shared expert's width, in routed experts */
	uint32_t groups, top_groups; /* 0 without groups */
	uint32_t latent;
	double scale;
};

/* Takes a name, or FAMILY:H,I,E,K. Whether the sizes can be served is left to model_config_parse(). */
int synth_shape_parse(const char *text, struct synth_shape *ret, struct error *err);
