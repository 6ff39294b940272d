/* Running a read: ranges of corpus rows are split at extents, sorted by their offset in the store, and merged with
 * their neighbours. Each stretch is fetched once, checked, decoded, and copied to every range that wants its rows.
 *
 * Nothing is explained here. On any failure the caller reads the same ranges again in Python, which says why.
 */

#define PAGE 4096
#define PAGE_ENTRIES 1023 /* Of a checksum table. */
#define GAP_BYTES 4096    /* Reading and checking so many unwanted bytes costs about as much as another system call. */
#define READS_AHEAD 64
#define WINDOWS_AHEAD 2

/* As in store/read/extents.py, which describes the fields. */
enum { ABSENT, MEMORY, RAW, BLOSC, PYTHON };
typedef struct {
    int64_t row, kind, format, address, pitch, column_step, item_step, path, table, skip, file_rows, file_size, chunk_rows,
        chunk_pitch, unit_rows, index_entries, first_entry, table_entries, digest, uncached, index_checked;
} Extent;

/* An extent's share of the learned checksums: one for each `rows` rows of its file, from entry `first` on. */
typedef struct {
    int64_t rows, first;
} Learned;

/* `count` stored rows from `row` on, which are those of the range `range` from its row `begin` on. */
typedef struct {
    int64_t row;
    int32_t count, begin, range;
} Segment;

typedef int (*Decompress)(const void *in, void *out, size_t size, int threads);

typedef struct {
    /* What is read. `firsts` and `stops` have one value for all ranges, or one for each. */
    const int64_t *starts, *slots, *firsts, *stops;
    int64_t range_count, firsts_step, stops_step;
    /* Where it lies. */
    const int64_t *piece_starts, *piece_rows;
    int64_t piece_count, extent_count;
    Extent *extents;
    const char *paths;
    const Learned *learned;
    uint32_t *checksums;
    Map *maps; /* One for each extent, or NULL if no file is to be mapped. */
    int64_t checksum_count, uncached_from, slab_bytes;
    Decompress decompress;
    /* Where it goes. `rules` has one for each format and output. */
    const Rule *rules;
    const Block **blocks;
    const int64_t *block_counts;
    int64_t output_count;
    /* Scratch memory. */
    Tiles tiles;
    Segment *segments, *sorted;
    char *fetched, *decoded, *index;
    uint32_t *found;
    int64_t most_segments, fetched_bytes, decoded_bytes, index_bytes, most_found;
    /* The open extent. */
    int file, table, direct, dropping, may_ask;
    const Map *map;
    int64_t page_number, advised;
    uint32_t page[PAGE_ENTRIES + 1];
    /* The cost. */
    int64_t bytes, requests;
    double clock, reading, checking, copying;
} Read;

static void charge(Read *r, double *account) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    double now = time.tv_sec + 1e-9 * time.tv_nsec;
    *account += now - r->clock;
    r->clock = now;
}

/* Give the stored rows from `first` to `stop`, which lie in `rows`, to those of the segments that want them. */
static int deliver(Read *r, const Extent *e, const Segment *s, const Segment *end, Rows rows, int64_t first, int64_t stop) {
    const Rule *rules = r->rules + e->format * r->output_count;
    for (; s < end && s->row < stop; s++) {
        int64_t low = most(s->row, first), high = least(s->row + s->count, stop);
        if (low >= high) continue;
        Rows own = rows;
        own.first += (low - first) * rows.pitch;
        int64_t begin = s->begin + low - s->row;
        for (int64_t k = 0; k < r->output_count; k++)
            if (!copy_to_output(rules + k, r->blocks[k], r->block_counts[k], r->slots[s->range], own, begin,
                                begin + high - low, &r->tiles))
                return 0;
    }
    return 1;
}

