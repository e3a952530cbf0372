/* The config file: INI, with the flags' names as keys. docs/operations.md describes it. */
#pragma once

#include "daemon/config/config.h"

int config_file_apply(const char *path, struct config *config, struct error *err);
