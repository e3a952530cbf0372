/* Draws the load on a layer's experts as a row of cells, at the cursor. */
#pragma once

#include "client/moectl/document.h"

/* Call this after the terminal has been set up. */
void heat_map_init(void);

struct heat_map {
	size_t experts, per_cell; /* a cell shows the busiest of its experts */
	int cells, cell_width;
};

/* Returns a layout that takes at most `width` columns. `width` is at least 1. */
struct heat_map heat_map_fit(size_t experts, int width);

void heat_map_draw_ruler(const struct heat_map *map);
void heat_map_draw_row(const struct heat_map *map, const json_object *report);
void heat_map_draw_legend(void);
