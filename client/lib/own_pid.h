/* Nearly every function of libmoe asks whether it runs in a forked child, and getpid() is a system call. */
#pragma once

#include <sys/types.h>

pid_t own_pid(void);
