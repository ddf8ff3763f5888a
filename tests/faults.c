// Preloaded into weir by the tests. It fails the FAULT_AT-th step that changes the disk, with the error FAULT_ERRNO
// or else with SIGKILL. Under FAULT_DISK it keeps, by inode, what a power cut would leave: each file and directory
// as it was when it was last synced.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static int steps;

static int fails(void) {
  if (__atomic_add_fetch(&steps, 1, __ATOMIC_SEQ_CST) != atoi(getenv("FAULT_AT"))) return 0;
  if (!(errno = atoi(getenv("FAULT_ERRNO")))) kill(getpid(), SIGKILL);
  return 1;
}

static void keep(const char *path, int with_children) {
  struct stat status, child;
  char name[4096], draft[4096], bytes[65536];
  // It stays open, so that no other file gets its inode.
  int file = open(path, O_RDONLY);
  if (file < 0 || fstat(file, &status)) return;
  snprintf(draft, sizeof draft, "%s/draft-%d", getenv("FAULT_DISK"), file);
  FILE *out = fopen(draft, "w");
  DIR *directory = S_ISDIR(status.st_mode) ? fdopendir(file) : NULL;
  for (struct dirent *entry; directory && (entry = readdir(directory));) {
    snprintf(name, sizeof name, "%s/%s", path, entry->d_name);
    if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..") || fstat(open(name, O_RDONLY), &child)) continue;
    fprintf(out, "%c %lu %s\n", S_ISDIR(child.st_mode) ? 'd' : 'f', (unsigned long)child.st_ino, entry->d_name);
    if (with_children) keep(name, 1);
  }
  for (ssize_t count; !directory && (count = read(file, bytes, sizeof bytes)) > 0;) fwrite(bytes, 1, count, out);
  fclose(out);
  snprintf(name, sizeof name, "%s/%lu", getenv("FAULT_DISK"), (unsigned long)status.st_ino);
  NEXT(rename)(draft, name);
}

__attribute__((constructor)) static void start(void) { keep(".", 1); }

int fsync(int file) {
  char path[64];
  if (fails()) return -1;
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  keep(path, 0);
  return 0;
}

int fdatasync(int file) { return fsync(file); }
int rename(const char *from, const char *to) { return fails() ? -1 : NEXT(rename)(from, to); }
int unlink(const char *path) { return fails() ? -1 : NEXT(unlink)(path); }
int ftruncate64(int file, off64_t size) { return fails() ? -1 : NEXT(ftruncate64)(file, size); }

// Runs of state are written at offsets. The first write to each file counts as a step.
ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
  return offset == 0 && fails() ? -1 : NEXT(pwrite64)(file, bytes, count, offset);
}
