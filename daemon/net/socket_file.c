#include "daemon/net/socket_file.h"

#include <fcntl.h>
#include <libgen.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "proto/channel.h"

#define LOCK_TRIES 100
#define LOCK_RETRY_US 10000

static int new_socket(struct error *err)
{
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

	return fd < 0 ? error_errno(err, "cannot make a socket") : fd;
}

/* Keeps two daemons that start at once from each taking the other's socket for a stale one. Whoever can read the folder
 * can hold the lock, so it is not waited for long. Returns a descriptor to close, or -1. */
static int lock_folder(struct sockaddr_un address)
{
	int fd = open(dirname(address.sun_path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	for (int i = 0; fd >= 0 && i < LOCK_TRIES && flock(fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK; i++)
		usleep(LOCK_RETRY_US);
	return fd;
}

static int remove_stale(const struct sockaddr_un *address, struct error *err)
{
	const char *path = address->sun_path;
	struct stat status;

	if (lstat(path, &status) < 0)
		return 0; /* if that matters, bind() will say why */
	if (!S_ISSOCK(status.st_mode))
		return error_set(err, -EEXIST, "%s exists and is not a socket", path);

	int probe = new_socket(err);
	if (probe < 0)
		return probe;

	int r = 0;
	if (connect(probe, (const struct sockaddr *)address, sizeof *address) == 0 || errno == EAGAIN)
		r = error_set(err, -EADDRINUSE, "another daemon is listening on %s", path);
	else if (errno != ECONNREFUSED || unlink(path) < 0)
		r = error_errno(err, "cannot replace the socket %s", path);
	close(probe);
	return r;
}

/* Nobody can connect before listen(), so the first mode of the file does not matter. */
static int make(struct socket_file *file, mode_t mode, gid_t group, struct error *err)
{
	const char *path = file->address.sun_path;
	struct stat status;

	int fd = new_socket(err);
	if (fd < 0)
		return fd;
	file->fd = fd;
	if (bind(fd, (const struct sockaddr *)&file->address, sizeof file->address) < 0 || lstat(path, &status) < 0)
		return error_errno(err, "cannot make the socket %s", path);
	file->inode = status.st_ino;
	if (group != (gid_t)-1 && lchown(path, (uid_t)-1, group) < 0)
		return error_errno(err, "cannot give %s to a group that this user is not in", path);
	if (chmod(path, mode) < 0 || listen(fd, SOMAXCONN) < 0)
		return error_errno(err, "cannot listen on %s", path);
	return 0;
}

int socket_file_open(struct socket_file *file, const char *path, mode_t mode, gid_t group, struct error *err)
{
	*file = (struct socket_file){ .fd = -1 };

	int r = socket_address(path, &file->address, err);
	if (r < 0)
		return r;

	int lock = lock_folder(file->address);
	r = remove_stale(&file->address, err);
	if (r == 0)
		r = make(file, mode, group, err);
	if (r < 0)
		socket_file_close(file);
	if (lock >= 0)
		close(lock);
	return r;
}

int socket_file_adopt(struct socket_file *file, int fd, struct error *err)
{
	struct sockaddr_un address = { 0 };

	if (sd_is_socket_unix(fd, SOCK_STREAM, 1, NULL, 0) <= 0 ||
	    getsockname(fd, (struct sockaddr *)&address, &(socklen_t){ sizeof address - 1 }) < 0 || !*address.sun_path)
		return error_set(err, -EINVAL,
				 "descriptor %d is not a listening Unix stream socket with a file; its unit needs "
				 "ListenStream=PATH and Accept=no",
				 fd);
	if (fcntl(fd, F_SETFL, O_NONBLOCK) < 0)
		return error_errno(err, "cannot use the socket %s", address.sun_path);
	*file = (struct socket_file){ fd, address };
	return 0;
}

/* The file is removed while the socket still listens, and only if no other daemon has replaced it. */
void socket_file_close(struct socket_file *file)
{
	struct stat status;

	if (file->fd < 0)
		return;
	if (file->inode && lstat(file->address.sun_path, &status) == 0 && status.st_ino == file->inode)
		unlink(file->address.sun_path);
	close(file->fd);
	file->fd = -1;
}
