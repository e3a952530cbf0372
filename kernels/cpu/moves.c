/* Gathers rows for other ranks, and adds up what they return. */
#include "kernels/cpu/batch.h"

#define TASK_VALUES (64 << 10)

/* Fewer would end before other threads were awake to help. */
#define TEAM_MIN_TASKS 8

static uint32_t task_rows(const struct row_move *move)
{
	return DIV_ROUND_UP(TASK_VALUES, move->columns);
}

static void add_row(float *restrict sum, const float *term, size_t n)
{
	for (size_t i = 0; i < n; i++)
		sum[i] += term[i];
}

static void move_task(const struct member *member, uint32_t task)
{
	const struct row_move *move = member->context;
	const uint32_t *numbers = (const uint32_t *)(uintptr_t)move->numbers;

	for (uint32_t i = task * task_rows(move); i < MIN((task + 1) * task_rows(move), move->rows); i++) {
		float *spread = (float *)(uintptr_t)(move->spread.address + numbers[i] * move->spread.stride);
		void *packed = (void *)(uintptr_t)(move->packed.address + i * move->packed.stride);

		if (move->add)
			add_row(spread, packed, move->columns);
		else
			dtype_from_f32(packed, move->packed.dtype, spread, move->columns);
	}
}

static uint32_t count_tasks(const struct row_move *move)
{
	return DIV_ROUND_UP(move->rows, task_rows(move));
}

static void move_tasks(struct member *member)
{
	team_stage(member, count_tasks(member->context), move_task);
}

void move_run(const struct row_move *move, struct team *team)
{
	team_run(team, count_tasks(move) < TEAM_MIN_TASKS, move_tasks, (void *)move);
}