static int copy_from_memory(Read *r, const Extent *e, const Segment *s, const Segment *end) {
    Rows rows = {(const char *)e->address, e->pitch, e->column_step, e->item_step};
    int transposed = r->rules[e->format * r->output_count].transposed;
    for (; s < end; s++) {
        /* The processor foresees neither the next window, nor the stride at which a transposition reads. */
        const Segment *next = transposed ? s : s + least(WINDOWS_AHEAD, end - 1 - s);
        int64_t size = least(next->count * e->pitch, transposed ? 1 << 20 : BYTES_AHEAD);
        for (int64_t done = 0; done < size; done += LINE)
            __builtin_prefetch((void *)(e->address + (next->row - e->row) * e->pitch + done));
        if (!deliver(r, e, s, s + 1, rows, e->row, e[1].row)) return 0;
        r->bytes += s->count * e->pitch;
    }
    return 1;
}

static void advise(int file, int64_t offset, int64_t size, int advice) {
#ifdef POSIX_FADV_RANDOM
    posix_fadvise(file, offset, size, advice);
#else
#define POSIX_FADV_RANDOM 0
#define POSIX_FADV_WILLNEED 0
#define POSIX_FADV_DONTNEED 0
#endif
}

/* Return `size` bytes of the open file from `offset` on, or NULL. Direct I/O must read whole pages. */
static const char *fetch(Read *r, int64_t offset, int64_t size) {
    int64_t skipped = r->direct ? offset % PAGE : 0;
    int64_t length = r->direct ? ceil_div(skipped + size, PAGE) * PAGE : size;
    if (offset < 0 || size < 1 || length > r->fetched_bytes) return NULL;
    if (pread(r->file, r->fetched, length, offset - skipped) < skipped + size) return NULL;
    if (r->dropping) advise(r->file, offset - offset % PAGE, size + 2 * PAGE, POSIX_FADV_DONTNEED);
    return r->fetched + skipped;
}

/* As `fetch`, but NULL at once unless the page cache has the bytes. */
static const char *fetch_cached(Read *r, int64_t offset, int64_t size) {
#ifdef RWF_NOWAIT
    struct iovec buffer = {r->fetched, size};
    ssize_t got = size > r->fetched_bytes ? 0 : preadv2(r->file, &buffer, 1, offset, RWF_NOWAIT);
    if (got == size) return r->fetched;
    if (got >= 0 || errno == EAGAIN) return NULL;
#endif
    r->may_ask = 0;
    return NULL;
}

/* Look up an entry of the extent's checksum table. Each page is sealed with its number and the array's digest. */
static int table_entry(Read *r, const Extent *e, int64_t entry, uint32_t *value) {
    int64_t number = entry / PAGE_ENTRIES;
    if (entry < 0 || entry >= e->table_entries) return 0;
    if (number != r->page_number) {
        if (r->table < 0 && (r->table = open(r->paths + e->table, O_RDONLY | O_CLOEXEC)) < 0) return 0;
        int64_t size = 4 * least(e->table_entries - number * PAGE_ENTRIES, PAGE_ENTRIES) + 4;
        char seal[12];
        memcpy(seal, &e->digest, 4);
        memcpy(seal + 4, &number, 8);
        if (pread(r->table, r->page, size, number * PAGE) != size) return 0;
        if (!ends_in_checksum(crc32c(0, seal, 12), (const char *)r->page, size)) return 0;
        r->page_number = number;
    }
    *value = r->page[entry % PAGE_ENTRIES];
    return 1;
}

static int is_read_by_units(const Extent *e) { return e->kind == RAW && e->table >= 0; }

/* Load a shard's index. Uncompressed chunks must be evenly spaced, and their index is then not needed again. */
static int read_index(Read *r, Extent *e, int64_t file_size) {
    int64_t size = 16 * e->index_entries + 4;
    const char *index = size > r->index_bytes ? NULL : fetch(r, file_size - size, size);
    if (!index || !ends_in_checksum(0, index, size)) return 0;
    memcpy(r->index, index, size);
    const int64_t *entry = (const int64_t *)r->index;
    for (int64_t chunk = 0; is_read_by_units(e) && chunk < e->file_rows / e->chunk_rows; chunk++, entry += 2)
        if (entry[0] != chunk * e->chunk_pitch || entry[1] != e->chunk_rows * e->pitch + 4) return 0;
    __atomic_store_n(&e->index_checked, is_read_by_units(e), __ATOMIC_RELAXED);
    return 1;
}

