/* The engine's inner loops, which run without the GIL. This file only turns arguments into the headers' structures.
 *
 * Arrays are of int64 unless their use says otherwise. Tables that hold addresses are made by store/read/, which
 * keeps that memory alive.
 */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return b == 1 ? a : (a + b - 1) / b; }

/* Return the index of the last of `count` rising values, `step` apart, that is not above `value`; 0 if all are. */
static inline int64_t last_at_most(const int64_t *values, int64_t step, int64_t count, int64_t value) {
    int64_t low = 0;
    for (; count > 1; count -= count / 2) low += values[(low + count / 2) * step] <= value ? count / 2 : 0;
    return low;
}

#include "checksum.h"
#include "copy.h"
#include "locate.h"
#include "mapping.h"
#include "read.h"

/* The buffers of a tuple of arrays. */
typedef struct {
    Py_buffer *views;
    Py_ssize_t count;
} Arrays;

static void release(Arrays *arrays) {
    while (arrays->count) PyBuffer_Release(arrays->views + --arrays->count);
    free(arrays->views);
}

/* The first `writable` of them are written to. On an error, which is set, `arrays` must still be released. */
static int borrow(Arrays *arrays, PyObject *tuple, Py_ssize_t expected, Py_ssize_t writable) {
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < expected) return PyErr_SetString(PyExc_ValueError, "there are too few arrays"), 0;
    if (!(arrays->views = calloc(count + 1, sizeof(Py_buffer)))) return PyErr_NoMemory(), 0;
    for (; arrays->count < count; arrays->count++) {
        int flags = arrays->count < writable ? PyBUF_WRITABLE : PyBUF_SIMPLE;
        if (PyObject_GetBuffer(PyTuple_GetItem(tuple, arrays->count), arrays->views + arrays->count, flags)) return 0;
    }
    return 1;
}

static int require(int condition) {
    if (!condition) PyErr_SetString(PyExc_ValueError, "the arrays do not fit together");
    return condition;
}

static char *carve(char **scratch, int64_t size) {
    char *first = *scratch;
    *scratch += ceil_div(size, PAGE) * PAGE;
    return first;
}

enum { EXTENTS, CHECKSUMS, MAPS, STARTS, SLOTS, FIRSTS, STOPS, PIECE_STARTS, PIECE_ROWS, PATHS, LEARNED, RULES, BLOCKS };

/* Check what can be checked of the tables, and return the bytes of scratch memory that they need, or 0. */
static int64_t size_scratch(Read *r, const Py_buffer *b, int64_t unit_bytes) {
    int64_t formats = b[RULES].len / sizeof(Rule) / r->output_count, columns = 1, transposed = 0;
    int fits = r->range_count <= INT32_MAX && b[SLOTS].len == b[STARTS].len && r->extent_count > 0 && r->piece_count > 0;
    fits = fits && b[PIECE_STARTS].len == b[PIECE_ROWS].len + 8 && r->most_segments > 0 && r->slab_bytes > 0;
    fits = fits && (r->firsts_step ? b[FIRSTS].len == b[STARTS].len : 1) && (r->stops_step ? b[STOPS].len == b[STARTS].len : 1);
    fits = fits && (!r->learned || b[LEARNED].len == (r->extent_count + 1) * (int64_t)sizeof(Learned)) && formats > 0;
    fits = fits && (!r->maps || b[MAPS].len == (r->extent_count + 1) * (int64_t)sizeof(Map));
    for (int64_t k = 0; k < r->output_count; k++) fits = fits && r->block_counts[k] > 0;
    if (!require(fits && unit_bytes >= 0 && r->index_bytes >= 0)) return 0;
    for (const Rule *rule = r->rules; rule < r->rules + formats * r->output_count; rule++) {
        columns = most(columns, rule->columns);
        transposed |= rule->transposed;
    }
    r->tiles.values = transposed ? most(TURNED_VALUES, 16 * columns) : most(TILE_VALUES, columns);
    r->decoded_bytes = unit_bytes;
    /* A slab is rounded out to whole units, and a page of padding may follow each large chunk. */
    r->fetched_bytes = unit_bytes ? 2 * r->slab_bytes + 2 * unit_bytes + r->index_bytes + 4 * PAGE : 0;
    r->most_found = r->fetched_bytes / 256 + 2;
    return r->fetched_bytes + r->decoded_bytes + r->index_bytes + 4 * r->most_found + 4 * 8 * r->tiles.values +
           2 * sizeof(Segment) * r->most_segments + 10 * PAGE;
}

/* read(arrays, scratch, unit_bytes, index_bytes, slab_bytes, most_segments, uncached_from, decompress)
 *
 * `arrays` are those of the enum above, with the blocks of each output at the end. `scratch(size)` gives page-aligned
 * memory. Returns whether all went well, and then the fields of a `ReadCost`. */
