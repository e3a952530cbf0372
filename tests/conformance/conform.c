/* Runs conformance cases through a real moed, as check.py does, where there is no Python. FORMATS.md describes a case.
 * Per layer it checks the output, the routing, and that a row has the same bits alone as in a batch; and all of
 * that again with the case's adapter, if it has one. One daemon serves the cases in turn, since a CUDA context can
 * take seconds to start. */
#include <getopt.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/safetensors.h"
#include "client/include/moe.h"
#include "common/util.h"
#include "tests/support/daemon.h"

#define CPU_TOLERANCE 1e-4
#define GPU_TOLERANCE 1.5e-2
#define MODEL "model" /* both are folders of a case, and names in the daemon */
#define ADAPTER "adapter"
#define USAGE                                                                                                          \
	"usage: conform [--device cpu|cuda[:N]] [--place LIST] [--tactic NAME] [--buffers host|cuda-ipc|cuda-vmm] "    \
	"CASE_DIR...\n"

/* Rows that are run again without the others. */
static const struct rows {
	uint32_t first, count;
} parts[] = { { 3, 1 }, { 5, 9 } };
#define MIN_ROWS 14

struct options {
	const char *device, *place, *tactic;
	enum moe_buffer_kind buffers;
};

/* A running daemon, if `client` is set. The client lasts as long as it does, and so keeps its own CUDA context. */
struct service {
	struct test_daemon daemon;
	struct moe_client *client, *admin;
};

/* Every element is 4 bytes wide. */
enum field {
	INPUT,
	TOKENS, /* of a hash-routed layer; otherwise it has no columns */
	OUTPUT,
	IDS,
	WEIGHTS,
	N_FIELDS
};
#define ELEMENT_SIZE 4

static const struct {
	const char *name;
	enum dtype dtype;
	bool per_slot; /* it has K columns, not H */
} fields[N_FIELDS] = {
	[INPUT] = { "input", DTYPE_F32, false },	   [TOKENS] = { "token_ids", DTYPE_I32, false },
	[OUTPUT] = { "output", DTYPE_F32, false },	   [IDS] = { "expert_ids", DTYPE_I32, true },
	[WEIGHTS] = { "expert_weights", DTYPE_F32, true },
};

struct trial {
	struct moe_client *client;
	struct moe_model *model;
	struct moe_adapter *adapter; /* or NULL */
	const struct moe_layer_info *layer;
	struct moe_buffer *buffer; /* the fields, one after another */
	uint32_t rows;
	void *want[N_FIELDS], *got[N_FIELDS], *alone[N_FIELDS];
};

