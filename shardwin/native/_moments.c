/* The moments of each column of some rows, and the checksums of their bytes, in one pass and without the GIL.
 * store/moments.py gives the same figures with NumPy.
 *
 * The rows are taken in slabs that fit the processor's cache. The sums of a slab are measured from each column's
 * minimum, so that a large mean costs no digits. The first try takes all values to be finite, which lets the compiler
 * use vectors. A column that proves otherwise is gone through again.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "checksum.h"

/* Wider vectors where the processor has them. Each column is summed in the same order, so the results are the same. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define WIDEST __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST
#endif
#define INLINE static inline __attribute__((always_inline))

#define TILE 256 /* Columns at a time: their sums stay in the nearest cache. */
#define BAND 8   /* Rows at a time: a column's sums stay in registers meanwhile. */
#define FIGURES 5

typedef struct {
    const char *start;
    Py_ssize_t rows, columns, pitch; /* Rows lie `pitch` bytes apart. */
} Rows;

typedef struct {
    double count, low, high, total, squares;
} Sums;

/* The `left` units of `size` bytes from `next` on, whose checksums are still to be written to `out`. */
typedef struct {
    const char *next;
    Py_ssize_t size, left;
    char *out;
} Units;

/* Checksum the units that begin before `address`. This fetches them, just before the moments need them. */
static void checksum_before(Units *units, uintptr_t address) {
    for (; units->left && (uintptr_t)units->next < address; units->left--) {
        uint32_t checksum = crc32c(0, units->next, units->size);
        memcpy(units->out, &checksum, 4);
        units->next += units->size;
        units->out += 4;
    }
}

/* `out` is the column's place in the first row of (FIGURES, columns). */
static void put(double *out, Py_ssize_t columns, Sums s) {
    double shift = s.count ? s.total / s.count : 0;
    double spread = s.squares - s.total * shift;
    out[0] = s.count;
    out[columns] = s.count ? s.low + shift : 0;
    out[2 * columns] = spread < 0 ? 0 : spread;
    out[3 * columns] = s.low;
    out[4 * columns] = s.high;
}

/* Have a band of rows fetched from memory while others are added up. An address past the rows does no harm. */
INLINE void prefetch(Rows in, Py_ssize_t row, Py_ssize_t itemsize) {
    for (int k = 0; k < BAND; k++)
        for (Py_ssize_t done = 0; done < in.columns * itemsize; done += 64)
            __builtin_prefetch((const void *)((uintptr_t)in.start + (row + k) * in.pitch + done), 0, 2);
}

#define AT(T, in, row, column) (((const T *)((in).start + (row) * (in).pitch))[column])