static int open_extent(Read *r, Extent *e) {
    int uncached = e->uncached >= r->uncached_from;
    r->page_number = -1;
    r->advised = 0;
#ifdef O_DIRECT
    if (uncached) r->file = open(r->paths + e->path, O_RDONLY | O_CLOEXEC | O_DIRECT);
#endif
    r->direct = r->file >= 0;
    r->dropping = uncached && !r->direct;
    r->may_ask = !uncached;
    if (!r->direct && (r->file = open(r->paths + e->path, O_RDONLY | O_CLOEXEC)) < 0) return 0;
    if (!r->direct) advise(r->file, 0, 0, POSIX_FADV_RANDOM); /* We know better than the system what comes next. */
    r->map = r->maps && !uncached && is_read_by_units(e) ? map_of(r->maps + (e - r->extents), r->file) : NULL;
    if (__atomic_load_n(&e->index_checked, __ATOMIC_RELAXED)) return 1;
    struct stat state;
    if (fstat(r->file, &state)) return 0;
    return e->index_entries ? read_index(r, e, state.st_size) : state.st_size == e->file_size;
}

static void close_extent(Read *r) {
    if (r->file >= 0) close(r->file);
    if (r->table >= 0) close(r->table);
    r->file = r->table = -1;
}

/* Rows of a file that can be checked on their own, with the running checksums at both ends if those are known. */
typedef struct {
    int64_t first, stop, offset, size;
    uint32_t before, after;
    int is_from_table;
} Stretch;

static int64_t offset_of(const Extent *e, int64_t row) {
    return e->address + row / e->chunk_rows * e->chunk_pitch + row % e->chunk_rows * e->pitch;
}

static uint32_t *learned_entry(const Read *r, const Extent *e, int64_t row) {
    const Learned *own = r->learned ? r->learned + (e - r->extents) : NULL;
    int64_t entry = own && own->rows ? own->first + ceil_div(row, own->rows) : -1;
    return entry >= 0 && entry < r->checksum_count ? r->checksums + entry : NULL;
}

/* Plan the next read of an uncompressed file: from the first row after `done` that a segment wants, through its close
 * neighbours, and out to the nearest rows whose checksums are known. Those are learned ones, or else the table's. */
static Stretch next_stretch(const Read *r, const Extent *e, const Segment *s, const Segment *end, int64_t done) {
    int64_t shift = e->skip - e->row, gap = GAP_BYTES / e->pitch;
    int64_t first = most(s->row + shift, done), stop = first;
    int64_t limit = first + most(r->slab_bytes / e->pitch, 1);
    for (; s < end && s->row + shift <= stop + gap && s->row + shift < limit; s++)
        stop = most(stop, s->row + shift + s->count);
    stop = least(stop, limit);
    Stretch t = {0};
    int64_t size = r->learned ? r->learned[e - r->extents].rows : 0;
    for (int by_units = !size; by_units < 2 && !(t.before && t.after); by_units++) {
        if (by_units) size = e->unit_rows;
        t = (Stretch){first / size * size, least(ceil_div(stop, size) * size, e->file_rows)};
        uint32_t *before = learned_entry(r, e, t.first), *after = learned_entry(r, e, t.stop);
        if (!by_units && before && after) {
            t.before = __atomic_load_n(before, __ATOMIC_RELAXED);
            t.after = __atomic_load_n(after, __ATOMIC_RELAXED);
        }
    }
    t.offset = offset_of(e, t.first);
    t.size = offset_of(e, t.stop - 1) + e->pitch - t.offset;
    if (e->file_size) t.size = least(t.size, e->file_size - t.offset); /* A source may end with its last feature. */
    return t;
}

static const Segment *first_unfinished(const Segment *s, const Segment *end, int64_t done) {
    while (s < end && s->row + s->count <= done) s++;
    return s;
}