static PyObject *read_ranges(PyObject *module, PyObject *args) {
    PyObject *tuple, *get_scratch, *memory = NULL, *result = NULL;
    long long unit_bytes, index_bytes, slab_bytes, most_segments, uncached_from, decompress;
    if (!PyArg_ParseTuple(args, "O!OLLLLLL", &PyTuple_Type, &tuple, &get_scratch, &unit_bytes, &index_bytes, &slab_bytes,
                          &most_segments, &uncached_from, &decompress))
        return NULL;
    Arrays arrays = {0};
    if (!borrow(&arrays, tuple, BLOCKS + 1, STARTS)) return release(&arrays), NULL;
    const Py_buffer *b = arrays.views;
    int64_t outputs = arrays.count - BLOCKS, block_counts[outputs];
    const Block *blocks[outputs];
    for (int64_t k = 0; k < outputs; k++) blocks[k] = b[BLOCKS + k].buf, block_counts[k] = b[BLOCKS + k].len / sizeof(Block);
    Read r = {
        .starts = b[STARTS].buf, .slots = b[SLOTS].buf, .firsts = b[FIRSTS].buf, .stops = b[STOPS].buf,
        .range_count = b[STARTS].len / 8, .firsts_step = b[FIRSTS].len != 8, .stops_step = b[STOPS].len != 8,
        .piece_starts = b[PIECE_STARTS].buf, .piece_rows = b[PIECE_ROWS].buf, .piece_count = b[PIECE_ROWS].len / 8,
        .extents = b[EXTENTS].buf, .extent_count = b[EXTENTS].len / (int64_t)sizeof(Extent) - 1, .paths = b[PATHS].buf,
        .learned = b[LEARNED].len ? b[LEARNED].buf : NULL, .checksums = b[CHECKSUMS].buf, .checksum_count = b[CHECKSUMS].len / 4,
        .maps = b[MAPS].len ? b[MAPS].buf : NULL,
        .uncached_from = uncached_from, .slab_bytes = slab_bytes, .decompress = (Decompress)(intptr_t)decompress,
        .rules = b[RULES].buf, .blocks = blocks, .block_counts = block_counts, .output_count = outputs,
        .most_segments = most_segments, .index_bytes = index_bytes, .file = -1, .table = -1,
    };
    int64_t needed = size_scratch(&r, b, unit_bytes);
    Py_buffer scratch;
    if (needed && (memory = PyObject_CallFunction(get_scratch, "L", (long long)needed)) &&
        !PyObject_GetBuffer(memory, &scratch, PyBUF_WRITABLE)) {
        if (require(scratch.len >= needed)) {
            char *next = scratch.buf, **tiles[] = {&r.tiles.packed, &r.tiles.work, &r.tiles.converted, &r.tiles.turned};
            r.fetched = carve(&next, r.fetched_bytes);
            r.decoded = carve(&next, r.decoded_bytes);
            r.index = carve(&next, r.index_bytes);
            r.found = (uint32_t *)carve(&next, 4 * r.most_found);
            for (int k = 0; k < 4; k++) *tiles[k] = carve(&next, 8 * r.tiles.values);
            r.segments = (Segment *)carve(&next, sizeof(Segment) * r.most_segments);
            r.sorted = (Segment *)carve(&next, sizeof(Segment) * r.most_segments);
            int done;
            if (r.maps) catch_bus_errors();
            Py_BEGIN_ALLOW_THREADS
            done = run_guarded_read(&r);
            finish_streaming();
            Py_END_ALLOW_THREADS
            result = Py_BuildValue("NLdddL", PyBool_FromLong(done), (long long)r.bytes, r.reading, r.checking,
                                   r.copying, (long long)r.requests);
        }
        PyBuffer_Release(&scratch);
    }
    Py_XDECREF(memory);
    release(&arrays);
    return result;
}

/* unmap(maps) ends the maps that reads have noted in that table. No read may be using it. */
static PyObject *unmap_files(PyObject *module, PyObject *args) {
    Py_buffer maps;
    if (!PyArg_ParseTuple(args, "w*", &maps)) return NULL;
    unmap(maps.buf, maps.len / sizeof(Map));
    PyBuffer_Release(&maps);
    Py_RETURN_NONE;
}

enum {
    ROWS, CLASSES, DRAWS, PACKED_GROUPS, PACKED_OFFSETS, PACKED, FIRST_DRAWS, GROUP_BOUNDS, ANCHOR_FIRSTS, ANCHOR_NUMBERS,
    SLOPE_TABLE, CELL_GROUPS, CELL_CLASSES, CELL_COUNTS, CELL_PLACES, CELL_CIRCLES, CIRCLES, SEARCH_ARRAYS
};

