/* From the places of some draws to their anchors, without the GIL. select/finder.py explains the steps, gives the
 * same numbers, and is used where this is not built. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define LARGEST_CHUNK (1 << 20)
#define LARGEST ((int64_t)1 << 52)
#define SLOPES 64

typedef struct { int64_t group, label, count, first, size, arc, draws, phase; } Cell;
typedef struct { int64_t begin, row; } Chunk; /* The number of its first anchor, and its first corpus row. */

/* The windows of one cell in one chunk: where they begin on its circle, and the draws before them and from them. */
typedef struct { int64_t cell, size, first, before, draws, first_stretch, stretches; } Set;
/* Anchors in a row, of one set. `before` of the set's come earlier. */
typedef struct { int64_t begin, before; } Stretch;

typedef struct {
    const int64_t *places, *run_begins, *run_labels, *slopes;
    const Chunk *chunks; /* The last one only ends the others. */
    const Cell *cells;
    int64_t *out, place_count, run_count, chunk_count, cell_count, chunks_per_group;
    uint64_t key;
    int thinned, in_time_order;
    /* By cell: its windows so far, and in the chunk at hand; and its set in that. */
    int64_t *seen, *in_chunk, *set_of;
    /* For the chunk at hand. */
    Set *sets;
    Stretch *stretches;
    int64_t *listed, *ends;
    uint64_t *drawn;
    /* For the group at hand: each chunk's first draw, and the places that fall into it as a linked list. */
    int64_t *first_draws, *heads, *next;
} Work;

static uint64_t hashed(uint64_t key, uint64_t number) {
    uint64_t value = number * 0x9E3779B97F4A7C15u + key;
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9u;
    value = (value ^ value >> 27) * 0x94D049BB133111EBu;
    return value ^ value >> 31;
}

static int64_t permuted(const Work *w, uint64_t key, int64_t place, int64_t size) {
    uint64_t bits = key >> 1;
    int64_t moved = ((uint64_t)place * w->slopes[bits % SLOPES] + (bits >> 6 & 0x7FFFFFFF)) % size;
    for (int shift = 11; shift <= 37; shift += 13) {
        int64_t mirrored = ((bits >> shift) + size - moved) % size;
        uint64_t swap = ((moved > mirrored ? moved : mirrored) + (bits >> shift)) * 0x2545F491 & 0x7FFFFFFF;
        moved = swap * swap >> 40 & 1 ? mirrored : moved;
    }
    return moved;
}

/* (a * b + plus) / divisor, where that sum is not negative. */
static int64_t scaled(int64_t a, int64_t b, int64_t plus, int64_t divisor) {
    __int128 sum = (__int128)a * b + plus;
    return sum >> 63 ? (int64_t)(sum / divisor) : (int64_t)sum / divisor;
}

static int64_t draws_before(const Cell *c, int64_t place) {
    int64_t inside = place % c->size;
    return place / c->size * c->draws + scaled(inside < c->arc ? inside : c->arc, c->draws, c->phase, c->arc);
}

static int64_t place_of(const Cell *c, int64_t draw) {
    return draw / c->draws * c->size + scaled(draw % c->draws + 1, c->arc, -c->phase - 1, c->draws);
}

/* The last of `count` rising values, `step` apart, that is not above `value`; 0 if all are. */
static int64_t last_at_most(const int64_t *values, int64_t step, int64_t count, int64_t value) {
    int64_t low = 0;
    while (count > 1) {
        int64_t half = count / 2;
        low += values[(low + half) * step] <= value ? half : 0;
        count -= half;
    }
    return low;
}

static int by_cell(const void *a, const void *b) { return ((const Set *)a)->cell < ((const Set *)b)->cell ? -1 : 1; }

/* Walk through the usable stretches of a chunk. The first time it counts the sets, and returns how many there are,
 * or -1 for a class that is in none of the cells. The second time it lists the stretches of each. */
static int64_t walk(Work *w, int64_t chunk, int64_t first_cell, int64_t cells, int listing) {
    int64_t begin = w->chunks[chunk].begin, stop = w->chunks[chunk + 1].begin, sets = 0;
    for (int64_t run = last_at_most(w->run_begins, 1, w->run_count, begin); begin < stop; run++) {
        int64_t end = run + 1 < w->run_count && w->run_begins[run + 1] < stop ? w->run_begins[run + 1] : stop;
        int64_t label = w->run_labels[run];
        if (label >= 0) {
            if (!cells) return -1;
            int64_t cell = first_cell + last_at_most(&w->cells[first_cell].label, 8, cells, label);
            if (w->cells[cell].label != label) return -1;
            if (listing) {
                Set *set = w->sets + w->set_of[cell];
                w->stretches[set->first_stretch + set->stretches++] = (Stretch){begin, w->in_chunk[cell]};
            } else {
                if (!w->in_chunk[cell]) w->sets[w->set_of[cell] = sets++] = (Set){.cell = cell};
                w->sets[w->set_of[cell]].stretches++;
            }
            w->in_chunk[cell] += end - begin;
        }
        begin = end;
    }
    return sets;
}

