/* Copying stored rows into an output: the choice of columns, scaling, the cast and the layout.
 *
 * Rows pass through tiles that stay in the processor's cache, and a step that would change nothing is left out.
 * store/read/copying.py makes the tables, and has the same steps in NumPy.
 */

#ifdef __SSE2__
#include <cpuid.h>
#include <immintrin.h>
#endif

#define LINE 64
#define TILE_VALUES 2048
#define TURNED_COLUMNS 16
#define TURNED_VALUES 32768
#define BYTES_AHEAD 2048

/* In the order of DTYPES in store/read/copying.py. */
enum { BOOL, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64 };
static const int64_t SIZES[] = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8};

/* `count` stored columns from `from` on, which go to the output's columns from `to` on. */
typedef struct {
    int64_t from, to, count;
} ColumnRun;

/* How one output is made from one format of stored rows. `runs`, `terms` and `ids` are addresses. */
typedef struct {
    int64_t first, count, step, width, transposed; /* The output's rows, counted from the start of a window. */
    int64_t stored_type, work_type, type;
    int64_t columns, runs, run_count;
    int64_t terms, period; /* The mean in two terms, then the std: `period` values each, which are whole rows. */
    int64_t ids, id_count, unlabeled;
} Rule;

/* One array of an output. It holds the slots from `first_slot` on, `slot_bytes` apart. */
typedef struct {
    int64_t first_slot, address, bytes, slot_bytes, streaming;
} Block;

/* Stored rows in memory. A run's `from` counts in `column_step` bytes, and its values lie `item_step` apart. */
typedef struct {
    const char *first;
    int64_t pitch, column_step, item_step;
} Rows;

typedef struct {
    char *packed, *work, *converted, *turned;
    int64_t values;
} Tiles;

static int streaming_pays = 1, has_avx2 = 0;

#ifdef WITH_AVX512
WITH_AVX512 static void stream_lines(char *out, const char *in, size_t size) {
    for (size_t done = 0; done < size; done += LINE) _mm512_stream_si512((void *)(out + done), _mm512_loadu_si512(in + done));
}
#else
#define stream_lines memcpy
#endif

/* Streaming stores spare the read of each cache line that is about to be overwritten, and leave the caches to the
 * training step. Intel's Skylake servers are slow at those, and do better with lines that were fetched ahead. */