/* locate(arrays, stride, chunk_rows, most_cells, key, in_time_order), as `locate` in locate.h. */
static PyObject *locate_draws(PyObject *module, PyObject *args) {
    PyObject *tuple;
    long long stride, chunk_rows, most_cells, left = 0;
    unsigned long long key;
    int in_time_order;
    if (!PyArg_ParseTuple(args, "O!LLLKp", &PyTuple_Type, &tuple, &stride, &chunk_rows, &most_cells, &key, &in_time_order))
        return NULL;
    Arrays arrays = {0};
    if (!borrow(&arrays, tuple, SEARCH_ARRAYS, DRAWS)) return release(&arrays), NULL;
    const Py_buffer *b = arrays.views;
    Search s = {
        .first_draws = b[FIRST_DRAWS].buf, .group_bounds = b[GROUP_BOUNDS].buf, .group_count = b[FIRST_DRAWS].len / 8 - 1,
        .anchor_firsts = b[ANCHOR_FIRSTS].buf, .anchor_numbers = b[ANCHOR_NUMBERS].buf, .anchor_runs = b[ANCHOR_FIRSTS].len / 8,
        .cell_groups = b[CELL_GROUPS].buf, .cell_classes = b[CELL_CLASSES].buf, .cell_counts = b[CELL_COUNTS].buf,
        .cell_places = b[CELL_PLACES].buf, .cell_circles = b[CELL_CIRCLES].buf, .cell_count = b[CELL_GROUPS].len / 8,
        .circles = b[CIRCLES].len ? b[CIRCLES].buf : NULL, .slopes = b[SLOPE_TABLE].buf,
        .stride = stride, .chunk_rows = chunk_rows, .in_time_order = in_time_order, .key = key,
        .packed_groups = b[PACKED_GROUPS].buf, .packed_group_count = b[PACKED_GROUPS].len / 8,
        .packed_offsets = b[PACKED_OFFSETS].buf, .packed = b[PACKED].buf,
    };
    const int64_t *draws = b[DRAWS].buf, count = b[DRAWS].len / 8;
    int fits = b[ROWS].len == b[DRAWS].len && b[CLASSES].len == b[DRAWS].len && b[SLOPE_TABLE].len == 8 * SLOPES;
    fits = fits && s.group_count > 0 && b[GROUP_BOUNDS].len == b[FIRST_DRAWS].len && !s.first_draws[0];
    fits = fits && s.anchor_runs > 0 && b[ANCHOR_NUMBERS].len == b[ANCHOR_FIRSTS].len + 8 && s.cell_count > 0;
    fits = fits && b[PACKED_OFFSETS].len / 8 == (s.packed_group_count ? s.packed_group_count : s.group_count);
    fits = fits && stride > 0 && chunk_rows > 0 && chunk_rows <= 1 << 20 && most_cells > 0 && most_cells <= 1 << 20;
    for (int k = CELL_CLASSES; k <= (s.circles ? CELL_CIRCLES : CELL_COUNTS); k++) fits = fits && b[k].len == b[CELL_GROUPS].len;
    for (int64_t i = 0; fits && i < count; i++)
        fits = draws[i] >= (i ? draws[i - 1] : 0) && draws[i] < s.first_draws[s.group_count];
    int64_t listed = s.circles && in_time_order ? chunk_rows : 0;
    if (require(fits) && !(s.sets = malloc(most_cells * sizeof(Set) + 16 * listed))) PyErr_NoMemory();
    if (s.sets) {
        s.listed = (int64_t *)(s.sets + most_cells);
        s.ends = s.listed + listed;
        Py_BEGIN_ALLOW_THREADS
        left = locate(&s, draws, b[ROWS].buf, b[CLASSES].buf, count, most_cells);
        Py_END_ALLOW_THREADS
    }
    free(s.sets);
    release(&arrays);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(left);
}

/* pack((packed, offsets, classes, sizes)) -> the words of `packed` in use, or 0 if it is too small. It and `classes` are
 * of int32. Each of `sizes` is the anchors of a group, which are packed from `offsets[group]` on. */
static PyObject *pack_groups(PyObject *module, PyObject *tuple) {
    Arrays arrays = {0};
    if (!borrow(&arrays, tuple, 4, 2)) return release(&arrays), NULL;
    const Py_buffer *b = arrays.views;
    const int64_t *sizes = b[3].buf, groups = b[3].len / 8;
    int64_t anchors = 0, used = 1, *offsets = b[1].buf;
    int fits = b[1].len == b[3].len;
    for (int64_t group = 0; fits && group < groups; anchors += sizes[group++]) fits = sizes[group] > 0 && sizes[group] < 1 << 30;
    if (require(fits && b[2].len / 4 == anchors)) {
        const int32_t *classes = b[2].buf;
        Py_BEGIN_ALLOW_THREADS
        for (int64_t group = 0; used && group < groups; classes += sizes[group++]) {
            offsets[group] = used;
            int64_t words = pack_classes((int32_t *)b[0].buf + used, b[0].len / 4 - used, classes, (int32_t)sizes[group]);
            used = words ? used + words : 0;
        }
        Py_END_ALLOW_THREADS
    }
    release(&arrays);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(used);
}

