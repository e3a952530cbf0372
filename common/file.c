#include "common/file.h"

#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define LFS_SIGNATURE "version https://git-lfs"

static int explain_open_failure(const char *path, struct error *err)
{
	struct stat link;

	if (errno != ENOENT)
		return error_errno(err, "cannot open %s", path);
	if (lstat(path, &link) == 0)
		return error_set(err, -ENOENT, "%s is a link to a file that is missing", path);
	return error_set(err, -ENOENT, "%s is missing", path);
}

static int inspect(struct file *file, struct error *err)
{
	char start[sizeof LFS_SIGNATURE] = "";
	struct stat status;

	if (fstat(file->fd, &status) < 0)
		return error_errno(err, "cannot read %s", file->path);
	if (!S_ISREG(status.st_mode))
		return error_set(err, -EINVAL, "%s is not a regular file", file->path);
	if (status.st_size == 0)
		return error_set(err, -EBADMSG, "%s is empty; the download may have failed", file->path);
	file->size = status.st_size;
	file->modified = status.st_mtim;

	if (pread(file->fd, start, sizeof start - 1, 0) > 0 && strcmp(start, LFS_SIGNATURE) == 0)
		return error_set(err, -EBADMSG, "%s is a Git LFS pointer, not the file itself; run `git lfs pull`",
				 file->path);
	return 0;
}

int file_open(struct file *file, const char *path, struct error *err)
{
	/* Without O_NONBLOCK, a FIFO would hang here before it could be refused. */
	*file = (struct file){ .fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY) };
	if (file->fd < 0)
		return explain_open_failure(path, err);
	file->path = strdup(path);
	if (!file->path) {
		close(file->fd);
		return error_no_memory(err);
	}

	int r = inspect(file, err);
	if (r < 0)
		file_close(file);
	return r;
}

int file_open_upload(struct file *file, const char *name, struct file_upload upload, struct error *err)
{
	*file = (struct file){ strdup(name), upload.fd, upload.size, .is_upload = true, .start = upload.start };
	return file->path ? 0 : error_no_memory(err);
}

void file_close(struct file *file)
{
	if (!file->path)
		return;
	if (!file->is_upload)
		close(file->fd);
	free(file->path);
	file->path = NULL;
}

int file_read_unchecked(const struct file *file, uint64_t offset, size_t size, void *out, struct error *err)
{
	for (size_t done = 0; done < size;) {
		ssize_t n = pread(file->fd, (char *)out + done, size - done, (off_t)(file->start + offset + done));

		if (n > 0)
			done += n;
		else if (n == 0)
			return error_set(err, -ESTALE, "%s was cut short while it was being read", file->path);
		else if (errno != EINTR)
			return error_errno(err, "cannot read %s", file->path);
	}
	return 0;
}

int file_check_unchanged(const struct file *file, struct error *err)
{
	struct stat now;

	if (file->is_upload) /* It cannot shrink, and a client that writes to it only spoils its own adapter. */
		return 0;
	if (fstat(file->fd, &now) < 0)
		return error_errno(err, "cannot read %s", file->path);
	if ((uint64_t)now.st_size != file->size || now.st_mtim.tv_sec != file->modified.tv_sec ||
	    now.st_mtim.tv_nsec != file->modified.tv_nsec)
		return error_set(err, -ESTALE, "%s changed while it was being read", file->path);
	return 0;
}

int file_read_runs(const struct file *file, uint64_t offset, size_t size, uint64_t stride, size_t count, void *out,
		   struct error *err)
{
	for (size_t i = 0; i < count; i++) {
		int r = file_read_unchecked(file, offset + i * stride, size, (char *)out + i * size, err);
		if (r < 0)
			return r;
	}
	return file_check_unchanged(file, err);
}

bool file_has_cached(const struct file *file, uint64_t offset)
{
	return preadv2(file->fd, &(struct iovec){ &(char){ 0 }, 1 }, 1, (off_t)offset, RWF_NOWAIT) == 1;
}

void file_will_read(const struct file *file, uint64_t offset, uint64_t size)
{
	const uint64_t step = 128 << 10; /* the kernel may ignore what one call asks beyond this */

	for (uint64_t done = 0; done < size; done += step)
		posix_fadvise(file->fd, (off_t)(offset + done), (off_t)(size - done < step ? size - done : step),
			      POSIX_FADV_WILLNEED);
}

uint64_t file_read_number(const char *folder, const char *name, const char *key, uint64_t otherwise)
{
	char path[PATH_MAX], line[256];
	const char *value = NULL;

	FILE *file =
		(size_t)snprintf(path, sizeof path, "%s/%s", folder, name) < sizeof path ? fopen(path, "re") : NULL;
	if (!file)
		return otherwise;
	while (!value && fgets(line, sizeof line, file))
		if (strncmp(line, key, strlen(key)) == 0)
			value = line + strlen(key) + strspn(line + strlen(key), " \t");
	fclose(file);
	return value && isdigit((unsigned char)*value) ? strtoull(value, NULL, 0) : otherwise;
}

char *path_join(const char *folder, const char *name)
{
	size_t length = strlen(folder);
	char *path;

	if (asprintf(&path, "%s%s%s", folder, length && folder[length - 1] == '/' ? "" : "/", name) < 0)
		return NULL;
	return path;
}

bool folder_has(const char *folder, const char *name)
{
	char path[PATH_MAX];
	struct stat status;

	return (size_t)snprintf(path, sizeof path, "%s/%s", folder, name) < sizeof path && lstat(path, &status) == 0;
}