/* The page cache lacks a stretch, and so probably the next ones too. Ask for them, to keep the disk's queue full. */
static void read_ahead(Read *r, const Extent *e, const Segment *s, const Segment *end, int64_t done) {
    for (int reads = 0; reads < READS_AHEAD && (s = first_unfinished(s, end, done + e->row - e->skip)) < end; reads++) {
        Stretch t = next_stretch(r, e, s, end, done);
        if (t.stop > r->advised) advise(r->file, t.offset, t.size, POSIX_FADV_WILLNEED);
        done = t.stop;
    }
    r->advised = most(r->advised, done);
}

/* Take the checksums at a stretch's ends from the table, unless they have been learned. */
static int look_up_ends(Read *r, const Extent *e, Stretch *t) {
    if (!(t->is_from_table = !t->before || !t->after)) return 1;
    return table_entry(r, e, e->first_entry + t->first / e->unit_rows, &t->before) &&
           table_entry(r, e, e->first_entry + ceil_div(t->stop, e->unit_rows), &t->after);
}

/* Check a stretch. If its checksums come from the table, learn those of the rows in between: later reads of these
 * rows then need not be whole units. A learned 0 stands for one that is not known. */
static int check_stretch(Read *r, const Extent *e, Stretch t, const char *bytes) {
    int learning = t.is_from_table && learned_entry(r, e, t.first) && learned_entry(r, e, t.stop);
    learning = learning && (t.stop - t.first) / r->learned[e - r->extents].rows + 2 <= r->most_found;
    int64_t step = learning ? r->learned[e - r->extents].rows : e->chunk_rows, found = 0;
    uint32_t checksum = r->found[found++] = t.before;
    for (int64_t row = t.first, next; row < t.stop; row = next) {
        next = least((row / step + 1) * step, t.stop);
        int64_t at = offset_of(e, row) - t.offset;
        checksum = crc32c(checksum, bytes + at, most(least((next - row) * e->pitch, t.size - at), 0));
        if (learning) r->found[found++] = checksum;
    }
    if (checksum != t.after) return 0;
    for (uint32_t *entries = learned_entry(r, e, t.first); learning && found--;)
        __atomic_store_n(entries + found, r->found[found], __ATOMIC_RELAXED);
    return 1;
}

/* As `fetch`, from the file's map. The bytes are copied before their check, so that none can change after it. Rows whose
 * checksums have not been learned were not read before, and are left to system calls, which can read ahead. */
static const char *fetch_mapped(Read *r, const Extent *e, Stretch t, const Segment *later) {
    if (!r->map || !t.before || !t.after || t.size > r->fetched_bytes || t.offset + t.size > r->map->size) return NULL;
    int64_t next = r->map->address + offset_of(e, later->row - e->row + e->skip);
    for (int64_t done = 0; done < least(later->count * e->pitch, BYTES_AHEAD); done += LINE)
        __builtin_prefetch((void *)(next + done));
    return memcpy(r->fetched, (const char *)r->map->address + t.offset, t.size);
}

/* Small stretches are checked and copied in less time than it takes to read the clock twice. So only some of them are
 * timed, and what those took for each byte is moved out of the others' time for reading. */
