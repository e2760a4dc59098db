/* Preloaded into a process, it appends all that goes into any socket to the file that $SENT_BYTES names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static void note(int fd, const struct iovec *parts, size_t count) {
    const char *path = getenv("SENT_BYTES");
    struct stat about;
    int before = errno;
    if (path && fstat(fd, &about) == 0 && S_ISSOCK(about.st_mode)) {
        int log = open(path, O_WRONLY | O_CREAT | O_APPEND, 0600);
        syscall(SYS_writev, log, parts, count);
        close(log);
    }
    errno = before;
}

#define NOTE_ONE note(fd, &(struct iovec){(void *)data, size}, 1)
#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

ssize_t write(int fd, const void *data, size_t size) {
    NOTE_ONE;
    return NEXT(write)(fd, data, size);
}

ssize_t send(int fd, const void *data, size_t size, int flags) {
    NOTE_ONE;
    return NEXT(send)(fd, data, size, flags);
}

ssize_t writev(int fd, const struct iovec *parts, int count) {
    note(fd, parts, count);
    return NEXT(writev)(fd, parts, count);
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
    note(fd, message->msg_iov, message->msg_iovlen);
    return NEXT(sendmsg)(fd, message, flags);
}