/* Work out a chunk's sets, in the order of their classes, and move `seen` past them. */
static int64_t make_sets(Work *w, int64_t chunk, int64_t first_cell, int64_t cells) {
    int64_t count = walk(w, chunk, first_cell, cells, 0), stretches = 0;
    if (count > 1) qsort(w->sets, count, sizeof(Set), by_cell);
    for (int64_t i = 0; i < count; i++) {
        Set *set = w->sets + i;
        const Cell *cell = w->cells + set->cell;
        set->draws = set->size = w->in_chunk[set->cell];
        if (w->seen[set->cell] + set->size > cell->count) return -1;
        if (w->thinned) {
            set->first = cell->first + w->seen[set->cell];
            set->before = draws_before(cell, set->first);
            set->draws = draws_before(cell, set->first + set->size) - set->before;
        }
        set->first_stretch = stretches;
        stretches += set->stretches;
        set->stretches = w->in_chunk[set->cell] = 0;
        w->seen[set->cell] += set->size;
        w->set_of[set->cell] = i;
    }
    return count;
}

/* The anchor of the window at `place` of its circle. */
static int64_t anchor_of(const Work *w, const Set *set, int64_t chunk, int64_t place) {
    int64_t inside = place - set->first;
    if (w->thinned) {
        uint64_t key = hashed(w->key, (uint64_t)w->chunks[chunk].row << 16 | w->cells[set->cell].label);
        inside = permuted(w, key, inside, set->size);
    }
    const Stretch *own = w->stretches + set->first_stretch;
    own += last_at_most(&own->before, 2, set->stretches, inside);
    return own->begin + inside - own->before;
}

/* List the chunk's drawn windows by time, each with the number of draws up to its last. Returns how many. */
static int64_t list_by_time(Work *w, int64_t chunk, int64_t sets) {
    int64_t begin = w->chunks[chunk].begin, words = (w->chunks[chunk + 1].begin - begin + 63) / 64;
    memset(w->drawn, 0, words * sizeof *w->drawn);
    for (const Set *set = w->sets; set < w->sets + sets; set++) {
        const Cell *cell = w->cells + set->cell;
        int by_window = !w->thinned || cell->draws > cell->arc;
        for (int64_t i = 0; i < (by_window ? set->size : set->draws); i++) {
            int64_t place = by_window ? set->first + i : place_of(cell, set->before + i);
            int64_t anchor = anchor_of(w, set, chunk, place) - begin;
            w->drawn[anchor / 64] |= (uint64_t)1 << anchor % 64;
            w->ends[anchor] = by_window && w->thinned ? draws_before(cell, place + 1) - draws_before(cell, place) : 1;
        }
    }
    int64_t count = 0, draws = 0;
    for (int64_t word = 0; word < words; word++)
        for (uint64_t bits = w->drawn[word]; bits; bits &= bits - 1) {
            int64_t anchor = word * 64 + __builtin_ctzll(bits);
            w->listed[count] = begin + anchor;
            w->ends[count++] = draws += w->ends[anchor];
        }
    return count;
}

static void resolve(Work *w, int64_t chunk, int64_t sets, int64_t first_draw, int64_t first_place) {
    int64_t count = sets;
    int by_time = w->in_time_order || !w->thinned;
    if (by_time) count = list_by_time(w, chunk, sets);
    else for (int64_t i = 0; i < sets; i++) w->ends[i] = (i ? w->ends[i - 1] : 0) + w->sets[i].draws;
    for (int64_t p = first_place; p >= 0; p = w->next[p]) {
        int64_t draw = w->places[p] - first_draw, i = draw;
        if (draw >= count || w->ends[draw] != draw + 1 || (draw && w->ends[draw - 1] != draw)) {
            i = last_at_most(w->ends, 1, count, draw);
            i += w->ends[i] <= draw;
        }
        if (by_time) {
            w->out[p] = w->listed[i];
        } else {
            const Set *set = w->sets + i;
            int64_t on_circle = place_of(w->cells + set->cell, set->before + draw - (w->ends[i] - set->draws));
            w->out[p] = anchor_of(w, set, chunk, on_circle);
        }
    }
}

/* 0 if the classes are not those that the cells count, or a place is not among the draws. */
static int find_all(Work *w) {
    int64_t first_cell = 0, place = 0, span = w->chunks_per_group;
    w->first_draws[span] = 0;
    for (int64_t group = 0; group * span < w->chunk_count; group++) {
        int64_t cells = 0, sets;
        while (first_cell + cells < w->cell_count && w->cells[first_cell + cells].group == group) cells++;
        w->first_draws[0] = w->first_draws[span];
        for (int64_t k = 0; k < span; k++) {
            if ((sets = make_sets(w, group * span + k, first_cell, cells)) < 0) return 0;
            w->first_draws[k + 1] = w->first_draws[k];
            for (int64_t i = 0; i < sets; i++)
                if ((w->first_draws[k + 1] += w->sets[i].draws) > LARGEST) return 0;
            w->heads[k] = -1;
        }
        for (int64_t cell = first_cell; cell < first_cell + cells; cell++) {
            if (w->seen[cell] != w->cells[cell].count) return 0;
            w->seen[cell] = 0;
        }
        int64_t last = -1;
        for (; place < w->place_count && w->places[place] < w->first_draws[span]; place++) {
            if (w->places[place] < w->first_draws[0]) return 0;
            int64_t k = last_at_most(w->first_draws, 1, span, w->places[place]);
            w->next[place] = w->heads[k];
            w->heads[k] = place;
            last = k > last ? k : last;
        }
        for (int64_t k = 0; k <= last; k++) {
            sets = make_sets(w, group * span + k, first_cell, cells);
            if (w->heads[k] < 0) continue;
            walk(w, group * span + k, first_cell, cells, 1);
            for (int64_t i = 0; i < sets; i++) w->in_chunk[w->sets[i].cell] = 0;
            resolve(w, group * span + k, sets, w->first_draws[k], w->heads[k]);
        }
        first_cell += cells;
    }
    return place == w->place_count && first_cell == w->cell_count;
}

