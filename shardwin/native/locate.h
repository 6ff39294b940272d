/* From positions in an epoch to draws, and from draws to rows. plan/orders/permutation.py and plan/locate.py explain the
 * steps, and give the same numbers in NumPy. */

#define SLOPES 64
#define ROUNDS 8
#define ANY_CLASS (-1)
#define UNUSABLE 255       /* In place of a class that is stored as a byte. */
#define ANCHORS_PER_RUN 16 /* With shorter runs than this, a byte for each anchor is smaller and quicker. */

static inline uint64_t hashed(uint64_t key, uint64_t number) {
    uint64_t value = number * 0x9E3779B97F4A7C15u + key;
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9u;
    value = (value ^ value >> 27) * 0x94D049BB133111EBu;
    return value ^ value >> 31;
}

/* Return value % divisor for a value below twice the divisor, without a branch that could not be predicted. */
static inline uint64_t wrapped(uint64_t value, uint64_t divisor) { return value - (divisor & -(uint64_t)(value >= divisor)); }

/* Return value % divisor, given UINT64_MAX / divisor. A multiplication takes a fraction of the time of a division. */
static inline uint64_t remainder_of(uint64_t value, uint64_t divisor, uint64_t inverse) {
    uint64_t rest = value - (uint64_t)((unsigned __int128)value * inverse >> 64) * divisor;
    return wrapped(rest, divisor);
}

enum { TOGETHER = 64 };

/* One round of the Feistel network: shift each column by a hash of its row, and swap the two. */
static void mix(uint64_t *rows, uint64_t *columns, int count, uint64_t key, uint64_t side) {
    uint64_t inverse = UINT64_MAX / side;
    for (int k = 0; k < count; k++) {
        uint64_t shifted = remainder_of(hashed(key, rows[k]), side, inverse) + columns[k];
        columns[k] = rows[k];
        rows[k] = wrapped(shifted, side);
    }
}

#ifdef WITH_AVX512
/* The same in a form that compilers turn into vectors, which cannot multiply to 128 bits. A division of doubles leaves
 * a remainder that is a few thousand off, and a second one leaves it at most `side` off. */
WITH_AVX512 static void mix_vectors(uint64_t *rows, uint64_t *columns, int count, uint64_t key, uint64_t side) {
    double inverse = 1.0 / side;
    for (int k = 0; k < count; k++) {
        uint64_t value = hashed(key, rows[k]);
        int64_t rest = (int64_t)(value - (uint64_t)((double)value * inverse) * side);
        rest -= (int64_t)((double)rest * inverse) * (int64_t)side;
        rest += rest < 0 ? side : 0;
        uint64_t shifted = wrapped(rest, side) + columns[k];
        columns[k] = rows[k];
        rows[k] = wrapped(shifted, side);
    }
}
#else
#define mix_vectors mix
#endif

/* The true permutation, for several indexes together. One that lands beyond `size` is mixed again. */
static void permute(int64_t *indexes, int64_t count, const uint64_t *keys, uint64_t side, int64_t size) {
    for (int64_t first = 0; first < count; first += TOGETHER) {
        int64_t *own = indexes + first;
        int left = (int)least(count - first, TOGETHER), pending[TOGETHER];
        for (int k = 0; k < left; k++) pending[k] = k;
        while (left) {
            uint64_t rows[TOGETHER], columns[TOGETHER];
            for (int k = 0; k < left; k++) rows[k] = own[pending[k]] / side, columns[k] = own[pending[k]] % side;
            for (int round = 0; round < ROUNDS; round++)
                (has_avx512 && side > 1 ? mix_vectors : mix)(rows, columns, left, keys[round], side);
            int beyond = 0;
            for (int k = 0; k < left; k++)
                if ((own[pending[k]] = rows[k] * side + columns[k]) >= size) pending[beyond++] = pending[k];
            left = beyond;
        }
    }
}

/* A group's classes are *packed* as the number of runs and then the runs; or as 0 and then a byte for each anchor. */
typedef struct {
    int32_t begin, label;
} Run;