static inline void put(char *out, const char *in, size_t size, int streaming) {
#ifdef __SSE2__
    if (streaming && size >= 4 * LINE) {
        size_t done = -(uintptr_t)out % LINE;
        if (done) memcpy(out, in, done);
        if (has_avx512) {
            stream_lines(out + done, in + done, (size - done) / LINE * LINE);
            done += (size - done) / LINE * LINE;
        } else if (streaming_pays) {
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
        out += done;
        in += done;
        size -= done;
    }
#endif
    if (size) memcpy(out, in, size);
}

static void finish_streaming(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

/* Copy `count` items of `size` bytes. The usual sizes are constants here, so that each becomes one instruction. */
static inline void copy_items(char *out, int64_t out_step, const char *in, int64_t step, int64_t count, int64_t size) {
#define COPY_EACH(SIZE) for (int64_t i = 0; i < count; i++) memcpy(out + i * out_step, in + i * step, SIZE)
    switch (size) {
        case 1: COPY_EACH(1); break;
        case 2: COPY_EACH(2); break;
        case 4: COPY_EACH(4); break;
        case 8: COPY_EACH(8); break;
        case 16: COPY_EACH(16); break;
        case 32: COPY_EACH(32); break;
        default: COPY_EACH(size);
    }
}

/* Transpose `rows` x `columns` items. The rows lie `pitch` bytes apart in `in`, and the columns `out_pitch` in `out`. */
static void transpose(char *out, int64_t out_pitch, const char *in, int64_t pitch, int64_t rows, int64_t columns,
                      int64_t item) {
    int64_t row = 0;
#ifdef __SSE2__
    for (; item == 4 && row + 4 <= rows; row += 4) {
        int64_t column = 0;
        for (; column + 4 <= columns; column += 4) {
            __m128 v[4];
            for (int k = 0; k < 4; k++) v[k] = _mm_loadu_ps((const float *)(in + (row + k) * pitch + column * 4));
            _MM_TRANSPOSE4_PS(v[0], v[1], v[2], v[3]);
            for (int k = 0; k < 4; k++) _mm_storeu_ps((float *)(out + (column + k) * out_pitch + row * 4), v[k]);
        }
        for (; column < columns; column++)
            copy_items(out + column * out_pitch + row * 4, 4, in + row * pitch + column * 4, pitch, 4, 4);
    }
#endif
    for (int64_t column = 0; column < columns && row < rows; column++)
        copy_items(out + column * out_pitch + row * item, item, in + row * pitch + column * item, pitch, rows - row, item);
}

/* Return `count` rows with only the rule's columns and no gaps: the stored rows themselves if they are so. */
static const char *pack(const Rule *rule, Rows rows, int64_t count, char *tile) {
    const ColumnRun *run = (const ColumnRun *)rule->runs;
    int64_t item = SIZES[rule->stored_type], row_bytes = rule->columns * item;
    if (rule->run_count == 1 && (rows.item_step == item || run->count == 1) && (rows.pitch == row_bytes || count == 1))
        return rows.first + run->from * rows.column_step;
    char *out = tile;
    for (int64_t i = 0; i < rule->run_count; i++, out += run->count * item, run++) {
        const char *in = rows.first + run->from * rows.column_step;
        if (rows.item_step == item) {
            copy_items(out, row_bytes, in, rows.pitch, count, run->count * item);
        } else if (rows.pitch == item) {
            transpose(out, row_bytes, in, rows.item_step, run->count, count, item);
        } else {
            for (int64_t column = 0; column < run->count; column++)
                copy_items(out + column * item, row_bytes, in + column * rows.item_step, rows.pitch, count, item);
        }
    }
    return tile;
}

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline float from_half(uint16_t half) {
    uint32_t size = half & 0x7FFF, sign = (uint32_t)(half & 0x8000) << 16;
    if (size >= 0x7C00) return float_of(sign | 0x7F800000 | size << 13);
    if (size < 0x0400) return float_of(sign | bits_of((float)size * 0x1p-24f));
    return float_of(sign | ((size << 13) + (112u << 23)));
}

/* Both round to the nearest value, and a tie to the even one. */
static inline uint16_t to_half(float value) {
    uint32_t size = bits_of(value) & 0x7FFFFFFF, sign = bits_of(value) >> 16 & 0x8000;
    if (size > 0x7F800000) return sign | 0x7E00;
    if (size >= 0x477FF000) return sign | 0x7C00;
    /* Floats between 0.5 and 1 are as far apart as subnormal halves, so adding 0.5 does the rounding. */
    if (size < 0x38800000) return sign | (bits_of(float_of(size) + 0.5f) - bits_of(0.5f));
    return sign | (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
}

static inline uint16_t to_bfloat(float value) {
    uint32_t bits = bits_of(value);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline int64_t to_whole(double value) { return value > -0x1p63 && value < 0x1p63 ? (int64_t)value : INT64_MIN; }

#ifdef __SSE2__
/* Each of these converts whole vectors, and returns how many values that was. */
__attribute__((target("avx2,f16c"))) static int64_t widen_halves(float *out, const char *in, int64_t count) {
    for (int64_t i = 0; i + 8 <= count; i += 8)
        _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(in + 2 * i))));
    return count / 8 * 8;
}

__attribute__((target("avx2,f16c"))) static int64_t narrow_to_halves(char *out, const char *in, int64_t count) {
    for (int64_t i = 0; i + 8 <= count; i += 8)
        _mm_storeu_si128((__m128i *)(out + 2 * i), _mm256_cvtps_ph(_mm256_loadu_ps((const float *)(in + 4 * i)), 0));
    return count / 8 * 8;
}
#else
#define widen_halves(out, in, count) 0
#define narrow_to_halves(out, in, count) 0
#endif

/* Rows in a file may lie at any address. */
#define EACH(TO, out, FROM, in, cast)                                                                                  \
    do {                                                                                                               \
        typedef FROM __attribute__((aligned(1), may_alias)) Stored;                                                    \
        for (int64_t i = done; i < count; i++) ((TO *)(out))[i] = (TO)cast(((const Stored *)(in))[i]);                 \
    } while (0)

#define WIDEN(WORK, from_float)                                                                                        \
    switch (rule->stored_type) {                                                                                       \
        case BOOL: EACH(WORK, work, uint8_t, in, !!); break;                                                           \
        case U8: EACH(WORK, work, uint8_t, in, ); break;                                                               \
        case I8: EACH(WORK, work, int8_t, in, ); break;                                                                \
        case U16: EACH(WORK, work, uint16_t, in, ); break;                                                             \
        case I16: EACH(WORK, work, int16_t, in, ); break;                                                              \
        case U32: EACH(WORK, work, uint32_t, in, ); break;                                                             \
        case I32: EACH(WORK, work, int32_t, in, ); break;                                                              \
        case U64: EACH(WORK, work, uint64_t, in, ); break;                                                             \
        case I64: EACH(WORK, work, int64_t, in, ); break;                                                              \
        case F16: EACH(WORK, work, uint16_t, in, from_half); break;                                                    \
        case F32: EACH(WORK, work, float, in, from_float); break;                                                      \
        default: EACH(WORK, work, double, in, from_float);                                                             \
    }

#define SCALE(WORK)                                                                                                    \
    for (int64_t first = 0; first < count; first += rule->period) {                                                    \
        typedef WORK __attribute__((aligned(1), may_alias)) Stored;                                                    \
        const WORK *high = (const WORK *)rule->terms, *low = high + rule->period, *std = low + rule->period;           \
        const Stored *values = (const Stored *)in + first;                                                             \
        for (int64_t i = 0, stop = least(rule->period, count - first); i < stop; i++)                                  \
            ((WORK *)work)[first + i] = (values[i] - high[i] - low[i]) / std[i];                                       \
    }

/* Return `count` packed values in the output's type. They go by way of the work type: float, double or int64. */
__attribute__((always_inline)) static inline const char *convert_body(const Rule *rule, const char *in, int64_t count,
                                                                      char *work, char *out) {
    int64_t done = 0;
    if (rule->stored_type != rule->work_type || rule->id_count || rule->unlabeled) {
        if (rule->stored_type == F16 && rule->work_type == F32 && has_avx2) done = widen_halves((float *)work, in, count);
        if (rule->work_type == F32) {
            WIDEN(float, );
        } else if (rule->work_type == F64) {
            WIDEN(double, );
        } else {
            WIDEN(int64_t, to_whole);
        }
        in = work;
    }
    if (rule->terms) {
        if (rule->work_type == F32) {
            SCALE(float);
        } else {
            SCALE(double);
        }
        in = work;
    }
    int64_t *labels = (int64_t *)work;
    for (int64_t i = 0; rule->id_count && i < count; i++)
        if (labels[i] >= 0 && labels[i] < rule->id_count) labels[i] = ((const int64_t *)rule->ids)[labels[i]];
    for (int64_t i = 0; rule->unlabeled && i < count; i++)
        if (labels[i] < 0) labels[i] = rule->unlabeled;
    if (rule->type == rule->work_type) return in;
    done = 0;
    if (rule->type == F16 && rule->work_type == F32 && has_avx2) done = narrow_to_halves(out, in, count);
    if (rule->work_type == F32) {
        if (rule->type == F16) EACH(uint16_t, out, float, in, to_half);
        else EACH(uint16_t, out, float, in, to_bfloat);
    } else if (rule->work_type == F64) { /* Halves are rounded by way of float, as torch does. */
        if (rule->type == F16) EACH(uint16_t, out, double, in, to_half);
        else if (rule->type == BF16) EACH(uint16_t, out, double, in, to_bfloat);
        else if (rule->type == BOOL) EACH(uint8_t, out, double, in, !!);
        else EACH(float, out, double, in, );
    } else {
        if (SIZES[rule->type] == 1) EACH(uint8_t, out, int64_t, in, );
        else if (SIZES[rule->type] == 2) EACH(uint16_t, out, int64_t, in, );
        else if (SIZES[rule->type] == 4) EACH(uint32_t, out, int64_t, in, );
        else return in;
    }
    return out;
}

#ifdef __SSE2__
__attribute__((target("avx2")))
#endif
static const char *convert_with_avx2(const Rule *rule, const char *in, int64_t count, char *work, char *out) {
    return convert_body(rule, in, count, work, out);
}

static int converts(const Rule *rule) {
    return rule->stored_type != rule->type || rule->terms || rule->id_count || rule->unlabeled;
}

static const char *convert(const Rule *rule, const char *in, int64_t count, const Tiles *tiles) {
    if (!converts(rule)) return in;
    if (has_avx2) return convert_with_avx2(rule, in, count, tiles->work, tiles->converted);
    return convert_body(rule, in, count, tiles->work, tiles->converted);
}

/* Write `count` packed rows to the output, in which the first of them belongs at `out`. */
static void write_rows(const Rule *rule, char *out, const char *in, int64_t count, int streaming, char *tile) {
    const ColumnRun *run = (const ColumnRun *)rule->runs;
    int64_t item = SIZES[rule->type], pitch = rule->columns * item;
    if (!rule->transposed && rule->columns == rule->width) {
        put(out, in, count * pitch, streaming);
        return;
    }
    ColumnRun all = {0, 0, rule->width};
    int64_t runs = rule->run_count;
    if (rule->columns == rule->width) run = &all, runs = 1;
    for (; runs--; in += run->count * item, run++) {
        if (!rule->transposed) {
            copy_items(out + run->to * item, rule->width * item, in, pitch, count, run->count * item);
            continue;
        }
        for (int64_t first = 0; first < run->count; first += TURNED_COLUMNS) {
            int64_t columns = least(run->count - first, TURNED_COLUMNS), size = count * item;
            char *to = out + (run->to + first) * rule->count * item;
            transpose(tile, size, in + first * item, pitch, count, columns, item);
            if (count == rule->count) put(to, tile, columns * size, streaming);
            else for (int64_t k = 0; k < columns; k++) put(to + k * rule->count * item, tile + k * size, size, streaming);
        }
    }
}

/* Copy the rows from `begin` to `end` of the window in `slot`, as far as the output has them. `rows` starts at
 * `begin`. Returns 0 if they would lie outside the output. */
static int copy_to_output(const Rule *rule, const Block *blocks, int64_t block_count, int64_t slot, Rows rows,
                          int64_t begin, int64_t end, const Tiles *tiles) {
    int64_t low = begin - rule->first, high = end - rule->first;
    if (rule->step > 1) low = ceil_div(most(low, 0), rule->step), high = ceil_div(most(high, 0), rule->step);
    low = most(low, 0);
    high = least(high, rule->count);
    if (low >= high || !rule->columns) return 1;
    const Block *block = blocks + last_at_most(&blocks->first_slot, sizeof(Block) / 8, block_count, slot);
    int64_t item = SIZES[rule->type], offset = (slot - block->first_slot) * block->slot_bytes;
    int64_t row_step = rule->transposed ? item : rule->width * item;
    if (offset + low * row_step < 0 || offset + (rule->transposed ? rule->count : high) * rule->width * item > block->bytes)
        return 0;
    rows.first += (rule->first + low * rule->step - begin) * rows.pitch;
    rows.pitch *= rule->step;
    int64_t at_once = high - low;
    int as_stored = !converts(rule) && rule->run_count == 1 && rows.item_step == item && rows.pitch == rule->columns * item;
    if (rule->transposed)
        at_once = tiles->values / (as_stored ? TURNED_COLUMNS : most(rule->columns, TURNED_COLUMNS)) / 16 * 16;
    else if (!as_stored && at_once * rule->columns > TILE_VALUES)
        at_once = most(TILE_VALUES / rule->columns / 2 * 2, 1);
    for (int64_t row = low; row < high; row += at_once) {
        int64_t count = least(at_once, high - row);
        const char *values = convert(rule, pack(rule, rows, count, tiles->packed), count * rule->columns, tiles);
        write_rows(rule, (char *)block->address + offset + row * row_step, values, count, block->streaming, tiles->turned);
        if (row + count < high) rows.first += count * rows.pitch;
    }
    return 1;
}

static void prepare_copying(void) {
#ifdef __SSE2__
    unsigned signature, b, features, d;
    if (!__get_cpuid(1, &signature, &b, &features, &d)) return;
    /* Family 6, model 85: Skylake, Cascade Lake and Cooper Lake servers. */
    streaming_pays = (signature & 0xFFF0FF0) != 0x50650;
    has_avx2 = __builtin_cpu_supports("avx2") && (features & bit_F16C);
#endif
}
