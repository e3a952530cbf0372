#include "common/util.h"
#include "tests/checkpoint/scratch.h"
#include "tests/checkpoint/suites.h"
#include "tests/support/runner.h"

#define TIMEOUT_S 120

int main(void)
{
	TCase *cases[] = {
		safetensors_tests(), weights_tests(),	  columns_tests(),  config_tests(),
		damage_tests(),	     fingerprint_tests(), identity_tests(), synth_tests(),
	};
	Suite *suite = suite_create("checkpoint");

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		tcase_set_timeout(cases[i], TIMEOUT_S);
		tcase_add_unchecked_fixture(cases[i], scratch_create, scratch_remove);
		tcase_add_checked_fixture(cases[i], scratch_enter, NULL);
		suite_add_tcase(suite, cases[i]);
	}
	return run_suite(suite);
}
