#pragma once

#include "kernels/batch.h"
#include "kernels/cpu/team.h"

void move_run(const struct row_move *move, struct team *team);