/* Pack the classes of `count` anchors, and return the words that they took, or 0 if `room` words are too few. */
static int64_t pack_classes(int32_t *out, int64_t room, const int32_t *classes, int32_t count) {
    int32_t runs = 1, highest = classes[0];
    for (int32_t i = 1; i < count; i++) {
        runs += classes[i] != classes[i - 1];
        highest = classes[i] > highest ? classes[i] : highest;
    }
    if (highest < UNUSABLE && runs > count / ANCHORS_PER_RUN) {
        if (1 + ceil_div(count, 4) > room) return 0;
        uint8_t *bytes = (uint8_t *)(out + 1);
        for (int32_t i = 0; i < count; i++) bytes[i] = classes[i] < 0 ? UNUSABLE : classes[i];
        out[0] = 0;
        return 1 + ceil_div(count, 4);
    }
    if (1 + 2 * (int64_t)runs > room) return 0;
    Run *run = (Run *)(out + 1);
    for (int32_t i = 0; i < count; i++) {
        /* Most runs are long, so look for their ends many anchors at a time. */
        while (i && i + 16 < count && !memcmp(classes + i - 1, classes + i, 64)) i += 16;
        if (!i || classes[i] != classes[i - 1]) *run++ = (Run){i, classes[i]};
    }
    out[0] = runs;
    return 1 + 2 * (int64_t)runs;
}

typedef struct {
    int64_t first, size, arc, draws, phase;
} Circle;

/* The windows of one class in the chunk at hand. `seen` came in the group's earlier chunks. They lie on their circle
 * from `first` on, after `before` of its draws, and have `draws` themselves. */
typedef struct {
    int64_t seen, size, first, before, draws;
} Set;

typedef struct {
    /* The epoch. `circles` is NULL where every window is drawn once. */
    const int64_t *first_draws, *group_bounds, *anchor_firsts, *anchor_numbers, *slopes;
    const int64_t *cell_groups, *cell_classes, *cell_counts, *cell_places, *cell_circles;
    const Circle *circles;
    int64_t group_count, anchor_runs, cell_count, stride, chunk_rows, in_time_order;
    uint64_t key;
    /* The packed classes: by group, or by index among the `packed_groups` if there are any. An offset of 0 is none. */
    const int64_t *packed_groups, *packed_offsets;
    const int32_t *packed;
    int64_t packed_group_count;
    /* The group at hand. Its anchors are numbered from 0. */
    int64_t group, first_anchor, anchors, first_cell, cells, run_count;
    const Run *runs;
    const uint8_t *bytes;
    Run only;
    /* The chunk at hand: its first row, its anchors, the run that they begin in, and its draws. */
    int64_t row, begin, end, run, first_draw, stop_draw, listed_count;
    Set *sets;
    int64_t *listed, *ends;
} Search;

