/* The rules that only one family has. Each is a model_family.read_rest(). */
#pragma once

#include "checkpoint/config/model_config.h"

void read_aria_rules(const struct json_reader *reader, struct model_config *config);
void read_cohere_rules(const struct json_reader *reader, struct model_config *config);
void read_dbrx_rules(const struct json_reader *reader, struct model_config *config);
void read_ernie_rules(const struct json_reader *reader, struct model_config *config);
void read_longcat_rules(const struct json_reader *reader, struct model_config *config);
