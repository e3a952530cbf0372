/* doctor: looks for what keeps this user from using the daemon, and says how to mend it. */
#include "client/moectl/doctor.h"

static void examine_library(struct examination *examination)
{
	if (strcmp(moe_version(), MOED_VERSION) == 0)
		add_ok(examination, "versions", "moectl and libmoe %s", MOED_VERSION);
	else
		add_finding(examination, "versions", SEVERITY_WARNING,
			    "remove the other libmoe; `ldd $(which moectl)` shows it",
			    "moectl is %s, and the libmoe that it loaded %s", MOED_VERSION, moe_version());
}

static int doctor_run(const struct globals *globals, char **operands, struct error *err)
{
	json_object *root = json_object_new_object();
	struct examination examination = { globals, json_add(root, "findings", json_object_new_array()) };

	examine_library(&examination);
	if (examine_sockets(&examination))
		examine_daemon(&examination);
	examine_gpus(&examination);
	if (as_json)
		print_json(root);
	else
		json_object_put(root);
	if (examination.problems)
		return error_set(err, -EIO, "%u problem%s found", examination.problems,
				 examination.problems == 1 ? "" : "s");
	return 0;
}

const struct command doctor_command = { "doctor", NULL, "Check the sockets, the daemon, the driver and the GPUs",
					json_flags, doctor_run };