#define DEFINE_MOMENTS(T)                                                                                \
    static Sums finite_##T(Rows in, Py_ssize_t column) {                                                 \
        Sums s = {0, INFINITY, -INFINITY, 0, 0};                                                         \
        for (Py_ssize_t row = 0; row < in.rows; row++) {                                                 \
            double value = AT(T, in, row, column);                                                       \
            if (!isfinite(value)) continue;                                                              \
            s.count += 1;                                                                                \
            s.low = value < s.low ? value : s.low;                                                       \
            s.high = value > s.high ? value : s.high;                                                    \
        }                                                                                                \
        for (Py_ssize_t row = 0; row < in.rows; row++) {                                                 \
            double value = AT(T, in, row, column);                                                       \
            if (!isfinite(value)) continue;                                                              \
            s.total += value - s.low;                                                                    \
            s.squares += (value - s.low) * (value - s.low);                                              \
        }                                                                                                \
        return s;                                                                                        \
    }                                                                                                    \
                                                                                                         \
    INLINE void bound_##T(Rows in, Py_ssize_t row, int band, T *restrict low, T *restrict high) {        \
        for (Py_ssize_t i = 0; i < in.columns; i++) {                                                    \
            T least = low[i], most = high[i];                                                            \
            for (int k = 0; k < band; k++) {                                                             \
                T value = AT(T, in, row + k, i);                                                         \
                least = least < value ? least : value;                                                   \
                most = most > value ? most : value;                                                      \
            }                                                                                            \
            low[i] = least;                                                                              \
            high[i] = most;                                                                              \
        }                                                                                                \
    }                                                                                                    \
                                                                                                         \
    INLINE void add_##T(Rows in, Py_ssize_t row, int band, const double *restrict origin,                \
                        double *restrict total, double *restrict squares) {                              \
        for (Py_ssize_t i = 0; i < in.columns; i++) {                                                    \
            double sum = total[i], square_sum = squares[i];                                              \
            for (int k = 0; k < band; k++) {                                                             \
                double step = AT(T, in, row + k, i) - origin[i];                                         \
                sum += step;                                                                             \
                square_sum += step * step;                                                               \
            }                                                                                            \
            total[i] = sum;                                                                              \
            squares[i] = square_sum;                                                                     \
        }                                                                                                \
    }                                                                                                    \
                                                                                                         \
    /* The moments of at most TILE columns of a slab, which has `columns` in all. */                     \
    WIDEST                                                                                               \
    static void tile_##T(double *out, Py_ssize_t columns, Rows in, Units *units) {                       \
        T low[TILE], high[TILE];                                                                         \
        double origin[TILE], total[TILE] = {0}, squares[TILE] = {0};                                     \
        Py_ssize_t row, banded = in.rows - in.rows % BAND;                                               \
        for (Py_ssize_t i = 0; i < in.columns; i++) {                                                    \
            low[i] = INFINITY;                                                                           \
            high[i] = -INFINITY;                                                                         \
        }                                                                                                \
        for (row = 0; row < banded; row += BAND) {                                                       \
            uintptr_t end = (uintptr_t)in.start + (row + BAND) * in.pitch;                               \
            if (units->left && (uintptr_t)units->next < end) checksum_before(units, end);                \
            bound_##T(in, row, BAND, low, high);                                                         \
        }                                                                                                \
        for (; row < in.rows; row++) bound_##T(in, row, 1, low, high);                                   \
        for (Py_ssize_t i = 0; i < in.columns; i++) origin[i] = low[i];                                  \
        for (row = 0; row < banded; row += BAND) {                                                       \
            prefetch(in, in.rows + row, sizeof(T));                                                      \
            add_##T(in, row, BAND, origin, total, squares);                                              \
        }                                                                                                \
        for (; row < in.rows; row++) add_##T(in, row, 1, origin, total, squares);                        \
        for (Py_ssize_t i = 0; i < in.columns; i++) {                                                    \
            Sums s = {(double)in.rows, low[i], high[i], total[i], squares[i]};                           \
            /* A NaN or an infinity among the values makes their total one too. */                       \
            put(out + i, columns, isfinite(s.total) ? s : finite_##T(in, i));                            \
        }                                                                                                \
    }

DEFINE_MOMENTS(float)
DEFINE_MOMENTS(double)

/* Slab i has the rows from `edges[i]` to `edges[i + 1]`. */
static void sum_slabs(double *out, const Py_buffer *rows, const int64_t *edges, Py_ssize_t slabs, Units *units) {
    Py_ssize_t columns = rows->shape[1], pitch = rows->strides[0];
    for (Py_ssize_t slab = 0; slab < slabs; slab++, out += FIGURES * columns)
        for (Py_ssize_t first = 0; first < columns; first += TILE) {
            const char *start = (const char *)rows->buf + edges[slab] * pitch + first * rows->itemsize;
            Rows in = {start, edges[slab + 1] - edges[slab], columns - first < TILE ? columns - first : TILE, pitch};
            (rows->itemsize == sizeof(float) ? tile_float : tile_double)(out + first, columns, in, units);
        }
    checksum_before(units, UINTPTR_MAX);
}

static int fits(const Py_buffer *out, const Py_buffer *rows, const Py_buffer *edges) {
    if (rows->ndim != 2 || (strcmp(rows->format, "f") && strcmp(rows->format, "d"))) return 0;
    if (rows->shape[1] > 1 && rows->strides[1] != rows->itemsize) return 0;
    if (rows->shape[0] > 1 && rows->strides[0] % rows->itemsize) return 0;
    if ((uintptr_t)rows->buf % rows->itemsize || (uintptr_t)out->buf % 8 || (uintptr_t)edges->buf % 8) return 0;
    const int64_t *edge = edges->buf;
    Py_ssize_t slabs = edges->len / 8 - 1;
    if (slabs < 1 || edge[0] < 0 || edge[slabs] > rows->shape[0]) return 0;
    for (Py_ssize_t slab = 0; slab < slabs; slab++)
        if (edge[slab] >= edge[slab + 1]) return 0;
    return out->len % (slabs * FIGURES * 8) == 0 && out->len / (slabs * FIGURES * 8) == rows->shape[1];
}

/* summarize(out, rows, edges, data, unit) writes the moments of each slab to `out`, of the shape (slabs, 5, columns).
 * It returns the checksum of each whole `unit` bytes of `data`, as uint32, and none without HAS_CRC. */
