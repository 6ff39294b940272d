/* The moments of each column of some rows, without the GIL. store/moments.py does the same in NumPy.
 *
 * The sums are measured from each column's minimum, so that a large mean costs no digits. The first try takes all
 * values to be finite, which lets the compiler use vectors. A column that proves otherwise is gone through again.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

/* Wider vectors where the processor has them. Each column is summed in the same order, so the results are the same. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define WIDEST __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST
#endif

#define TILE 256 /* Columns at a time: their sums stay in the nearest cache. */

typedef struct {
    const char *start;
    Py_ssize_t rows, columns, pitch; /* Rows lie `pitch` bytes apart. */
} Rows;

typedef struct {
    double count, low, high, total, squares;
} Sums;

/* `out` is the column's place in the first row of (5, columns). */
static void put(double *out, Py_ssize_t columns, Sums s) {
    double shift = s.count ? s.total / s.count : 0;
    double spread = s.squares - s.total * shift;
    out[0] = s.count;
    out[columns] = s.count ? s.low + shift : 0;
    out[2 * columns] = spread < 0 ? 0 : spread;
    out[3 * columns] = s.low;
    out[4 * columns] = s.high;
}

#define DEFINE_MOMENTS(T)                                                                \
    static Sums finite_##T(Rows in, Py_ssize_t column) {                                 \
        Sums s = {0, INFINITY, -INFINITY, 0, 0};                                         \
        for (Py_ssize_t row = 0; row < in.rows; row++) {                                 \
            double value = ((const T *)(in.start + row * in.pitch))[column];             \
            if (!isfinite(value)) continue;                                              \
            s.count += 1;                                                                \
            s.low = value < s.low ? value : s.low;                                       \
            s.high = value > s.high ? value : s.high;                                    \
        }                                                                                \
        for (Py_ssize_t row = 0; row < in.rows; row++) {                                 \
            double value = ((const T *)(in.start + row * in.pitch))[column];             \
            if (!isfinite(value)) continue;                                              \
            s.total += value - s.low;                                                    \
            s.squares += (value - s.low) * (value - s.low);                              \
        }                                                                                \
        return s;                                                                        \
    }                                                                                    \
                                                                                         \
    WIDEST                                                                               \
    static void tile_##T(double *out, Rows in, Py_ssize_t first, Py_ssize_t width) {     \
        T low[TILE], high[TILE];                                                         \
        double origin[TILE], total[TILE] = {0}, squares[TILE] = {0};                     \
        for (Py_ssize_t i = 0; i < width; i++) {                                         \
            low[i] = INFINITY;                                                           \
            high[i] = -INFINITY;                                                         \
        }                                                                                \
        for (Py_ssize_t row = 0; row < in.rows; row++) {                                 \
            const T *values = (const T *)(in.start + row * in.pitch) + first;            \
            for (Py_ssize_t i = 0; i < width; i++) {                                     \
                low[i] = low[i] < values[i] ? low[i] : values[i];                        \
                high[i] = high[i] > values[i] ? high[i] : values[i];                     \
            }                                                                            \
        }                                                                                \
        for (Py_ssize_t i = 0; i < width; i++) origin[i] = low[i];                       \
        for (Py_ssize_t row = 0; row < in.rows; row++) {                                 \
            const T *values = (const T *)(in.start + row * in.pitch) + first;            \
            for (Py_ssize_t i = 0; i < width; i++) {                                     \
                double step = values[i] - origin[i];                                     \
                total[i] += step;                                                        \
                squares[i] += step * step;                                               \
            }                                                                            \
        }                                                                                \
        for (Py_ssize_t i = 0; i < width; i++) {                                         \
            Sums s = {(double)in.rows, low[i], high[i], total[i], squares[i]};           \
            /* A NaN or an infinity among the values makes their total one too. */       \
            if (!isfinite(s.total)) s = finite_##T(in, first + i);                       \
            put(out + first + i, in.columns, s);                                         \
        }                                                                                \
    }

DEFINE_MOMENTS(float)
DEFINE_MOMENTS(double)

static int fits(const Py_buffer *out, const Py_buffer *rows) {
    if (rows->ndim != 2 || (strcmp(rows->format, "f") && strcmp(rows->format, "d"))) return 0;
    if (rows->shape[1] > 1 && rows->strides[1] != rows->itemsize) return 0;
    if (rows->shape[0] > 1 && rows->strides[0] % rows->itemsize) return 0;
    if ((uintptr_t)rows->buf % rows->itemsize || (uintptr_t)out->buf % sizeof(double)) return 0;
    return out->len % (5 * sizeof(double)) == 0 && out->len / (Py_ssize_t)(5 * sizeof(double)) == rows->shape[1];
}

static PyObject *moments(PyObject *module, PyObject *args) {
    Py_buffer out, rows;
    PyObject *array;
    if (!PyArg_ParseTuple(args, "w*O", &out, &array)) return NULL;
    if (PyObject_GetBuffer(array, &rows, PyBUF_RECORDS_RO) == 0) {
        if (fits(&out, &rows)) {
            Rows in = {rows.buf, rows.shape[0], rows.shape[1], rows.strides[0]};
            Py_BEGIN_ALLOW_THREADS
            for (Py_ssize_t first = 0; first < in.columns; first += TILE) {
                Py_ssize_t width = in.columns - first < TILE ? in.columns - first : TILE;
                (rows.itemsize == sizeof(float) ? tile_float : tile_double)(out.buf, in, first, width);
            }
            Py_END_ALLOW_THREADS
        } else {
            PyErr_SetString(PyExc_ValueError, "the rows are not aligned floats, or do not fit the moments");
        }
        PyBuffer_Release(&rows);
    }
    PyBuffer_Release(&out);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"moments", moments, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_moments", NULL, 0, methods};

PyMODINIT_FUNC PyInit__moments(void) { return PyModuleDef_Init(&module); }
