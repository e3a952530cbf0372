#include "daemon/net/closer.h"

#include <fcntl.h>
#include <stdint.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/thread.h"

static int queue = -1; /* the pipe's end to which descriptors' numbers are written */

static void *work(void *argument)
{
	int pipe = (int)(intptr_t)argument, fd;

	while (TEMP_FAILURE_RETRY(read(pipe, &fd, sizeof fd)) == sizeof fd) {
		setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){ 0 }, sizeof(struct linger));
		close(fd);
	}
	close(pipe);
	return NULL;
}

int closer_start(struct error *err)
{
	pthread_t thread;
	int ends[2];

	if (pipe2(ends, O_CLOEXEC) < 0)
		return error_errno(err, "cannot make a pipe");

	int r = thread_start(&thread, "moed-closer", work, (void *)(intptr_t)ends[0], err);
	if (r < 0) {
		close(ends[0]);
		close(ends[1]);
		return r;
	}
	pthread_detach(thread);
	queue = ends[1];
	fcntl(queue, F_SETFL, O_NONBLOCK);
	return 0;
}

void closer_stop(void)
{
	if (queue >= 0)
		close(queue);
	queue = -1;
}

void close_later(int fd)
{
	if (write(queue, &fd, sizeof fd) != sizeof fd)
		close(fd);
}