/* The most anchors in a chunk, or 0 if the arguments could lead outside an array or to an overflow. */
static int64_t checked(const Work *w) {
    int64_t most = 1;
    if (w->run_count < 1 || w->run_begins[0] || w->chunk_count < 1 || w->chunks[0].begin) return 0;
    if (w->chunks_per_group < 1 || w->chunk_count % w->chunks_per_group) return 0;
    for (int64_t i = 1; i < w->run_count; i++)
        if (w->run_begins[i] <= w->run_begins[i - 1]) return 0;
    for (const Chunk *c = w->chunks; c < w->chunks + w->chunk_count; c++) {
        if (c[1].begin < c->begin || c[1].begin - c->begin > LARGEST_CHUNK) return 0;
        most = c[1].begin - c->begin > most ? c[1].begin - c->begin : most;
    }
    for (const Cell *c = w->cells; w->thinned && c < w->cells + w->cell_count; c++) {
        if (c->size > LARGEST || c->arc > c->size || c->phase < 0 || c->phase >= c->arc || c->count > c->size) return 0;
        if (c->first < 0 || c->first >= c->size || c->draws < 0 || c->draws > LARGEST) return 0;
    }
    return most;
}

/* find(out, places, run_begins, run_labels, chunks, cells, slopes, chunks_per_group, key, thinned, in_time_order)
 * All arrays are of int64. `places` come group by group. Returns whether the classes are those of the cells. */
static PyObject *find(PyObject *module, PyObject *args) {
    Py_buffer b[7];
    Work w = {0};
    long long span;
    unsigned long long key;
    if (!PyArg_ParseTuple(args, "w*y*y*y*y*y*y*LKpp", b, b + 1, b + 2, b + 3, b + 4, b + 5, b + 6, &span, &key, &w.thinned,
                          &w.in_time_order))
        return NULL;
    int fits = b[0].len == b[1].len && b[2].len == b[3].len && b[6].len == 8 * SLOPES;
    for (int k = 0; k < 7; k++) fits &= !b[k].len || (uintptr_t)b[k].buf % 8 == 0;
    w.out = b[0].buf;
    w.places = b[1].buf;
    w.run_begins = b[2].buf;
    w.run_labels = b[3].buf;
    w.chunks = b[4].buf;
    w.cells = b[5].buf;
    w.slopes = b[6].buf;
    w.place_count = b[1].len / 8;
    w.run_count = b[2].len / 8;
    w.chunk_count = b[4].len / (int64_t)sizeof(Chunk) - 1;
    w.cell_count = b[5].len / (int64_t)sizeof(Cell);
    w.chunks_per_group = span;
    w.key = key;
    int64_t most = fits ? checked(&w) : 0, sets = most < w.cell_count ? most : w.cell_count, *memory = NULL;
    int found = 0;
    if (!most) {
        PyErr_SetString(PyExc_ValueError, "the draws, runs, chunks and cells do not fit together");
    } else if (!(memory = malloc(8 * (3 * w.cell_count + 7 * sets + 5 * most + 2 * span + 1 + w.place_count)))) {
        PyErr_NoMemory();
    } else {
        w.seen = memset(memory, 0, 16 * w.cell_count);
        w.in_chunk = w.seen + w.cell_count;
        w.set_of = w.in_chunk + w.cell_count;
        w.sets = (Set *)(w.set_of + w.cell_count);
        w.stretches = (Stretch *)(w.sets + sets);
        w.listed = (int64_t *)(w.stretches + most);
        w.ends = w.listed + most;
        w.drawn = (uint64_t *)(w.ends + most);
        w.first_draws = (int64_t *)(w.drawn + most);
        w.heads = w.first_draws + span + 1;
        w.next = w.heads + span;
        Py_BEGIN_ALLOW_THREADS
        found = find_all(&w);
        Py_END_ALLOW_THREADS
    }
    free(memory);
    for (int k = 0; k < 7; k++) PyBuffer_Release(b + k);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(found);
}

static PyMethodDef methods[] = {{"find", find, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_find", NULL, 0, methods};

PyMODINIT_FUNC PyInit__find(void) { return PyModuleDef_Init(&module); }