static int read_units(Read *r, const Extent *e, const Segment *s, const Segment *end) {
    int64_t shift = e->row - e->skip, done = 0, timed_bytes = 0, all_bytes = 0;
    double checking = 0, copying = 0;
    for (int64_t number = 0; (s = first_unfinished(s, end, done + shift)) < end; number++) {
        /* The learned checksums are too many for the processor's cache. Their miss overlaps with this read. */
        const Segment *later = s + least(WINDOWS_AHEAD, end - 1 - s);
        __builtin_prefetch(learned_entry(r, e, later->row - shift));
        Stretch t = next_stretch(r, e, s, end, done);
        const char *bytes = fetch_mapped(r, e, t, later);
        if (!bytes && r->may_ask) bytes = fetch_cached(r, t.offset, t.size);
        if (!bytes && r->may_ask) read_ahead(r, e, s, end, done);
        if (!bytes && !(bytes = fetch(r, t.offset, t.size))) return 0;
        int is_timed = t.size > 4 * GAP_BYTES || number % 16 == 8;
        r->requests++;
        all_bytes += t.size;
        timed_bytes += is_timed * t.size;
        if (!look_up_ends(r, e, &t)) return 0;
        if (is_timed) charge(r, &r->reading);
        if (!check_stretch(r, e, t, bytes)) return 0;
        if (is_timed) charge(r, &checking);
        /* Chunk by chunk, since a checksum and padding lie between them. */
        for (int64_t row = most(t.first, done), next; row < t.stop; row = next) {
            next = least((row / e->chunk_rows + 1) * e->chunk_rows, t.stop);
            Rows rows = {bytes + offset_of(e, row) - t.offset, e->pitch, e->column_step, e->item_step};
            if (!deliver(r, e, s, end, rows, row + shift, next + shift)) return 0;
        }
        if (is_timed) charge(r, &copying);
        done = t.stop;
    }
    charge(r, &r->reading);
    double untimed = (double)(all_bytes - timed_bytes) / most(timed_bytes, 1);
    if (untimed * (checking + copying) > r->reading) untimed = 0;
    r->reading -= untimed * (checking + copying);
    r->checking += (1 + untimed) * checking;
    r->copying += (1 + untimed) * copying;
    r->bytes += all_bytes;
    return 1;
}

/* Return the rows of a chunk, after checking it against its own checksum, and that against the table. */
static const char *read_chunk(Read *r, const Extent *e, int64_t chunk) {
    const int64_t *entry = (const int64_t *)r->index + 2 * chunk;
    int64_t size = chunk < e->index_entries ? entry[1] : 0, decoded = e->chunk_pitch;
    const char *bytes = size > 4 && size < r->fetched_bytes ? fetch(r, entry[0], size) : NULL;
    uint32_t before = 0, after = 0, sizes[4];
    if (!bytes) return NULL;
    if (e->table >= 0 && !(table_entry(r, e, e->first_entry + chunk, &before) &&
                           table_entry(r, e, e->first_entry + chunk + 1, &after)))
        return NULL;
    r->bytes += size;
    r->requests++;
    charge(r, &r->reading);
    if (!ends_in_checksum(0, bytes, size) || (e->table >= 0 && crc32c(before, bytes + size - 4, 4) != after)) return NULL;
    if (e->kind == RAW) return size == decoded + 4 ? bytes : NULL;
    /* Blosc trusts its header, and would read past the end of a shorter input. */
    if (size < 20 || decoded > r->decoded_bytes || !r->decompress) return NULL;
    memcpy(sizes, bytes, 16);
    if (sizes[1] != decoded || sizes[3] != size - 4) return NULL;
    return r->decompress(bytes, r->decoded, decoded, 1) == decoded ? r->decoded : NULL;
}

static int read_chunks(Read *r, const Extent *e, const Segment *s, const Segment *end) {
    for (int64_t done = e->row; (s = first_unfinished(s, end, done)) < end;) {
        int64_t chunk = (most(s->row, done) - e->row) / e->chunk_rows, first = e->row + chunk * e->chunk_rows;
        Rows rows = {read_chunk(r, e, chunk), e->pitch, e->column_step, e->item_step};
        charge(r, &r->checking);
        done = first + e->chunk_rows;
        if (!rows.first || !deliver(r, e, s, end, rows, first, done)) return 0;
        charge(r, &r->copying);
    }
    return 1;
}

