#include "daemon/direct/loans.h"

#include <stdlib.h>

struct loan *loans_find(const struct loans *loans, const struct catalog_entry *entry)
{
	struct loan *loan;

	LIST_FOREACH (loan, &loans->served, link)
		if (loan->entry == entry)
			break;
	return loan;
}

struct loan *loans_get(struct loans *loans, const struct catalog_entry *entry, struct model *model)
{
	struct loan *loan = loans_find(loans, entry);

	if (!loan) {
		loan = calloc(1, sizeof *loan + model->n_layers * sizeof *loan->is_lent);
		if (!loan)
			return NULL;
		loan->entry = entry;
		loan->model = model;
		LIST_INSERT_HEAD(&loans->served, loan, link);
	}
	loan->leases++;
	return loan;
}

void loans_put(struct loans *loans, struct loan *loan)
{
	if (--loan->leases)
		return;
	if (loan->entry) {
		LIST_REMOVE(loan, link);
	} else {
		loans->stats->lent_cpu_bytes -= loan->cpu_bytes;
		loans->stats->lent_gpu_bytes -= loan->gpu_bytes;
	}
	free(loan);
}

void loan_add_layer(struct loan *loan, size_t index, bool on_gpu, uint64_t bytes)
{
	*(on_gpu ? &loan->gpu_bytes : &loan->cpu_bytes) += loan->is_lent[index] ? 0 : bytes;
	loan->is_lent[index] = true;
}

void loans_revoke(struct loans *loans, struct loan *loan)
{
	LIST_REMOVE(loan, link);
	loan->entry = NULL;
	loan->model = NULL;
	loans->stats->lent_cpu_bytes += loan->cpu_bytes;
	loans->stats->lent_gpu_bytes += loan->gpu_bytes;
}
