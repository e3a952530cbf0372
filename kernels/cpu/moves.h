#pragma once

#include "kernels/backend.h"
#include "kernels/cpu/team.h"

void move_run(const struct row_move *move, struct team *team);
