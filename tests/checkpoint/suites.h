#pragma once

#include <check.h>

TCase *safetensors_tests(void);
TCase *weights_tests(void);
TCase *columns_tests(void);
TCase *config_tests(void);
TCase *damage_tests(void);
TCase *fingerprint_tests(void);
TCase *identity_tests(void);
TCase *synth_tests(void);
