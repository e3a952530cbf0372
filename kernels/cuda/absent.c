/* What stands for the CUDA back end in a build without nvcc. */
#include "kernels/cuda/description.h"

static int refuse(struct error *err)
{
	return error_set(err, -ENODEV, "moed was built without CUDA");
}

int cuda_backend_open(const struct backend_options *options, struct backend **ret, struct error *err)
{
	return refuse(err);
}

int cuda_count_gpus(struct error *err)
{
	return refuse(err);
}

/* No layer is on a GPU, so nothing reaches these two. */
void cuda_describe_layer(const struct backend_layer *layer, struct image_description *ret)
{
}

void cuda_describe_adapter(const struct backend_adapter *adapter, struct image_description *ret)
{
}

int cuda_trials_run(const struct trial_order *order, const struct layer_desc *desc, trial_report *report, void *context,
		    struct error *err)
{
	return refuse(err);
}
