/* A live view of the daemon, its clients, and the load on each layer's experts. */
#include <curses.h>
#include <locale.h>
#include <unistd.h>

#include "client/moectl/heat_map.h"
#include "client/moectl/session.h"
#include "client/moectl/tables.h"
#include "common/util.h"

#define KEY_WAIT_MS 50
#define TEXT_SIZE (64 << 10)
#define LABEL_WIDTH 6	     /* of a layer's number */
#define LEAST_MAP_WIDTH 32   /* figures beside the map never squeeze it below this */
#define KEY_FIGURES_WIDTH 29 /* the imbalance, its chance and its level are worth a coarser map */
#define CLIENT_SHARE 5	     /* one line in so many may list a client */

static double interval_seconds = 1;

struct feed {
	struct moe_subscription *subscription;
	json_object *latest;
};

struct top_screen {
	struct feed stats, clients;
	bool recent;
	size_t model;
	int line;		/* the next to draw */
	long first_layer, page; /* the index at the top, and how many are shown */
	FILE *out;		/* what is printed here reaches the screen through flush_text() */
	char text[TEXT_SIZE];
};

/* ---- Drawing ---- */

/* The last line is the footer's. */
static bool has_room(const struct top_screen *view)
{
	return view->line < LINES - 1;
}

/* How much of the line fits. Part of a number would read as a smaller one. */
static int whole_words(const char *line, int width)
{
	int length = (int)strnlen(line, (size_t)width);

	while (length > 0 && line[length] && line[length] != ' ')
		length--;
	return length;
}

/* Ends the printed text with a newline and draws it. The first line has the given attributes, and starts at `column`.
 */
static void flush_text(struct top_screen *view, int column, attr_t first)
{
	fputc('\n', view->out);
	fputc('\0', view->out);
	rewind(view->out);
	view->text[TEXT_SIZE - 1] = '\0';
	attrset(first);
	for (char *rest = view->text, *line; (line = strsep(&rest, "\n")) && rest && has_room(view); column = 0) {
		mvaddnstr(view->line++, column, line, whole_words(line, COLS - column));
		attrset(A_NORMAL);
	}
	attrset(A_NORMAL);
}

static void draw_clients(struct top_screen *view)
{
	json_object *clients = view->clients.latest;
	size_t most = (size_t)LINES / CLIENT_SHARE;

	if (!json_object_get_boolean(member(clients, "complete")))
		return;
	print_clients(view->out, clients, view->recent, most, COLS);
	flush_text(view, 0, A_BOLD);
}

/* Draws the ruler and the headings for a NULL layer. */
static void draw_layer(struct top_screen *view, const struct heat_map *map, const json_object *layer, int figures)
{
	const json_object *report = layer ? period(layer, view->recent) : NULL;

	if (!has_room(view))
		return;
	mvprintw(view->line, 0, "%*s ", LABEL_WIDTH - 1, layer ? text(layer, "layer") : "layer");
	if (layer)
		heat_map_draw_row(map, report);
	else
		heat_map_draw_ruler(map);
	print_routing(view->out, report, figures);
	flush_text(view, LABEL_WIDTH + map->cells * map->cell_width, A_NORMAL);
}

static void draw_model(struct top_screen *view, const json_object *model)
{
	int experts = (int)length(item(model, "layers", 0), "expert_counts"), room = COLS - LABEL_WIDTH;
	int spare = MAX(room - experts, MIN(KEY_FIGURES_WIDTH, room - LEAST_MAP_WIDTH));
	int figures = print_routing(NULL, NULL, MIN(spare, room / 2));
	long layers = (long)length(model, "layers");

	if (room < 1)
		return;

	struct heat_map map = heat_map_fit((size_t)experts, room - figures);
	fprintf(view->out, "%s: %s load over the mean", text(model, "name"), view->recent ? "recent" : "total");
	if (map.per_cell > 1)
		fprintf(view->out, ", busiest of each %zu", map.per_cell);
	flush_text(view, 0, A_BOLD);
	draw_layer(view, &map, NULL, figures);

	view->page = MAX(LINES - 1 - view->line, 1);
	view->first_layer = MAX(MIN(view->first_layer, layers - view->page), 0);
	for (long i = view->first_layer; i < layers; i++)
		draw_layer(view, &map, item(model, "layers", (size_t)i), figures);
}