/* As `permuted` in arithmetic.py. */
static int64_t permuted(const Search *s, uint64_t key, int64_t index, uint64_t size) {
    uint64_t bits = key >> 1, moved = ((uint64_t)index * s->slopes[bits % SLOPES] + (bits >> 6 & 0x7FFFFFFF)) % size;
    for (int shift = 11; shift <= 37; shift += 13) {
        uint64_t mirrored = (bits >> shift) % size;
        mirrored += mirrored < moved ? size - moved : -moved;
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

static int64_t draws_before(const Circle *c, int64_t index) {
    return index / c->size * c->draws + scaled(least(index % c->size, c->arc), c->draws, c->phase, c->arc);
}

static int64_t place_of(const Circle *c, int64_t draw) {
    return draw / c->draws * c->size + scaled(draw % c->draws + 1, c->arc, -c->phase - 1, c->draws);
}

static int64_t anchors_before(const Search *s, int64_t row) {
    int64_t run = last_at_most(s->anchor_firsts, 1, s->anchor_runs, row);
    int64_t inside = ceil_div(most(row - s->anchor_firsts[run], 0), s->stride);
    return least(s->anchor_numbers[run] + inside, s->anchor_numbers[run + 1]);
}

static int64_t row_of_anchor(const Search *s, int64_t number) {
    int64_t run = last_at_most(s->anchor_numbers, 1, s->anchor_runs, number);
    return s->anchor_firsts[run] + (number - s->anchor_numbers[run]) * s->stride;
}

static int64_t run_end(const Search *s, int64_t run) { return run + 1 < s->run_count ? s->runs[run + 1].begin : s->anchors; }

static int64_t count_bytes(const uint8_t *bytes, int64_t count, uint8_t value) {
    int64_t found = 0;
    for (int64_t first = 0; first < count; first += 128) {
        uint8_t some = 0;
        for (int64_t i = first; i < least(first + 128, count); i++) some += bytes[i] == value;
        found += some;
    }
    return found;
}

/* Count the windows of each cell from `begin` to `end`. Returns 0 on meeting a class that has no cell. */
static int count_sets(Search *s) {
    const int64_t *classes = s->cell_classes + s->first_cell;
    for (int64_t cell = 0; cell < s->cells; cell++)
        s->sets[cell].size = s->bytes ? count_bytes(s->bytes + s->begin, s->end - s->begin, classes[cell]) : 0;
    if (s->bytes) return 1;
    while (s->run + 1 < s->run_count && run_end(s, s->run) <= s->begin) s->run++;
    for (int64_t run = s->run; run < s->run_count && s->runs[run].begin < s->end; run++) {
        int64_t label = s->runs[run].label, cell = last_at_most(classes, 1, s->cells, label);
        if (label < 0) continue;
        if (classes[cell] != label) return 0;
        s->sets[cell].size += least(run_end(s, run), s->end) - most(s->runs[run].begin, s->begin);
    }
    return 1;
}

/* Return the chunk's anchor that has `rank` windows of this class before it, or -1. */
static int64_t select_anchor(const Search *s, int64_t label, int64_t rank) {
    if (s->bytes) {
        int any = label == ANY_CLASS;
        uint8_t value = any ? UNUSABLE : label;
        int64_t at = s->begin;
        for (; at + 64 <= s->end; at += 64) {
            int64_t found = count_bytes(s->bytes + at, 64, value);
            if ((found = any ? 64 - found : found) > rank) break;
            rank -= found;
        }
        for (; at < s->end; at++)
            if ((rank -= (s->bytes[at] == value) != any) < 0) return at;
        return -1;
    }
    for (int64_t run = s->run; run < s->run_count && s->runs[run].begin < s->end; run++) {
        if (label == ANY_CLASS ? s->runs[run].label < 0 : s->runs[run].label != label) continue;
        int64_t begin = most(s->runs[run].begin, s->begin), size = least(run_end(s, run), s->end) - begin;
        if (rank < size) return begin + rank;
        rank -= size;
    }
    return -1;
}

static int64_t class_at(const Search *s, int64_t anchor) {
    if (s->bytes) return s->bytes[anchor];
    int64_t low = 0;
    for (int64_t count = s->run_count; count > 1; count -= count / 2)
        low += s->runs[low + count / 2].begin <= anchor ? count / 2 : 0;
    return s->runs[low].label;
}

/* Whether the group's classes are those that the census counted. */
static int agrees_with_census(Search *s) {
    int64_t usable = 0;
    s->end = s->anchors;
    if (!count_sets(s)) return 0;
    s->end = 0;
    for (int64_t cell = 0; cell < s->cells; usable += s->sets[cell++].size)
        if (s->sets[cell].size != s->cell_counts[s->first_cell + cell]) return 0;
    return !s->bytes || usable + count_bytes(s->bytes, s->anchors, UNUSABLE) == s->anchors;
}

enum { MISCOUNTED = -1, UNKNOWN, KNOWN };

static int enter_group(Search *s, int64_t draw, int64_t most_cells) {
    /* Where draws are many, the next is mostly in the next group, and its cells are the next ones. */
    int is_next = s->group + 1 < s->group_count && draw < s->first_draws[s->group + 2];
    int64_t group = s->group = is_next ? s->group + 1 : last_at_most(s->first_draws, 1, s->group_count, draw);
    int64_t cell = s->first_cell + s->cells;
    if (cell >= s->cell_count || s->cell_groups[cell] != group) {
        cell = last_at_most(s->cell_groups, 1, s->cell_count, group);
        while (cell && s->cell_groups[cell - 1] == group) cell--;
    }
    s->first_cell = cell;
    for (s->cells = 0; cell < s->cell_count && s->cell_groups[cell] == group; cell++) s->cells++;
    if (!s->cells || s->cells > most_cells) return MISCOUNTED;
    memset(s->sets, 0, s->cells * sizeof(Set));
    s->first_anchor = anchors_before(s, s->group_bounds[group]);
    s->anchors = anchors_before(s, s->group_bounds[group + 1]) - s->first_anchor;
    s->row = s->group_bounds[group] - s->chunk_rows;
    s->begin = s->end = s->run = 0;
    s->stop_draw = s->first_draws[group];
    s->bytes = NULL;
    if (s->cell_counts[s->first_cell] == s->anchors) {
        s->only = (Run){0, (int32_t)s->cell_classes[s->first_cell]};
        s->runs = &s->only;
        s->run_count = 1;
        return KNOWN;
    }
    int64_t index = s->packed_group_count ? last_at_most(s->packed_groups, 1, s->packed_group_count, group) : group;
    int64_t offset = __atomic_load_n(s->packed_offsets + index, __ATOMIC_ACQUIRE);
    if (!offset || (s->packed_group_count && s->packed_groups[index] != group)) return UNKNOWN;
    s->runs = (const Run *)(s->packed + offset + 1);
    if (!(s->run_count = s->packed[offset])) s->bytes = (const uint8_t *)s->runs;
    /* Listed groups have just been read, and the others have been through this before. */
    return !s->packed_group_count || agrees_with_census(s) ? KNOWN : MISCOUNTED;
}

static const Circle *circle_of(const Search *s, int64_t cell) { return s->circles + s->cell_circles[s->first_cell + cell]; }

static int next_chunk(Search *s) {
    if ((s->row += s->chunk_rows) >= s->group_bounds[s->group + 1]) return 0;
    s->begin = s->end;
    s->end = least(anchors_before(s, s->row + s->chunk_rows) - s->first_anchor, s->anchors);
    s->first_draw = s->stop_draw;
    s->listed_count = 0;
    if (!count_sets(s)) return 0;
    for (int64_t cell = 0; cell < s->cells; cell++) {
        Set *set = s->sets + cell;
        set->draws = set->size;
        if (s->circles && set->size) {
            const Circle *circle = circle_of(s, cell);
            set->first = circle->first + s->cell_places[s->first_cell + cell] + set->seen;
            set->before = draws_before(circle, set->first);
            set->draws = draws_before(circle, set->first + set->size) - set->before;
        }
        set->seen += set->size;
        s->stop_draw += set->draws;
    }
    return 1;
}

/* Return the anchor of the window at `index` of its circle. The windows of a set lie there in a shuffled order. */
static int64_t anchor_on_circle(const Search *s, int64_t cell, int64_t index) {
    int64_t label = s->cell_classes[s->first_cell + cell];
    uint64_t key = hashed(s->key, (uint64_t)s->row << 16 | label);
    return select_anchor(s, label, permuted(s, key, index - s->sets[cell].first, s->sets[cell].size));
}

/* List the chunk's drawn windows by time, each with the number of draws up to its last. */
static int list_by_time(Search *s) {
    memset(s->ends, 0, (s->end - s->begin) * sizeof *s->ends);
    for (int64_t cell = 0; cell < s->cells; cell++) {
        const Set *set = s->sets + cell;
        const Circle *circle = circle_of(s, cell);
        /* A repeated class is listed by its windows and a thinned one by its draws, whichever are fewer. */
        int repeated = circle->draws > circle->arc;
        for (int64_t i = 0; i < (repeated ? set->size : set->draws); i++) {
            int64_t index = repeated ? set->first + i : place_of(circle, set->before + i);
            int64_t anchor = anchor_on_circle(s, cell, index);
            if (anchor < 0) return 0;
            s->ends[anchor - s->begin] = repeated ? draws_before(circle, index + 1) - draws_before(circle, index) : 1;
        }
    }
    for (int64_t i = 0, draws = 0; i < s->end - s->begin; i++)
        if (s->ends[i]) {
            s->listed[s->listed_count] = s->begin + i;
            s->ends[s->listed_count++] = draws += s->ends[i];
        }
    return s->listed_count > 0;
}

/* Return the anchor of a draw of the group at hand, or -1. */
static int64_t anchor_of_draw(Search *s, int64_t draw) {
    if (!s->circles && s->first_draws[s->group + 1] - s->first_draws[s->group] == s->anchors)
        return draw - s->first_draws[s->group];
    while (draw >= s->stop_draw)
        if (!next_chunk(s)) return -1;
    draw -= s->first_draw;
    if (!s->circles) return select_anchor(s, ANY_CLASS, draw);
    if (s->in_time_order) {
        if (!s->listed_count && !list_by_time(s)) return -1;
        int64_t i = last_at_most(s->ends, 1, s->listed_count, draw);
        return s->listed[least(i + (s->ends[i] <= draw), s->listed_count - 1)];
    }
    int64_t cell = 0;
    while (draw >= s->sets[cell].draws) draw -= s->sets[cell++].draws;
    return anchor_on_circle(s, cell, place_of(circle_of(s, cell), s->sets[cell].before + draw));
}

/* Fill in the anchor's row and the class of each of some rising draws whose row is still negative. Returns how many
 * are left because the classes of their groups are not known, or MISCOUNTED. */
static int64_t locate(Search *s, const int64_t *draws, int64_t *rows, int64_t *classes, int64_t count, int64_t most_cells) {
    int64_t left = 0;
    int state = UNKNOWN;
    s->group = -1;
    for (int64_t i = 0; i < count; i++) {
        if (rows[i] >= 0) continue;
        if (draws[i] >= s->first_draws[s->group + 1]) state = enter_group(s, draws[i], most_cells);
        if (state == UNKNOWN) {
            left++;
            continue;
        }
        int64_t anchor = state == KNOWN ? anchor_of_draw(s, draws[i]) : -1;
        if (anchor < 0) return MISCOUNTED;
        rows[i] = row_of_anchor(s, s->first_anchor + anchor);
        classes[i] = class_at(s, anchor);
    }
    return left;
}