/* Passes on the result of a libmoe call, which is given the arguments and then its own kind of error. */
#define LIBMOE(err, function, ...)                                                                                     \
	({                                                                                                             \
		struct moe_error cause_;                                                                               \
		int result_ = function(__VA_ARGS__, &cause_);                                                          \
		result_ < 0 ? error_set(err, result_, #function ": %s", cause_.message) : 0;                           \
	})

static size_t columns(const struct trial *trial, enum field field)
{
	if (field == TOKENS)
		return trial->layer->vocabulary > 0;
	return fields[field].per_slot ? trial->layer->top_k : trial->layer->hidden;
}

static size_t bytes(const struct trial *trial, enum field field, uint32_t rows)
{
	return rows * columns(trial, field) * ELEMENT_SIZE;
}

static size_t buffer_offset(const struct trial *trial, enum field field)
{
	size_t offset = 0;

	for (enum field before = 0; before < field; before++)
		offset += bytes(trial, before, trial->rows);
	return offset;
}

static int load_field(struct trial *trial, const struct safetensors *expected, enum field field, struct error *err)
{
	char name[64];

	if (columns(trial, field) == 0)
		return 0;
	snprintf(name, sizeof name, "layers.%u.%s%s", trial->layer->number, fields[field].name,
		 field == OUTPUT && trial->adapter ? "_adapter" : "");
	const struct tensor *tensor = safetensors_find(expected, name);
	if (!tensor)
		return error_set(err, -ENOENT, "the case has no %s", name);
	if (field == INPUT)
		trial->rows = (uint32_t)MAX(tensor->shape.dims[0], MIN_ROWS);

	struct tensor_shape shape = field == TOKENS ? SHAPE(trial->rows) : SHAPE(trial->rows, columns(trial, field));
	if (tensor->dtype != fields[field].dtype || !shape_equal(&tensor->shape, &shape))
		return error_set(err, -EINVAL, "%s is %s %s, not %s %s", name, tensor->type,
				 shape_show(&tensor->shape).text, dtype_name(fields[field].dtype),
				 shape_show(&shape).text);
	trial->got[field] = calloc(1, tensor->size);
	trial->alone[field] = calloc(1, tensor->size);
	if (!trial->got[field] || !trial->alone[field])
		return error_no_memory(err);
	return tensor_load(tensor, &trial->want[field], err);
}

static int run_rows(const struct trial *trial, struct rows rows, void *const out[N_FIELDS], struct error *err)
{
	struct moe_call call = {
		.size = sizeof call,
		.op = MOE_OP_LAYER,
		.model = trial->model,
		.layer = trial->layer->number,
		.rows = rows.count,
		.adapter = trial->adapter,
	};
	struct moe_tensor *tensors[N_FIELDS] = { &call.x, &call.token_ids, &call.y, &call.ids, &call.weights };

	for (enum field field = 0; field < N_FIELDS; field++)
		*tensors[field] = (struct moe_tensor){
			.buffer = trial->buffer,
			.offset = buffer_offset(trial, field),
			.dtype = fields[field].dtype,
		};

	int r = 0;
	for (enum field field = INPUT; r == 0 && field < OUTPUT && trial->want[field]; field++)
		r = LIBMOE(err, moe_buffer_write, trial->buffer, buffer_offset(trial, field),
			   (const char *)trial->want[field] + bytes(trial, field, rows.first),
			   bytes(trial, field, rows.count));
	if (r == 0)
		r = LIBMOE(err, moe_run, trial->client, &call);
	for (enum field field = OUTPUT; r == 0 && field < N_FIELDS; field++)
		r = LIBMOE(err, moe_buffer_read, trial->buffer, buffer_offset(trial, field), out[field],
			   bytes(trial, field, rows.count));
	return r;
}

/* The daemon lists a row's experts best first, and a case by ascending id. */
static void sort_slots(int32_t *ids, float *weights, uint32_t top_k)
{
	for (uint32_t i = 1; i < top_k; i++) {
		int32_t id = ids[i];
		float weight = weights[i];
		uint32_t j = i;

		for (; j > 0 && ids[j - 1] > id; j--) {
			ids[j] = ids[j - 1];
			weights[j] = weights[j - 1];
		}
		ids[j] = id;
		weights[j] = weight;
	}
}

static int check_close(const struct trial *trial, enum field field, double *worst, struct error *err)
{
	double tolerance = strcmp(trial->layer->device, "cpu") == 0 ? CPU_TOLERANCE : GPU_TOLERANCE;
	const float *got = trial->got[field], *want = trial->want[field];
	double difference = 0, norm = 0;

	for (size_t i = 0; i < trial->rows * columns(trial, field); i++) {
		difference += pow((double)got[i] - want[i], 2);
		norm += pow(want[i], 2);
	}

	double relative = sqrt(difference / norm);
	if (!(relative < tolerance)) /* NaN too */
		return error_set(err, -EDOM, "%s has a relative error of %.1e, and the limit is %.1e",
				 fields[field].name, relative, tolerance);
	*worst = MAX(*worst, relative);
	return 0;
}

static int check_invariance(const struct trial *trial, struct rows rows, struct error *err)
{
	const char *in_batch = (const char *)trial->got[OUTPUT] + bytes(trial, OUTPUT, rows.first);
	int r = run_rows(trial, rows, trial->alone, err);

	if (r == 0 && memcmp(trial->alone[OUTPUT], in_batch, bytes(trial, OUTPUT, rows.count)) != 0)
		return error_set(err, -EDOM, "rows %u..%u differ alone and in the batch", rows.first,
				 rows.first + rows.count - 1);
	return r;
}

static int check_results(const struct trial *trial, double *worst, struct error *err)
{
	uint32_t top_k = trial->layer->top_k;
	int r = run_rows(trial, (struct rows){ 0, trial->rows }, trial->got, err);

	if (r < 0)
		return r;
	for (size_t row = 0; row < trial->rows; row++)
		sort_slots((int32_t *)trial->got[IDS] + row * top_k, (float *)trial->got[WEIGHTS] + row * top_k, top_k);
	if (memcmp(trial->got[IDS], trial->want[IDS], bytes(trial, IDS, trial->rows)) != 0)
		return error_set(err, -EDOM, "other experts were chosen");

	r = check_close(trial, WEIGHTS, worst, err);
	if (r == 0)
		r = check_close(trial, OUTPUT, worst, err);
	for (size_t i = 0; r == 0 && i < ARRAY_SIZE(parts); i++)
		r = check_invariance(trial, parts[i], err);
	return r;
}

static int check_layer(struct trial trial, const struct safetensors *expected, const struct options *options,
		       double *worst, struct error *err)
{
	int r = 0;

	for (enum field field = 0; r == 0 && field < N_FIELDS; field++)
		r = load_field(&trial, expected, field, err);
	if (r == 0)
		r = LIBMOE(err, moe_buffer_create, trial.client, options->buffers, buffer_offset(&trial, N_FIELDS),
			   &trial.buffer);
	if (r == 0)
		r = check_results(&trial, worst, err);
	if (r < 0)
		error_prefix(err, "layer %u", trial.layer->number);
	if (trial.buffer)
		moe_buffer_release(trial.buffer, NULL);
	for (enum field field = 0; field < N_FIELDS; field++) {
		free(trial.want[field]);
		free(trial.got[field]);
		free(trial.alone[field]);
	}
	return r;
}

static int check_layer_count(const struct safetensors *expected, uint32_t served, struct error *err)
{
	uint32_t count = 0;

	for (size_t i = 0; i < expected->count; i++) {
		const char *dot = strrchr(expected->tensors[i].name, '.');

		count += dot && strcmp(dot + 1, fields[INPUT].name) == 0;
	}
	return count == served ? 0 : error_set(err, -EDOM, "%u layers are served, not %u", served, count);
}

static int check_layers(struct trial trial, const struct safetensors *expected, const struct options *options,
			double *worst, struct error *err)
{
	const struct moe_model_info *info = moe_model_describe(trial.model);
	int r = check_layer_count(expected, info->n_layers, err);

	for (uint32_t i = 0; r == 0 && i < info->n_layers; i++) {
		trial.layer = moe_model_layer(trial.model, info->layer_numbers[i]);
		r = check_layer(trial, expected, options, worst, err);
	}
	return r;
}

static int service_stop(struct service *service, struct error *err)
{
	if (service->client)
		moe_disconnect(service->client);
	if (service->admin)
		moe_disconnect(service->admin);
	service->client = service->admin = NULL;

	const int status = test_daemon_stop(&service->daemon);
	return status == 0 ? 0 : error_set(err, -EIO, "moed exited with status %d", status);
}

/* An empty config file lets the daemon start without a model. */
static int service_start(struct service *service, const struct options *options, struct error *err)
{
	const char *flags[9] = { "--config", "/dev/null", "--device", options->device, "--tactic", options->tactic };

	if (options->place) {
		flags[6] = "--place";
		flags[7] = options->place;
	}

	int r = test_daemon_start(&service->daemon, flags, err);
	if (r < 0)
		return r;
	r = LIBMOE(err, moe_connect, service->daemon.admin_socket, NULL, &service->admin);
	if (r == 0)
		r = LIBMOE(err, moe_connect, service->daemon.socket, NULL, &service->client);
	if (r < 0)
		service_stop(service, NULL);
	return r;
}

/* Loads the case's model or, given its name, the adapter. */
static int load(const struct service *service, const char *folder, const char *adapter, struct error *err)
{
	char path[PATH_MAX];
	const struct moe_source source = { sizeof source, .model = MODEL, .adapter = adapter, .folder = path };

	snprintf(path, sizeof path, "%s/%s", folder, adapter ? ADAPTER : MODEL);
	return LIBMOE(err, moe_load, service->admin, &source, NULL);
}

static int check_model(const struct service *service, const char *folder, const struct safetensors *expected,
		       const struct options *options, double *worst, struct error *err)
{
	const bool adapted = folder_has(folder, ADAPTER);
	struct trial trial = { service->client };

	int r = load(service, folder, NULL, err);
	if (r == 0 && adapted)
		r = load(service, folder, ADAPTER, err);
	if (r == 0)
		r = LIBMOE(err, moe_model_open, trial.client, MODEL, &trial.model);
	if (r == 0)
		r = check_layers(trial, expected, options, worst, err);
	if (r == 0 && adapted)
		r = LIBMOE(err, moe_adapter_open, trial.model, ADAPTER, &trial.adapter);
	if (r == 0 && adapted)
		r = check_layers(trial, expected, options, worst, err);
	if (trial.adapter)
		moe_adapter_close(trial.adapter);
	if (trial.model)
		moe_model_close(trial.model);
	return r;
}

/* Passes on the case's `result`. A daemon that the case has ruined is stopped, so that the next case gets a new one. */
static int unload(struct service *service, int result, struct error *err)
{
	const struct moe_source source = { sizeof source, .model = MODEL };

	const int r = LIBMOE(result < 0 ? NULL : err, moe_unload, service->admin, &source, NULL);
	if (result == -ENOTRECOVERABLE || (r < 0 && r != -ENOENT))
		service_stop(service, NULL);
	return result < 0 ? result : r;
}

static int check_case(struct service *service, const char *folder, const struct options *options, double *worst,
		      struct error *err)
{
	struct safetensors *expected;
	char path[PATH_MAX];

	snprintf(path, sizeof path, "%s/expected.safetensors", folder);
	int r = safetensors_open(path, &expected, err);
	if (r < 0)
		return r;
	if (!service->client)
		r = service_start(service, options, err);
	if (r == 0)
		r = unload(service, check_model(service, folder, expected, options, worst, err), err);
	safetensors_close(expected);
	return r;
}

static bool report_case(struct service *service, const char *folder, const struct options *options,
			double *worst_of_all)
{
	int end = (int)strlen(folder);
	struct error err;
	double worst = 0;

	while (end > 1 && folder[end - 1] == '/')
		end--;
	const char *slash = memrchr(folder, '/', end), *name = slash ? slash + 1 : folder;
	int length = end - (int)(name - folder);

	bool ok = check_case(service, folder, options, &worst, &err) == 0;
	if (ok)
		printf("ok   %-24.*s %.1e\n", length, name, worst);
	else
		printf("FAIL %-24.*s %s\n", length, name, err.message);
	fflush(stdout);
	*worst_of_all = MAX(*worst_of_all, worst);
	return ok;
}

static enum moe_buffer_kind buffer_kind(const char *name)
{
	static const char *const names[] = {
		[MOE_BUFFER_HOST] = "host",
		[MOE_BUFFER_CUDA_IPC] = "cuda-ipc",
		[MOE_BUFFER_CUDA_VMM] = "cuda-vmm",
	};

	for (size_t kind = MOE_BUFFER_HOST; kind < ARRAY_SIZE(names); kind++)
		if (strcmp(name, names[kind]) == 0)
			return kind;
	return 0;
}

static bool parse_options(int argc, char **argv, struct options *options)
{
	static const struct option known[] = {
		{ "device", required_argument, NULL, 'd' },
		{ "place", required_argument, NULL, 'p' },
		{ "tactic", required_argument, NULL, 't' },
		{ "buffers", required_argument, NULL, 'b' },
		{ NULL },
	};

	for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;) {
		if (option == 'd')
			options->device = optarg;
		else if (option == 'p')
			options->place = optarg;
		else if (option == 't')
			options->tactic = optarg;
		else if (option == 'b')
			options->buffers = buffer_kind(optarg);
		else
			return false;
	}
	return options->buffers && optind < argc;
}

int main(int argc, char **argv)
{
	struct options options = { .device = "cpu", .tactic = "mma-sync", .buffers = MOE_BUFFER_HOST };
	struct service service = { 0 };
	struct error err;
	double worst = 0;
	int failed = 0;

	if (!parse_options(argc, argv, &options)) {
		fputs(USAGE "$MOED names the daemon's program.\n", stderr);
		return 2;
	}
	for (int i = optind; i < argc; i++)
		failed += !report_case(&service, argv[i], &options, &worst);
	printf("%d passed, %d failed; the worst error within its limit is %.1e\n", argc - optind - failed, failed,
	       worst);
	if (service.client && service_stop(&service, &err) < 0) {
		printf("FAIL %s\n", err.message);
		return 1;
	}
	return failed > 0;
}
