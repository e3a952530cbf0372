/* Runs one token through the first MoE layer of a daemon's model.
 *
 *	cc example.c $(pkg-config --cflags --libs libmoe) -o example
 *	MOED_SOCKET=/tmp/moed.sock ./example
 */
#include <moe.h>
#include <stdio.h>

int main(void)
{
	struct moe_client *client = NULL;
	struct moe_model *model;
	struct moe_buffer *buffer;
	struct moe_error err;

	if (moe_connect(NULL, NULL, &client, &err) < 0 || moe_model_open(client, NULL, &model, &err) < 0)
		goto fail;

	const struct moe_layer_info *layer = moe_model_layer(model, moe_model_describe(model)->layer_numbers[0]);
	if (moe_buffer_create(client, MOE_BUFFER_HOST, layer->hidden * sizeof(float), &buffer, &err) < 0)
		goto fail;

	float *token = moe_buffer_data(buffer);
	for (uint32_t i = 0; i < layer->hidden; i++)
		token[i] = 1.0f;

	struct moe_call call = {
		.size = sizeof call,
		.op = MOE_OP_LAYER,
		.model = model,
		.layer = layer->number,
		.rows = 1,
		.x = { .buffer = buffer, .dtype = MOE_F32 },
		.y = { .buffer = buffer, .dtype = MOE_F32 }, /* in place */
	};
	if (moe_run(client, &call, &err) < 0)
		goto fail;

	printf("layer %u: y[0] = %.9g\n", layer->number, token[0]);
	moe_disconnect(client); /* frees the model and the buffer too */
	return 0;

fail:
	fprintf(stderr, "%s\n", err.message);
	moe_disconnect(client);
	return 1;
}
