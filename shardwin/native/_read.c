/* Reading many ranges of files, checking each and putting it in place, in one call without the GIL.
 *
 * It explains nothing. A range that fails for any reason is only marked, and the plain reader tries it again.
 */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <nmmintrin.h>
#define WITH_CRC __attribute__((target("sse4.2")))
#define HAS_CRC __builtin_cpu_supports("sse4.2")
#define CRC_WORD _mm_crc32_u64
#define CRC_BYTE _mm_crc32_u8
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define WITH_CRC
#define HAS_CRC 1
#define CRC_WORD __crc32cd
#define CRC_BYTE __crc32cb
#else /* Then the module refuses to load. */
#define WITH_CRC
#define HAS_CRC 0
#define CRC_WORD(crc, word) ((void)(word), (crc))
#define CRC_BYTE(crc, byte) (crc)
#endif

#define PAGE 4096
#define LANES 6
#define LANE_BYTES 1024
#define MOST_VECTORS 1024
#define CACHED_BYTES (1 << 18) /* Rows that are spread are read so many at a time, and stay in the processor's cache. */
#define DIRECT_BYTES (1 << 21) /* A disk needs larger reads. */
#define CHECKED_BYTES (8 * LANES * LANE_BYTES)
#define LARGEST ((int64_t)1 << 40) /* No sum or product of sizes below this overflows here. */

/* Chunk i lies at offset + i * pitch. Counted in the chunks' own bytes, `out` begins at `start`. From `checksum`,
 * the bytes `before` it, its own and those `after` it must lead to `expected`.
 *
 * With `row_bytes` the stored rows are *spread*: each gives some of its bytes to a row of `out`, whose rows have
 * `out_row_bytes`. With `file_size` the file must have that size, and a last row that is spread may end early. */
typedef struct {
    const char *path;
    int direct;
    long long offset, pitch, chunk_bytes, start, before, after;
    unsigned int checksum, expected;
    Py_buffer out;
    long long row_bytes, out_row_bytes;
    const char *copies; /* An array of Copy. */
    Py_ssize_t copies_bytes;
    long long file_size;
} Range;

typedef struct {
    int64_t from, to, size;
} Copy;

/* How LANE_BYTES of zeros change each byte of a checksum. */
static uint32_t shifts[4][256];

static uint32_t shifted(uint32_t crc) {
    return shifts[0][crc & 255] ^ shifts[1][crc >> 8 & 255] ^ shifts[2][crc >> 16 & 255] ^ shifts[3][crc >> 24];
}

static uint64_t word_at(const char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, 8);
    return word;
}