static PyObject *summarize(PyObject *module, PyObject *args) {
    Py_buffer out, rows, edges, data;
    Py_ssize_t unit;
    PyObject *array, *checksums = NULL;
    if (!PyArg_ParseTuple(args, "w*Oy*y*n", &out, &array, &edges, &data, &unit)) return NULL;
    if (PyObject_GetBuffer(array, &rows, PyBUF_RECORDS_RO) == 0) {
        Py_ssize_t count = unit > 0 && HAS_CRC ? data.len / unit : 0;
        if (!fits(&out, &rows, &edges)) {
            PyErr_SetString(PyExc_ValueError, "the rows are not aligned floats, or do not fit the moments");
        } else if ((checksums = PyBytes_FromStringAndSize(NULL, 4 * count))) {
            Units units = {data.buf, unit, count, PyBytes_AsString(checksums)};
            Py_BEGIN_ALLOW_THREADS
            sum_slabs(out.buf, &rows, edges.buf, edges.len / 8 - 1, &units);
            Py_END_ALLOW_THREADS
        }
        PyBuffer_Release(&rows);
    }
    PyBuffer_Release(&out);
    PyBuffer_Release(&edges);
    PyBuffer_Release(&data);
    return checksums;
}

/* Merge one column's figures. `in` and `out` are its places in the first rows of (sets, FIGURES, columns) and of
 * (FIGURES, columns). */
static void merge_column(double *out, const double *in, Py_ssize_t sets, Py_ssize_t columns) {
    const double *fullest = in;
    double count = 0, shift = 0, spread = 0, low = INFINITY, high = -INFINITY;
    for (Py_ssize_t i = 0; i < sets; i++) {
        const double *set = in + i * FIGURES * columns;
        fullest = set[0] > fullest[0] ? set : fullest;
        count += set[0];
        low = low < set[3 * columns] ? low : set[3 * columns];
        high = high > set[4 * columns] ? high : set[4 * columns];
    }
    for (Py_ssize_t i = 0; i < sets; i++) {
        const double *set = in + i * FIGURES * columns;
        shift += set[0] * (set[columns] - fullest[columns]);
    }
    double mean = fullest[columns] + shift / (count > 1 ? count : 1);
    for (Py_ssize_t i = 0; i < sets; i++) {
        const double *set = in + i * FIGURES * columns;
        double step = set[columns] - mean;
        spread += set[2 * columns] + set[0] * (step * step);
    }
    double figures[FIGURES] = {count, mean, spread, low, high};
    for (int i = 0; i < FIGURES; i++) out[i * columns] = figures[i];
}

/* merge(out, stack) merges a few sets of moments into one. It is too brief to be worth releasing the GIL. */
static PyObject *merge(PyObject *module, PyObject *args) {
    Py_buffer out, stack;
    if (!PyArg_ParseTuple(args, "w*y*", &out, &stack)) return NULL;
    Py_ssize_t columns = out.len / (FIGURES * 8);
    int is_aligned = (uintptr_t)out.buf % 8 == 0 && (uintptr_t)stack.buf % 8 == 0;
    if (is_aligned && columns && out.len % (FIGURES * 8) == 0 && stack.len && stack.len % out.len == 0) {
        for (Py_ssize_t i = 0; i < columns; i++)
            merge_column((double *)out.buf + i, (const double *)stack.buf + i, stack.len / out.len, columns);
    } else {
        PyErr_SetString(PyExc_ValueError, "the sets of moments are not aligned, or do not fit the result");
    }
    PyBuffer_Release(&out);
    PyBuffer_Release(&stack);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

/* chain(checksums, shifts, before) turns the checksums of runs of one size into running ones, as `chained` of
 * store/checksum.py does. */
static PyObject *chain(PyObject *module, PyObject *args) {
    Py_buffer checksums, table;
    unsigned int running;
    if (!PyArg_ParseTuple(args, "w*y*I", &checksums, &table, &running)) return NULL;
    if (table.len == sizeof(Shifts) && (uintptr_t)table.buf % 4 == 0) {
        for (Py_ssize_t done = 0; done + 4 <= checksums.len; done += 4) {
            uint32_t own;
            memcpy(&own, (char *)checksums.buf + done, 4);
            running = shifted(running, table.buf) ^ own;
            memcpy((char *)checksums.buf + done, &running, 4);
        }
    } else {
        PyErr_SetString(PyExc_ValueError, "the shifts are not aligned, or do not fit a checksum");
    }
    PyBuffer_Release(&checksums);
    PyBuffer_Release(&table);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"chain", chain, METH_VARARGS, NULL},
    {"summarize", summarize, METH_VARARGS, NULL},
    {"merge", merge, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_moments", NULL, 0, methods};

PyMODINIT_FUNC PyInit__moments(void) {
    if (HAS_CRC) prepare_checksums();
    return PyModuleDef_Init(&module);
}