static void draw(struct top_screen *view)
{
	static const char *const keys[] = { "q quit", "r recent/total", "m model", "arrows scroll" };
	const json_object *stats = view->stats.latest;

	erase();
	view->line = 0;
	print_summary(view->out, stats);
	flush_text(view, 0, A_NORMAL);
	print_usage(view->out, stats, COLS);
	flush_text(view, 0, A_BOLD);
	draw_clients(view);
	if (view->model >= length(stats, "models"))
		view->model = 0;
	draw_model(view, item(stats, "models", view->model));

	move(LINES - 1, 0);
	clrtoeol();
	heat_map_draw_legend();
	for (size_t i = 0; i < ARRAY_SIZE(keys) && getcurx(stdscr) + 3 + (int)strlen(keys[i]) <= COLS; i++)
		printw("  %s", keys[i]);
	refresh();
}

/* ---- Running ---- */

static void press(struct top_screen *view, int key)
{
	if (key == 'r')
		view->recent = !view->recent;
	else if (key == 'm')
		view->model++;
	else if (key == KEY_DOWN || key == 'j')
		view->first_layer++;
	else if (key == KEY_UP || key == 'k')
		view->first_layer--;
	else if (key == KEY_NPAGE || key == ' ')
		view->first_layer += view->page;
	else if (key == KEY_PPAGE)
		view->first_layer -= view->page;
}

/* Returns 1 if there was a new sample. */
static int refill(struct feed *feed, const char *model, struct error *err)
{
	char *sample;

	int r = moe_subscription_next(feed->subscription, MOE_NO_WAIT, &sample, MOE_ERROR(err));
	if (r == -ETIMEDOUT || r == -EINTR)
		return 0;
	if (r == 0)
		r = document_parse(sample, model, &feed->latest, err);
	return r < 0 ? r : 1;
}

static int watch(struct top_screen *view, const char *model, struct error *err)
{
	for (int key = ERR; key != 'q'; key = getch()) {
		int stats = refill(&view->stats, model, err);
		int clients = stats < 0 ? stats : refill(&view->clients, NULL, err);

		if (clients < 0)
			return clients;
		if (!isatty(STDIN_FILENO))
			return error_set(err, -EIO, "the terminal is gone");
		press(view, key);
		if (stats || clients || key != ERR)
			draw(view);
	}
	return 0;
}

static int take_terminal(struct top_screen *view, const char *model, struct error *err)
{
	setlocale(LC_CTYPE, "");

	SCREEN *screen = newterm(NULL, stdout, stdin);
	if (!screen)
		return error_set(err, -ENOTSUP, "this kind of terminal is unknown; try TERM=xterm");
	cbreak();
	noecho();
	curs_set(0);
	keypad(stdscr, TRUE);
	timeout(KEY_WAIT_MS);
	heat_map_init();

	int r = watch(view, model, err);
	endwin();
	delscreen(screen);
	return r;
}

static int run(const struct globals *globals, char **operands, struct error *err)
{
	static struct top_screen view = { .recent = true };
	const uint32_t interval_ms = (uint32_t)(interval_seconds * 1000);
	struct moe_client *client;

	if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
		return error_set(err, -ENOTTY, "top needs a terminal; moectl stats prints the same figures once");

	int r = connect_as_operator(globals, &client, err);
	if (r < 0)
		return r;
	r = moe_subscribe(client, MOE_TOPIC_STATS, interval_ms, &view.stats.subscription, MOE_ERROR(err));
	if (r == 0)
		r = moe_subscribe(client, MOE_TOPIC_CLIENTS, interval_ms, &view.clients.subscription, MOE_ERROR(err));
	if (r == 0) {
		view.out = fmemopen(view.text, sizeof view.text, "w");
		r = view.out ? take_terminal(&view, globals->model, err) : error_no_memory(err);
	}
	if (view.out)
		fclose(view.out);
	json_object_put(view.stats.latest);
	json_object_put(view.clients.latest);
	moe_disconnect(client);
	return r;
}

static const struct flag flags[] = {
	{ "interval", "SECONDS", "between updates (default 1)", .real = &interval_seconds, .min = 0.05, .max = 3600 },
	{ NULL },
};

const struct command top_command = { "top", NULL, "Watch the clients and a heat map of the experts", flags, run };
