/* Input files that may be damaged, or change while they are open. They are never mapped: a mapped file that shrinks
 * kills the process, where a read only fails. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#include "common/error.h"

struct file {
	char *path; /* The file's path; NULL unless the file is open. */
	int fd;
	uint64_t size;
	struct timespec modified;

	/* An upload is a part of a sealed memfd that a client has sent. It begins at `start`. */
	bool is_upload;
	uint64_t start;
};

/* Whoever describes an upload keeps its descriptor open while it is read. */
struct file_upload {
	int fd;
	uint64_t start, size;
};

/* Opens a regular file, through symbolic links. It refuses what a failed download leaves behind: an empty file, or a
 * Git LFS pointer. */
int file_open(struct file *file, const char *path, struct error *err);

/* `name` takes the place of a path in messages. */
int file_open_upload(struct file *file, const char *name, struct file_upload upload, struct error *err);
void file_close(struct file *file);

/* Reads `count` runs of `size` bytes, which start `stride` bytes apart in the file, and packs them at `out`. Returns
 * -ESTALE if the file has been written to since it was opened. Several threads may call this at once. */
int file_read_runs(const struct file *file, uint64_t offset, size_t size, uint64_t stride, size_t count, void *out,
		   struct error *err);

static inline int file_read(const struct file *file, uint64_t offset, size_t size, void *out, struct error *err)
{
	return file_read_runs(file, offset, size, 0, 1, out, err);
}

/* These are the two halves of file_read(), for a caller that makes many small reads and then checks once. */
int file_read_unchecked(const struct file *file, uint64_t offset, size_t size, void *out, struct error *err);
int file_check_unchanged(const struct file *file, struct error *err);

/* Returns whether a byte is in the page cache, or false if the file system cannot tell. */
bool file_has_cached(const struct file *file, uint64_t offset);

/* Asks the kernel to start reading these bytes into the page cache. */
void file_will_read(const struct file *file, uint64_t offset, uint64_t size);

/* Reads one of the kernel's files, and returns the number that follows `key` at the start of a line. The number is
 * decimal, or hexadecimal after "0x". If there is no such file, line or number, the result is `otherwise`. */
uint64_t file_read_number(const char *folder, const char *name, const char *key, uint64_t otherwise);

/* Returns "folder/name", which the caller frees, or NULL if memory ran out. */
char *path_join(const char *folder, const char *name);

/* Returns whether the folder has an entry of that name. A dangling link counts, so that opening it can say what is
 * wrong. */
bool folder_has(const char *folder, const char *name);