/* A radix sort by row, a byte at a time. Returns the array that has the result. */
static Segment *sort_segments(Segment *from, Segment *to, int64_t count) {
    int64_t low = from->row, high = from->row, sorted = 1;
    for (int64_t i = 1; i < count; i++) {
        sorted &= from[i - 1].row <= from[i].row;
        low = least(low, from[i].row);
        high = most(high, from[i].row);
    }
    for (int shift = 0; !sorted && shift < 64 && (high - low) >> shift; shift += 8) {
        int32_t offsets[257] = {0};
        for (int64_t i = 0; i < count; i++) offsets[((from[i].row - low) >> shift & 255) + 1]++;
        for (int digit = 0; digit < 256; digit++) offsets[digit + 1] += offsets[digit];
        for (int64_t i = 0; i < count; i++) to[offsets[(from[i].row - low) >> shift & 255]++] = from[i];
        Segment *spare = from;
        from = to;
        to = spare;
    }
    return from;
}

static Extent *extent_at(const Read *r, int64_t row) {
    return r->extents + last_at_most(&r->extents->row, sizeof(Extent) / 8, r->extent_count, row);
}

/* Serve the first `count` segments, extent by extent. Rows in memory are as quick to reach in any order. */
static int serve(Read *r, int64_t count, int in_files) {
    const Segment *s = in_files ? sort_segments(r->segments, r->sorted, count) : r->segments, *all = s + count;
    for (const Segment *end = s; s < all; s = end) {
        Extent *e = extent_at(r, s->row);
        while (end < all && end->row >= e->row && end->row < e[1].row) end++;
        int done;
        if (e->kind == MEMORY) {
            done = copy_from_memory(r, e, s, end);
            if (in_files || end == all) charge(r, &r->copying);
        } else {
            charge(r, &r->copying);
            done = HAS_CRC && e->kind != PYTHON && open_extent(r, e);
            done = done && (is_read_by_units(e) ? read_units : read_chunks)(r, e, s, end);
            close_extent(r);
        }
        if (!done) return 0;
    }
    return 1;
}

static int is_wanted(const Read *r, const Extent *e) {
    for (int64_t k = 0; e->kind != ABSENT && k < r->output_count; k++)
        if (r->rules[e->format * r->output_count + k].columns) return 1;
    return 0;
}

/* Split the ranges into segments, and serve as many at a time as there is memory for. Rows that lie in no piece, as
 * the padding before the first series does, are left as they are. Returns whether all went well. */
static int run_read(Read *r) {
    int64_t count = 0;
    int in_files = 0;
    double before = 0;
    charge(r, &before);
    for (int64_t range = 0; range < r->range_count; range++) {
        int64_t start = r->starts[range], first = r->firsts[range * r->firsts_step], stop = r->stops[range * r->stops_step];
        if (first < 0 || stop > INT32_MAX) return 0;
        int64_t row = most(start + first, r->piece_starts[0]);
        int64_t piece = last_at_most(r->piece_starts, 1, r->piece_count, row);
        stop = least(start + stop, r->piece_starts[r->piece_count]);
        while (row < stop) {
            while (r->piece_starts[piece + 1] <= row) piece++;
            int64_t size = least(stop, r->piece_starts[piece + 1]) - row;
            if (r->piece_rows[piece] >= 0) {
                int64_t stored = r->piece_rows[piece] + row - r->piece_starts[piece];
                const Extent *e = extent_at(r, stored);
                if (stored < e->row || (size = least(size, e[1].row - stored)) < 1) return 0;
                if (is_wanted(r, e)) {
                    r->segments[count++] = (Segment){stored, (int32_t)size, (int32_t)(row - start), (int32_t)range};
                    in_files |= e->kind != MEMORY;
                }
            }
            row += size;
            if (count == r->most_segments) {
                if (!serve(r, count, in_files)) return 0;
                count = in_files = 0;
            }
        }
    }
    return !count || serve(r, count, in_files);
}

/* As `run_read`, but a mapped page that cannot be read is a failure like any other. */
static int run_guarded_read(Read *r) {
    sigjmp_buf after_bus_error;
    volatile int done = 0;
    if (!sigsetjmp(after_bus_error, 0)) {
        escape = r->maps ? &after_bus_error : NULL;
        done = run_read(r);
    }
    escape = NULL;
    close_extent(r);
    return done;
}
