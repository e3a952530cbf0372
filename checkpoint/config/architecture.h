/* The MoE architectures of llama.cpp, as data. Each is a family of moed's, whose tensors and keys have GGUF's names. */
#pragma once

#include "checkpoint/config/family.h"

struct architecture {
	const char *name;		   /* general.architecture */
	const char *model_type;		   /* of the family whose rules it has */
	enum renormalize_rule renormalize; /* The key that decides is expert_weights_norm. */
	bool renormalizes_softmax;	   /* whatever that key says */
	bool averages;			   /* as in struct model_config, if there is a shared expert */

	/* Where set, one of these is the family of a file that has no selection bias, as that key is off or on. */
	const char *unbiased_model_type, *unbiased_renormalized_model_type;
};

/* Returns -ENOTSUP for an unknown name. */
int architecture_find(const char *name, const struct architecture **ret, struct error *err);

/* Finds the architecture that llama.cpp converts a family to. */
int architecture_of(const struct model_family *family, const struct architecture **ret, struct error *err);

/* Gives a family the names that its tensors and keys have in GGUF, and the defaults that llama.cpp has for the keys. */
void architecture_rename(const struct architecture *architecture, struct model_family *family);