/* CRC-32C without the inversions at its ends. The instruction is slow to answer, so it works on several lanes. */
WITH_CRC static uint32_t continued(uint32_t crc, const char *bytes, size_t size) {
    for (; size >= LANES * LANE_BYTES; bytes += LANES * LANE_BYTES, size -= LANES * LANE_BYTES) {
        uint64_t lanes[LANES] = {crc};
        for (size_t done = 0; done < LANE_BYTES; done += 8)
#pragma GCC unroll 8
            for (size_t k = 0; k < LANES; k++) lanes[k] = CRC_WORD(lanes[k], word_at(bytes + k * LANE_BYTES + done));
        crc = (uint32_t)lanes[0];
        for (size_t k = 1; k < LANES; k++) crc = shifted(crc) ^ (uint32_t)lanes[k];
    }
    for (; size >= 8; bytes += 8, size -= 8) crc = (uint32_t)CRC_WORD(crc, word_at(bytes));
    for (; size; bytes++, size--) crc = CRC_BYTE(crc, (unsigned char)*bytes);
    return crc;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int64_t in_file(const Range *r, int64_t place) {
    return r->offset + place / r->chunk_bytes * r->pitch + place % r->chunk_bytes;
}

static int64_t first_byte(const Range *r) { return in_file(r, r->start - r->before); }

/* The stored bytes that `out` stands for. */
static int64_t own_bytes(const Range *r) {
    return r->row_bytes ? r->out.len / r->out_row_bytes * r->row_bytes : r->out.len;
}

static int64_t stop_byte(const Range *r) { return in_file(r, r->start + own_bytes(r) + r->after - 1) + 1; }

/* Where the piece that begins at `place` goes, and its size. It ends with a chunk, or at an end of `out`. */
static struct iovec piece_at(const Range *r, int64_t place, char *head, char *tail) {
    int64_t end = r->start + r->out.len, stop = end + r->after;
    char *to = tail + (place > end ? place - end : 0);
    if (place < r->start) {
        to = head + (place - r->start + r->before);
        stop = r->start;
    } else if (place < end) {
        to = (char *)r->out.buf + (place - r->start);
        stop = end;
    }
    int64_t in_chunk = r->chunk_bytes - place % r->chunk_bytes;
    return (struct iovec){to, stop - place < in_chunk ? stop - place : in_chunk};
}

/* Straight into place. What lies between two chunks goes to `waste`. */
static int fetch_scattered(int file, const Range *r, char *waste, char *head, char *tail) {
    int64_t place = r->start - r->before, stop = r->start + r->out.len + r->after;
    while (place < stop) {
        struct iovec vectors[MOST_VECTORS];
        int count = 0;
        int64_t offset = in_file(r, place), size = 0;
        while (place < stop && count < MOST_VECTORS - 1) {
            if (count && place % r->chunk_bytes == 0 && r->pitch > r->chunk_bytes)
                vectors[count++] = (struct iovec){waste, r->pitch - r->chunk_bytes};
            vectors[count] = piece_at(r, place, head, tail);
            place += vectors[count++].iov_len;
        }
        for (int k = 0; k < count; k++) size += vectors[k].iov_len;
        if (preadv(file, vectors, count, offset) != size) return 0;
    }
    return 1;
}

/* Whole pages into aligned memory, as direct I/O needs, and a copy into place. */
static int fetch_pages(int file, const Range *r, char *pages, char *head, char *tail) {
    int64_t origin = first_byte(r) / PAGE * PAGE, size = stop_byte(r) - origin;
    if (pread(file, pages, (size + PAGE - 1) / PAGE * PAGE, origin) < size) return 0;
    for (int64_t place = r->start - r->before; place < r->start + r->out.len + r->after;) {
        struct iovec piece = piece_at(r, place, head, tail);
        memcpy(piece.iov_base, pages + (in_file(r, place) - origin), piece.iov_len);
        place += piece.iov_len;
    }
    return 1;
}

static Copy copy_at(const Range *r, Py_ssize_t place) {
    Copy copy;
    memcpy(&copy, r->copies + place, sizeof copy);
    return copy;
}

/* Whole rows, and at least one. */
static int64_t in_rows(const Range *r, int64_t bytes) {
    return (bytes > r->row_bytes ? bytes / r->row_bytes : 1) * r->row_bytes;
}

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t slab_bytes(const Range *r) { return in_rows(r, r->direct ? DIRECT_BYTES : CACHED_BYTES); }

/* Of the stored `rows` from `place` to `end`, those that belong in `out`. */
static void spread(const Range *r, const char *rows, int64_t place, int64_t end) {
    int64_t first = place > r->start ? place : r->start, stop = least(end, r->start + own_bytes(r));
    for (Py_ssize_t k = 0; k < r->copies_bytes && first < stop; k += sizeof(Copy)) {
        Copy copy = copy_at(r, k);
        char *to = (char *)r->out.buf + (first - r->start) / r->row_bytes * r->out_row_bytes + copy.to;
        for (int64_t row = first; row < stop; row += r->row_bytes, to += r->out_row_bytes)
            memcpy(to, rows + (row - place) + copy.from, copy.size);
    }
}

/* A slab at a time into `pages`, where its rows are checked and spread. Returns whether they are sound. */
static int read_spread(int file, const Range *r, char *pages, double *checking) {
    uint32_t crc = ~r->checksum;
    int64_t place = r->start - r->before, stop = r->start + own_bytes(r) + r->after;
    int64_t align = r->direct ? PAGE : 1, step = in_rows(r, CHECKED_BYTES);
    while (place < stop) {
        int64_t size = least(least(stop - place, slab_bytes(r)), r->chunk_bytes - place % r->chunk_bytes);
        int64_t offset = in_file(r, place), skipped = offset % align;
        int64_t there = r->file_size ? least(size, r->file_size - offset) : size;
        if (there <= size - r->row_bytes) return 0;
        if (pread(file, pages, (skipped + there + align - 1) / align * align, offset - skipped) < skipped + there) return 0;
        *checking -= now();
        for (int64_t done = 0; done < size; done += step) {
            crc = continued(crc, pages + skipped + done, least(step, there - done));
            spread(r, pages + skipped + done, place + done, place + least(done + step, size));
        }
        *checking += now();
        place += size;
    }
    return ~crc == r->expected;
}

static int needs_pages(const Range *r) {
    uint64_t all = r->offset | r->pitch | r->chunk_bytes | r->start | r->out.len | (uintptr_t)r->out.buf;
    return r->direct && (all % PAGE || r->before || r->after);
}

/* The aligned memory that it needs for what is not the head or the tail. */
static int64_t aside_bytes(const Range *r) {
    return needs_pages(r) ? stop_byte(r) - first_byte(r) + 2 * PAGE : r->pitch - r->chunk_bytes;
}

static int64_t scratch_bytes(const Range *r) {
    return r->row_bytes ? slab_bytes(r) + 2 * PAGE : aside_bytes(r) + r->before + r->after;
}

static int spreads_within_rows(const Range *r) {
    if (r->row_bytes < 0 || r->row_bytes >= LARGEST || r->out_row_bytes <= 0 || r->file_size < 0) return 0;
    if (r->out.len % r->out_row_bytes || r->out.len / r->out_row_bytes >= LARGEST / r->row_bytes) return 0;
    if (r->start % r->row_bytes || r->before % r->row_bytes || r->after % r->row_bytes) return 0;
    if (r->chunk_bytes % r->row_bytes || r->copies_bytes % sizeof(Copy)) return 0;
    for (Py_ssize_t k = 0; k < r->copies_bytes; k += sizeof(Copy)) {
        Copy copy = copy_at(r, k);
        if (copy.from < 0 || copy.to < 0 || copy.size < 0) return 0;
        if (copy.size > r->row_bytes - copy.from || copy.size > r->out_row_bytes - copy.to) return 0;
    }
    return 1;
}

static int makes_sense(const Range *r) {
    long long sizes[] = {r->pitch, r->chunk_bytes, r->start, r->before, r->after, r->out.len};
    for (size_t k = 0; k < sizeof sizes / sizeof *sizes; k++)
        if (sizes[k] < 0 || sizes[k] >= LARGEST) return 0;
    if (r->offset < 0 || r->offset >= LARGEST << 20 || r->before > r->start || !r->out.len || !r->chunk_bytes) return 0;
    if (r->row_bytes && !spreads_within_rows(r)) return 0;
    return r->pitch >= r->chunk_bytes && r->pitch - r->chunk_bytes <= 2 * PAGE;
}

static int open_file(const Range *r) {
    int flags = O_RDONLY | O_CLOEXEC;
#ifdef O_DIRECT
    flags |= r->direct ? O_DIRECT : 0;
#endif
    int file = open(r->path, flags);
#ifdef POSIX_FADV_RANDOM
    /* A single window. What the system would read beyond it is not wanted. */
    if (file >= 0 && (r->before || r->after)) posix_fadvise(file, 0, 0, POSIX_FADV_RANDOM);
#endif
    return file;
}

/* `scratch` is page-aligned. Returns the seconds that checking took. */
static double read_each(const Range *ranges, Py_ssize_t count, char *scratch, char *sound) {
    int file = -1;
    double checking = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        const Range *r = ranges + i;
        if (!i || r->direct != r[-1].direct || strcmp(r->path, r[-1].path)) {
            if (file >= 0) close(file);
            file = open_file(r);
        }
        struct stat state;
        sound[i] = file >= 0 && (!r->file_size || (!fstat(file, &state) && state.st_size == r->file_size));
        if (!sound[i]) continue;
        if (r->row_bytes) {
            sound[i] = read_spread(file, r, scratch, &checking);
            continue;
        }
        char *head = scratch + aside_bytes(r), *tail = head + r->before;
        sound[i] = (needs_pages(r) ? fetch_pages : fetch_scattered)(file, r, scratch, head, tail);
        if (!sound[i]) continue;
        checking -= now();
        uint32_t crc = continued(~r->checksum, head, r->before);
        crc = continued(crc, r->out.buf, r->out.len);
        sound[i] = ~continued(crc, tail, r->after) == r->expected;
        checking += now();
    }
    if (file >= 0) close(file);
    return checking;
}

