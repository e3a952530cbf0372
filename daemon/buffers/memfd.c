#include "daemon/buffers/memfd.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

int memfd_make(uint64_t size, struct error *err)
{
	int fd = memfd_create("moed-buffer", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (fd < 0)
		return error_errno(err, "cannot make a memfd");
	if (ftruncate(fd, (off_t)size) < 0 || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0) {
		int r = error_errno(err, "cannot size a memfd");
		close(fd);
		return r;
	}
	return fd;
}

int memfd_make_mapped(uint64_t size, void **ret, struct error *err)
{
	const int fd = memfd_make(size, err);
	if (fd < 0)
		return fd;

	void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (data == MAP_FAILED) {
		int r = error_errno(err, "cannot map a memfd");
		close(fd);
		return r;
	}
	*ret = data;
	return fd;
}

int memfd_check(int fd, uint64_t *ret_size, struct error *err)
{
	struct statfs system;
	struct stat status;

	if (fd < 0)
		return error_set(err, -EBADF, "no descriptor came with the buffer, or the daemon has too many open");

	int seals = fcntl(fd, F_GET_SEALS);
	if (seals < 0)
		return error_set(err, -EINVAL, "the buffer's descriptor is not a memfd");
	if (!(seals & F_SEAL_SHRINK))
		return error_set(err, -EINVAL, "the buffer's memfd is not sealed with F_SEAL_SHRINK");

	/* Only now can the size be trusted. */
	if (fstat(fd, &status) < 0 || fstatfs(fd, &system) < 0)
		return error_errno(err, "cannot examine the buffer's memfd");
	if (system.f_type != TMPFS_MAGIC) /* touching a hole punched in huge pages can raise SIGBUS */
		return error_set(err, -EINVAL, "the buffer's memfd uses MFD_HUGETLB, which is not supported");
	*ret_size = (uint64_t)status.st_size;
	return 0;
}