/* permute(indexes, keys, side, size) moves `indexes` through the permutation of range(size), in place. */
static PyObject *permute_indexes(PyObject *module, PyObject *args) {
    Py_buffer indexes, keys;
    long long side, size;
    if (!PyArg_ParseTuple(args, "w*y*LL", &indexes, &keys, &side, &size)) return NULL;
    int64_t *values = indexes.buf, count = indexes.len / 8;
    int fits = keys.len == 8 * ROUNDS && side > 0 && side < 1 << 30 && side * side >= size;
    for (int64_t i = 0; i < count; i++) fits &= values[i] >= 0 && values[i] < size;
    if (require(fits)) {
        Py_BEGIN_ALLOW_THREADS
        permute(values, count, keys.buf, side, size);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&indexes);
    PyBuffer_Release(&keys);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

/* find((indexes, rising, values)) notes where each value is among the rising ones, or -1. It looks just after the last
 * one that it found before it searches, since the times of a series mostly follow the calendar. */
static PyObject *find_values(PyObject *module, PyObject *tuple) {
    Arrays arrays = {0};
    if (!borrow(&arrays, tuple, 3, 1)) return release(&arrays), NULL;
    const Py_buffer *b = arrays.views;
    const int64_t *rising = b[1].buf, known = b[1].len / 8, *values = b[2].buf, count = b[2].len / 8;
    int64_t *indexes = b[0].buf, at = 0;
    if (require(b[0].len == b[2].len)) {
        Py_BEGIN_ALLOW_THREADS
        for (int64_t i = 0; i < count; i++) {
            for (int64_t end = least(at + 8, known); at < end && rising[at] < values[i];) at++;
            int is_below = at == known || rising[at] >= values[i], is_above = !at || rising[at - 1] < values[i];
            if (!(is_below && is_above)) {
                at = last_at_most(rising, 1, known, values[i]);
                at += rising[at] < values[i];
            }
            indexes[i] = at < known && rising[at] == values[i] ? at++ : -1;
        }
        Py_END_ALLOW_THREADS
    }
    release(&arrays);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

/* running(bytes, checksum, step) -> the checksum after each whole `step` bytes, as uint32. It needs HAS_CRC. */
static PyObject *running(PyObject *module, PyObject *args) {
    Py_buffer bytes;
    unsigned int checksum;
    Py_ssize_t step;
    if (!PyArg_ParseTuple(args, "y*In", &bytes, &checksum, &step)) return NULL;
    Py_ssize_t count = step > 0 && HAS_CRC ? bytes.len / step : 0;
    PyObject *result = PyBytes_FromStringAndSize(NULL, 4 * count);
    if (result) {
        char *entries = PyBytes_AsString(result);
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) {
            checksum = crc32c(checksum, (const char *)bytes.buf + i * step, step);
            memcpy(entries + 4 * i, &checksum, 4);
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&bytes);
    return result;
}

/* pretend(streaming_pays, has_avx2, has_avx512) lets the tests run the code of other processors. Vectors can only be
 * taken away. */
static PyObject *pretend(PyObject *module, PyObject *args) {
    int streaming, avx2, avx512;
    if (!PyArg_ParseTuple(args, "ppp", &streaming, &avx2, &avx512)) return NULL;
    if (HAS_CRC) prepare_checksums();
    prepare_copying();
    streaming_pays = streaming;
    has_avx2 &= avx2;
    has_avx512 &= avx512;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"read", read_ranges, METH_VARARGS, NULL},
    {"unmap", unmap_files, METH_VARARGS, NULL},
    {"locate", locate_draws, METH_VARARGS, NULL},
    {"pack", pack_groups, METH_O, NULL},
    {"permute", permute_indexes, METH_VARARGS, NULL},
    {"find", find_values, METH_O, NULL},
    {"running", running, METH_VARARGS, NULL},
    {"pretend", pretend, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static int add_constants(PyObject *module) { return PyModule_AddIntConstant(module, "HAS_CRC", HAS_CRC != 0); }

static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_constants}, {0, NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_engine", NULL, 0, methods, slots};

PyMODINIT_FUNC PyInit__engine(void) {
    if (HAS_CRC) prepare_checksums();
    prepare_copying();
    return PyModuleDef_Init(&module);
}