static int parse(PyObject *item, Range *r) {
    if (!PyTuple_Check(item)) {
        PyErr_SetString(PyExc_TypeError, "a range must be a tuple");
        return 0;
    }
    if (!PyArg_ParseTuple(item, "ypLLLLLLIIw*|LLy#L", &r->path, &r->direct, &r->offset, &r->pitch, &r->chunk_bytes,
                          &r->start, &r->before, &r->after, &r->checksum, &r->expected, &r->out, &r->row_bytes,
                          &r->out_row_bytes, &r->copies, &r->copies_bytes, &r->file_size))
        return 0;
    if (makes_sense(r)) return 1;
    PyBuffer_Release(&r->out);
    PyErr_SetString(PyExc_ValueError, "a range makes no sense");
    return 0;
}

/* read(ranges, scratch) -> (a byte for each range, which is 1 if it is sound; bytes fetched; seconds of checking).
 * `ranges` is a tuple, which keeps the paths alive. `scratch(size)` gives page-aligned memory. */
static PyObject *read_ranges(PyObject *module, PyObject *args) {
    PyObject *items, *get_scratch, *memory = NULL, *result = NULL;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &items, &get_scratch)) return NULL;
    Py_ssize_t count = PyTuple_Size(items), parsed = 0;
    Range *ranges = calloc(count + 1, sizeof(Range) + 1);
    if (!ranges) return PyErr_NoMemory();
    char *sound = (char *)(ranges + count);
    long long needed = 1, fetched = 0;
    for (; parsed < count && parse(PyTuple_GetItem(items, parsed), ranges + parsed); parsed++) {
        const Range *r = ranges + parsed;
        needed = scratch_bytes(r) > needed ? scratch_bytes(r) : needed;
        fetched += stop_byte(r) - first_byte(r);
    }
    Py_buffer scratch;
    if (parsed == count && (memory = PyObject_CallFunction(get_scratch, "L", needed)) &&
        !PyObject_GetBuffer(memory, &scratch, PyBUF_WRITABLE)) {
        if (scratch.len < needed) {
            PyErr_SetString(PyExc_ValueError, "the scratch memory is too small");
        } else {
            double checking;
            Py_BEGIN_ALLOW_THREADS
            checking = read_each(ranges, count, scratch.buf, sound);
            Py_END_ALLOW_THREADS
            result = Py_BuildValue("NLd", PyBytes_FromStringAndSize(sound, count), fetched, checking);
        }
        PyBuffer_Release(&scratch);
    }
    Py_XDECREF(memory);
    while (parsed) PyBuffer_Release(&ranges[--parsed].out);
    free(ranges);
    return result;
}

