/* The sockets' files, and who may use them. */
#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/moectl/doctor.h"

/* By the system's records, which a running session does not follow. */
static bool is_listed_in(const struct passwd *user, const struct group *group)
{
	for (char **name = group->gr_mem; *name; name++)
		if (strcmp(*name, user->pw_name) == 0)
			return true;
	return false;
}

static void explain_refusal(struct examination *examination, const char *path, const struct stat *status)
{
	const struct passwd *user = getpwuid(geteuid());
	const struct group *group = getgrgid(status->st_gid);
	char remedy[512];

	if (!(status->st_mode & S_IWGRP) || status->st_gid == 0)
		snprintf(remedy, sizeof remedy,
			 "give the socket mode 0660 and a group for clients: `moed --socket-group NAME`");
	else if (!user || !group)
		snprintf(remedy, sizeof remedy, "join group %u; for a container, add `--group-add %u`", status->st_gid,
			 status->st_gid);
	else if (is_listed_in(user, group))
		snprintf(remedy, sizeof remedy, "log in again: %s joined the group %s after this session began",
			 user->pw_name, group->gr_name);
	else
		snprintf(remedy, sizeof remedy, "run `sudo usermod -aG %s %s`, and log in again", group->gr_name,
			 user->pw_name);
	add_finding(examination, "socket", SEVERITY_PROBLEM, remedy,
		    "%s has mode %04o and group %u, so user %u may not connect", path, status->st_mode & 07777,
		    status->st_gid, geteuid());
}

static bool examine_client_socket(struct examination *examination, const char *path)
{
	struct stat status;

	if (stat(path, &status) < 0)
		add_finding(
			examination, "socket", SEVERITY_PROBLEM,
			errno == EACCES
				? "let this user search every folder above it, as with `chmod o+x FOLDER`"
				: "start the daemon with `sudo systemctl enable --now moed`, or name its socket with "
				  "--socket or $MOED_SOCKET. A container must mount the socket's folder",
			"%s: %s", path, strerror(errno));
	else if (!S_ISSOCK(status.st_mode))
		add_finding(
			examination, "socket", SEVERITY_PROBLEM,
			"remove it. Docker makes a folder when a mounted file is missing, so mount the socket's folder",
			"%s is not a socket", path);
	else if (eaccess(path, W_OK) < 0)
		explain_refusal(examination, path, &status);
	else {
		add_finding(examination, "socket", status.st_mode & S_IWOTH ? SEVERITY_WARNING : SEVERITY_OK,
			    status.st_mode & S_IWOTH ? "any user may connect; set SocketMode=0660 in its unit" : NULL,
			    "%s has mode %04o and group %u", path, status.st_mode & 07777, status.st_gid);
		return true;
	}
	return false;
}

static void examine_admin_socket(struct examination *examination)
{
	struct path path = find_admin_socket(examination->globals);
	struct stat status;

	if (stat(path.text, &status) < 0)
		add_ok(examination, "admin socket", "none is in reach, which is right for a container");
	else if (status.st_mode & S_IWOTH)
		add_finding(examination, "admin socket", SEVERITY_PROBLEM, "give it mode 0600",
			    "any user may load and unload models through %s", path.text);
	else
		add_ok(examination, "admin socket", "%s has mode %04o, and this user %s use it", path.text,
		       status.st_mode & 07777, eaccess(path.text, W_OK) == 0 ? "may" : "may not");
}

bool examine_sockets(struct examination *examination)
{
	bool usable = examine_client_socket(examination, client_socket_path(examination->globals->socket));

	if (usable)
		examine_admin_socket(examination);
	return usable;
}
