/* Finds the language model in a config.json, which a multimodal model may nest in wrappers. */
#pragma once

#include "checkpoint/config/model_config.h"

/* Gives a reader of the innermost model's keys, and sets the config's family and model_type. The family is that of the
 * innermost model_type that is known, and the config's model_type is the outermost. */
int find_text_model(const struct json_reader *top, struct json_reader *ret, struct model_config *config);
