#include "daemon/net/listener.h"

#include <grp.h>
#include <libgen.h>
#include <netdb.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "common/log.h"
#include "proto/channel.h"
#include "proto/paths.h"

#define CLIENT_MODE 0660
#define ADMIN_MODE 0600
#define FOLDER_MODE 0755
#define ADMIN_NAME "admin" /* The admin socket's FileDescriptorName= in its systemd unit. */

/* ---- Metrics ---- */

static int listen_tcp(const struct addrinfo *address, struct error *err)
{
	int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (fd < 0)
		return error_errno(err, "cannot make a socket");

	if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) == 0 &&
	    bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0)
		return fd;

	int r = error_errno(err, "cannot listen");
	close(fd);
	return r;
}

/* Logs the address that the socket really has, since the kernel may have chosen the port. */
static void announce_metrics(int fd)
{
	struct sockaddr_storage address = { 0 };
	socklen_t size = sizeof address;
	char host[NI_MAXHOST], port[NI_MAXSERV];

	if (getsockname(fd, (struct sockaddr *)&address, &size) == 0 &&
	    getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
			NI_NUMERICHOST | NI_NUMERICSERV) == 0)
		log_info(address.ss_family == AF_INET6 ? "metrics on http://[%s]:%s/metrics"
						       : "metrics on http://%s:%s/metrics",
			 host, port);
}

static int open_metrics(struct listeners *listeners, const struct endpoint *endpoint, struct error *err)
{
	const struct addrinfo hints = { .ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV };
	struct addrinfo *addresses;

	int r = getaddrinfo(endpoint->host, endpoint->port, &hints, &addresses);
	if (r != 0)
		return error_set(err, -EINVAL, "cannot find the host: %s", gai_strerror(r));
	r = -EINVAL;
	for (const struct addrinfo *address = addresses; address && r < 0; address = address->ai_next)
		r = listen_tcp(address, err);
	freeaddrinfo(addresses);
	if (r < 0)
		return r;
	listeners->metrics = r;
	announce_metrics(r);
	return 0;
}

/* ---- Socket activation ---- */

static bool is_open_to_all(const struct socket_file *file)
{
	struct stat status;

	return stat(file->address.sun_path, &status) == 0 && (status.st_mode & S_IWOTH);
}

static int adopt(struct listeners *listeners, int fd, bool admin, const struct config *config, struct error *err)
{
	struct socket_file *file = admin ? &listeners->admin : &listeners->clients;
	const char *path = file->address.sun_path, *configured = admin ? config->admin_socket : config->socket;

	if (file->fd >= 0)
		return error_set(
			err, -EINVAL,
			"too many were passed: one is for clients, and one with FileDescriptorName=" ADMIN_NAME);

	int r = socket_file_adopt(file, fd, err);
	if (r < 0)
		return r;
	if (admin && is_open_to_all(file))
		return error_set(err, -EPERM, "any user could load models through %s; give it SocketMode=0600", path);
	if (is_open_to_all(file))
		log_warning("any user may connect to %s; SocketMode=0660 would admit only its group", path);
	if ((*configured && strcmp(configured, path) != 0) || (!admin && *config->socket_group))
		log_warning("%s comes from a socket unit, so the options for that socket have no effect", path);
	return 0;
}

static int adopt_all(struct listeners *listeners, const struct config *config, struct error *err)
{
	char **names = NULL;
	int n = sd_listen_fds_with_names(1, &names), r = n < 0 ? error_set(err, n, "%s", strerror(-n)) : 0;

	for (int i = 0; i < n; i++) {
		if (r == 0)
			r = adopt(listeners, SD_LISTEN_FDS_START + i, strcmp(names[i], ADMIN_NAME) == 0, config, err);
		free(names[i]);
	}
	free(names);
	if (r < 0)
		error_prefix(err, "the sockets from systemd");
	return r;
}

/* ---- The config's sockets ---- */

static int find_group(const struct config *config, gid_t *ret, struct error *err)
{
	const char *name = config->socket_group;
	const struct group *group = *name ? getgrnam(name) : NULL;
	bool is_number = *name && strlen(name) < 10 && !name[strspn(name, "0123456789")];

	*ret = group ? group->gr_gid : is_number ? (gid_t)strtoul(name, NULL, 10) : (gid_t)-1;
	return group || is_number || !*name ? 0
					    : error_set(err, -ENOENT, "--socket-group: there is no group '%s'", name);
}

static struct path admin_path(const struct config *config, const char *client_path)
{
	struct path path;

	if (!*config->admin_socket)
		return (strcmp(client_path, DEFAULT_SOCKET) == 0 ? admin_socket_apart
								 : admin_socket_beside)(client_path);
	memcpy(path.text, config->admin_socket, sizeof path.text);
	return path;
}

static int of_flag(const char *flag, int result, struct error *err)
{
	if (result < 0)
		error_prefix(err, "%s", flag);
	return result;
}

int listeners_check(const struct config *config, struct error *err)
{
	const char *path = config_socket(config);
	struct sockaddr_un address;
	gid_t group;

	int r = of_flag("--socket", socket_address(path, &address, err), err);
	if (r == 0)
		r = of_flag("--admin-socket", socket_address(admin_path(config, path).text, &address, err), err);
	return r < 0 ? r : find_group(config, &group, err);
}

/* Only the default folders are the daemon's to make. It never removes them, since containers may have mounted one. */
static void make_default_folder(const char *path)
{
	char copy[PATH_MAX];

	if (strcmp(path, DEFAULT_SOCKET) != 0 && strcmp(path, DEFAULT_ADMIN_SOCKET) != 0)
		return;
	snprintf(copy, sizeof copy, "%s", path);

	const char *folder = dirname(copy);
	if (mkdir(folder, FOLDER_MODE) == 0)
		chmod(folder, FOLDER_MODE); /* The umask may have narrowed the mode. */
}

static int open_file(struct socket_file *file, const char *path, mode_t mode, gid_t group, struct error *err)
{
	if (file->fd >= 0)
		return 0;
	make_default_folder(path);
	return socket_file_open(file, path, mode, group, err);
}

static int open_missing(struct listeners *listeners, const struct config *config, struct error *err)
{
	struct socket_file *clients = &listeners->clients;
	gid_t group;

	int r = find_group(config, &group, err);
	if (r == 0)
		r = of_flag("--socket", open_file(clients, config_socket(config), CLIENT_MODE, group, err), err);
	if (r == 0) {
		struct path path = admin_path(config, clients->address.sun_path);

		r = of_flag("--admin-socket", open_file(&listeners->admin, path.text, ADMIN_MODE, (gid_t)-1, err), err);
	}
	if (r == 0 && *config->metrics.port && (r = open_metrics(listeners, &config->metrics, err)) < 0)
		error_prefix(err, "--metrics on %s, port %s", config->metrics.host, config->metrics.port);
	return r;
}

int listeners_open(struct listeners *listeners, const struct config *config, struct error *err)
{
	*listeners = (struct listeners){ { -1 }, { -1 }, -1 };

	int r = adopt_all(listeners, config, err);
	if (r == 0)
		r = open_missing(listeners, config, err);
	if (r < 0)
		listeners_close(listeners);
	return r;
}

void listeners_close(struct listeners *listeners)
{
	if (listeners->metrics >= 0)
		close(listeners->metrics);
	listeners->metrics = -1;
	socket_file_close(&listeners->admin);
	socket_file_close(&listeners->clients);
}
