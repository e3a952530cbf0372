/* The input is a byte that chooses a case's adapter weights, and then an adapter_config.json for them. */
#include <math.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/config/model_config.h"
#include "tests/fuzz/fuzz.h"

static struct replica *replicas;
static struct model_config *models;
static size_t n_replicas;

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	char folder[2 * PATH_MAX];

	n_replicas = replicas_make("*/adapter", "adapter_config.json", &replicas);
	require(models = calloc(n_replicas, sizeof *models));
	for (size_t i = 0; i < n_replicas; i++) {
		snprintf(folder, sizeof folder, "%s/../model", replicas[i].original);
		require(model_config_load(&models[i], &(struct storage){ 0 }, folder, &(struct error){ 0 }) == 0);
	}
	return 0;
}

static int check_factors(void *model, const struct adapter_desc *desc, struct error *err)
{
	const struct update *update = &desc->routed.down;

	for (uint32_t i = 0; update->rank && i < ((const struct model_config *)model)->layer.routed.count; i++)
		require(isfinite(update->factor[i]));
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct checkpoint_adapter *adapter;
	struct error err = { 0 };

	if (size == 0)
		return 0;
	input_as_file(data + 1, size - 1);

	struct model_config *model = &models[data[0] % n_replicas];
	if (refused(adapter_open(model, replicas[data[0] % n_replicas].folder, &adapter, &err), &err))
		return 0;
	require(adapter_read_layer(adapter, model->layers.moe[0], check_factors, model, &err) == 0);
	adapter_close(adapter);
	return 0;
}
