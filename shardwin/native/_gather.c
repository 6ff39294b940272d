/* Cutting windows on the host. torch.index_select gives the same bytes, and is used where this is not built.
 *
 * A large batch is written with streaming stores. They spare the read of each cache line that is about to be
 * overwritten, which is a third of the memory traffic, and leave the caches to the training step. Intel's Skylake
 * servers are slow at those, and copy a quarter faster with plain stores to lines that were fetched ahead.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __SSE2__
#include <cpuid.h>
#include <emmintrin.h>
#endif

#define LINE 64
#define TILE 16
#define LARGE_BYTES (4 << 20)
#define WINDOWS_AHEAD 2
#define BYTES_AHEAD 2048

typedef struct {
    Py_ssize_t row_bytes, first, rows, step, item_bytes; /* item_bytes is 0 unless windows are transposed. */
} Shape;

static int streaming = 1;

static void put(char *out, const char *in, size_t size, int large) {
#ifdef __SSE2__
    if (large && size >= 4 * LINE) {
        size_t done = -(uintptr_t)out % LINE;
        memcpy(out, in, done);
        if (streaming) {
            for (; done + LINE <= size; done += LINE)
                for (size_t k = done; k < done + LINE; k += 16)
                    _mm_stream_si128((__m128i *)(out + k), _mm_loadu_si128((const __m128i *)(in + k)));
        } else {
            for (; done + LINE <= size; done += LINE) {
                /* A prefetch past the end does no harm, but a pointer there would be undefined. */
                __builtin_prefetch((void *)((uintptr_t)in + done + BYTES_AHEAD), 0, 2);
                __builtin_prefetch((void *)((uintptr_t)out + done + BYTES_AHEAD), 0, 2);
                memcpy(out + done, in + done, LINE);
            }
        }
        out += done, in += done, size -= done;
    }
#endif
    memcpy(out, in, size);
}

/* `columns` columns of `rows` rows, which lie `pitch` bytes apart, to (columns, rows). */
static inline void turn(char *out, const char *in, size_t rows, size_t columns, size_t pitch, size_t item) {
    size_t row = 0;
#ifdef __SSE2__
    for (; item == 4 && columns % 4 == 0 && row + 4 <= rows; row += 4)
        for (size_t column = 0; column < columns; column += 4) {
            const char *from = in + row * pitch + column * 4;
            __m128 v[4];
            for (size_t k = 0; k < 4; k++) v[k] = _mm_loadu_ps((const float *)(from + k * pitch));
            _MM_TRANSPOSE4_PS(v[0], v[1], v[2], v[3]);
            for (size_t k = 0; k < 4; k++) _mm_storeu_ps((float *)(out + ((column + k) * rows + row) * 4), v[k]);
        }
#endif
    for (size_t column = 0; column < columns; column++)
        for (size_t r = row; r < rows; r++)
            memcpy(out + (column * rows + r) * item, in + r * pitch + column * item, item);
}

/* A few columns at a time go through `tile`, which stays in the cache. */
static void put_transposed(char *out, const char *in, Shape s, char *tile, int large) {
    size_t item = s.item_bytes, width = s.row_bytes / item, pitch = s.step * s.row_bytes;
    for (size_t first = 0; first < width; first += TILE) {
        size_t columns = width - first < TILE ? width - first : TILE;
        const char *from = in + first * item;
        switch (item) { /* Constants, so that each copy becomes one instruction. */
            case 1: turn(tile, from, s.rows, columns, pitch, 1); break;
            case 2: turn(tile, from, s.rows, columns, pitch, 2); break;
            case 4: turn(tile, from, s.rows, columns, pitch, 4); break;
            default: turn(tile, from, s.rows, columns, pitch, 8);
        }
        put(out + first * s.rows * item, tile, columns * s.rows * item, large);
    }
}

static void fetch_ahead(const char *in, size_t size) {
#ifdef __GNUC__
    for (size_t done = 0; done < size; done += LINE) __builtin_prefetch(in + done);
#endif
}

static void cut(char *out, const char *table, const int64_t *starts, size_t count, Shape s, char *tile) {
    size_t size = s.rows * s.row_bytes;
    int large = count * size >= LARGE_BYTES;
    for (size_t i = 0; i < count; i++, out += size) {
        const char *in = table + (starts[i] + s.first) * s.row_bytes;
        if (i + WINDOWS_AHEAD < count)
            fetch_ahead(table + (starts[i + WINDOWS_AHEAD] + s.first) * s.row_bytes, size < BYTES_AHEAD ? size : BYTES_AHEAD);
        if (s.item_bytes) {
            /* Columns are read with a stride that the processor does not foresee. */
            if (s.step == 1 && size <= 1 << 20) fetch_ahead(in, size);
            put_transposed(out, in, s, tile, large);
        } else if (s.step == 1) {
            put(out, in, size, large);
        } else {
            for (Py_ssize_t row = 0; row < s.rows; row++)
                put(out + row * s.row_bytes, in + row * s.step * s.row_bytes, s.row_bytes, large);
        }
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
}

static int fits(const Py_buffer *out, const Py_buffer *table, const Py_buffer *starts, Shape s) {
    Py_ssize_t count = starts->len / 8, item = s.item_bytes;
    if (s.row_bytes < 1 || s.first < 0 || s.rows < 1 || s.step < 1 || out->len != count * s.rows * s.row_bytes) return 0;
    if (item && ((item != 1 && item != 2 && item != 4 && item != 8) || s.row_bytes % item)) return 0;
    int64_t stop = table->len / s.row_bytes - s.first - (s.rows - 1) * s.step;
    for (Py_ssize_t i = 0; i < count; i++)
        if (((int64_t *)starts->buf)[i] < 0 || ((int64_t *)starts->buf)[i] >= stop) return 0;
    return 1;
}

static PyObject *gather(PyObject *module, PyObject *args) {
    Py_buffer out, table, starts;
    Shape s;
    char *tile = NULL;
    if (!PyArg_ParseTuple(args, "w*y*y*nnnnn", &out, &table, &starts, &s.row_bytes, &s.first, &s.rows, &s.step, &s.item_bytes))
        return NULL;
    if (!fits(&out, &table, &starts, s)) {
        PyErr_SetString(PyExc_IndexError, "the windows do not fit the table or the batch");
    } else if (s.item_bytes && !(tile = malloc(TILE * s.rows * s.item_bytes))) {
        PyErr_NoMemory();
    } else {
        Py_BEGIN_ALLOW_THREADS
        cut(out.buf, table.buf, starts.buf, starts.len / 8, s, tile);
        Py_END_ALLOW_THREADS
    }
    free(tile);
    PyBuffer_Release(&out);
    PyBuffer_Release(&table);
    PyBuffer_Release(&starts);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

/* Choose the stores of large batches, and return the choice before. The tests run both on any processor. */
static PyObject *use_streaming(PyObject *module, PyObject *choice) {
    int before = streaming;
    streaming = choice == Py_True;
    return PyBool_FromLong(before);
}

static PyMethodDef methods[] = {
    {"gather", gather, METH_VARARGS, NULL},
    {"use_streaming", use_streaming, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_gather", NULL, 0, methods};

PyMODINIT_FUNC PyInit__gather(void) {
#ifdef __SSE2__
    unsigned signature, b, c, d;
    /* Family 6, model 85: Skylake, Cascade Lake and Cooper Lake servers. */
    if (__get_cpuid(1, &signature, &b, &c, &d) && (signature & 0xFFF0FF0) == 0x50650) streaming = 0;
#endif
    return PyModuleDef_Init(&module);
}