/* crc32c(bytes, checksum), for a few bytes: it keeps the GIL. */
static PyObject *crc32c(PyObject *module, PyObject *args) {
    Py_buffer bytes;
    unsigned int checksum;
    if (!PyArg_ParseTuple(args, "y*I", &bytes, &checksum)) return NULL;
    checksum = ~continued(~checksum, bytes.buf, bytes.len);
    PyBuffer_Release(&bytes);
    return PyLong_FromUnsignedLong(checksum);
}

/* running(bytes, checksum, step) -> the checksum after each whole `step` bytes, as uint32. */
static PyObject *running(PyObject *module, PyObject *args) {
    Py_buffer bytes;
    unsigned int checksum;
    Py_ssize_t step;
    if (!PyArg_ParseTuple(args, "y*In", &bytes, &checksum, &step)) return NULL;
    Py_ssize_t count = step > 0 ? bytes.len / step : 0;
    PyObject *result = PyBytes_FromStringAndSize(NULL, 4 * count);
    if (result) {
        char *entries = PyBytes_AsString(result);
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) {
            checksum = ~continued(~checksum, (const char *)bytes.buf + i * step, step);
            memcpy(entries + 4 * i, &checksum, 4);
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&bytes);
    return result;
}

static PyMethodDef methods[] = {{"read", read_ranges, METH_VARARGS, NULL},
                                {"crc32c", crc32c, METH_VARARGS, NULL},
                                {"running", running, METH_VARARGS, NULL},
                                {NULL, NULL, 0, NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_read", NULL, 0, methods};

PyMODINIT_FUNC PyInit__read(void) {
    static const char zeros[LANE_BYTES];
    if (!HAS_CRC) {
        PyErr_SetString(PyExc_ImportError, "this processor has no instruction for CRC-32C");
        return NULL;
    }
    for (int place = 0; place < 4; place++)
        for (uint32_t byte = 0; byte < 256; byte++) shifts[place][byte] = continued(byte << 8 * place, zeros, LANE_BYTES);
    return PyModuleDef_Init(&module);
}
