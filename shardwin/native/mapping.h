/* Copying from a mapped file. For a window of a few kB, a system call costs several times as much as its bytes.
 *
 * A mapped page that cannot be read, because the file has shrunk or the disk has failed, raises SIGBUS. During a read
 * that signal ends only the read, which Python then repeats with system calls, and so explains.
 */

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

/* The map of one extent's file, which all threads share. `address` is 0 until one of them has made it, and -1 while it
 * does so or if it has failed. */
typedef struct {
    int64_t address, size, inode;
} Map;

/* Where this thread goes on after a bus error. It is NULL outside a read. */
static __thread sigjmp_buf *escape;
static struct sigaction other_handler;

static void on_bus_error(int number) {
    if (escape) siglongjmp(*escape, 1);
    /* It is not ours. Whoever handled it before gets it, and only once, in case they pass it back. */
    struct sigaction other = other_handler;
    other_handler = (struct sigaction){.sa_handler = SIG_DFL};
    sigaction(number, &other, NULL);
    raise(number);
}

/* Call this with the GIL before each read, since torch's workers and faulthandler set handlers of their own. */
static void catch_bus_errors(void) {
    struct sigaction ours = {.sa_handler = on_bus_error, .sa_flags = SA_NODEFER}, before;
    if (!sigaction(SIGBUS, &ours, &before) && before.sa_handler != on_bus_error) other_handler = before;
}

/* Return the map of an open file, or NULL if it has none or another file has taken its name. */
static const Map *map_of(Map *map, int file) {
    struct stat state;
    int64_t address = 0;
    if (fstat(file, &state)) return NULL;
    if (__atomic_compare_exchange_n(&map->address, &address, -1, 0, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE)) {
        address = (intptr_t)mmap(NULL, state.st_size, PROT_READ, MAP_SHARED, file, 0);
        if (address != -1) madvise((void *)address, state.st_size, MADV_RANDOM);
        map->size = state.st_size;
        map->inode = state.st_ino;
        __atomic_store_n(&map->address, address, __ATOMIC_RELEASE);
    }
    return address != -1 && map->size == state.st_size && map->inode == (int64_t)state.st_ino ? map : NULL;
}

static void unmap(Map *maps, int64_t count) {
    for (Map *map = maps; map < maps + count; map++) {
        if (map->address && map->address != -1) munmap((void *)map->address, map->size);
        map->address = 0;
    }
}
