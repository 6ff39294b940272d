/* CRC-32C with the processor's own instruction. */

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define WITH_AVX512 __attribute__((target("sse4.2,avx512f,avx512dq,vpclmulqdq")))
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
#else /* Python then reads and checks the files, and this module only copies their rows. */
#define WITH_CRC
#define HAS_CRC 0
#define CRC_WORD(crc, word) ((void)(word), (crc))
#define CRC_BYTE(crc, byte) (crc)
#endif

#define LANES 4
#define LONG_LANE 1024
#define SHORT_LANE 128

/* How a lane of zeros changes each byte of a checksum. */
typedef uint32_t Shifts[4][256];
static Shifts long_shifts, short_shifts;

static inline uint32_t shifted(uint32_t crc, Shifts shifts) {
    return shifts[0][crc & 255] ^ shifts[1][crc >> 8 & 255] ^ shifts[2][crc >> 16 & 255] ^ shifts[3][crc >> 24];
}

static inline uint64_t word_at(const char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, 8);
    return word;
}

/* The instruction takes three cycles to answer, so it works on several stretches at once. A CRC is linear, which
 * lets the results be combined: each is shifted past the next stretch, and added to that stretch's own. */
WITH_CRC static inline uint32_t crc_of_lanes(uint32_t crc, const char *bytes, size_t lane, Shifts shifts) {
    uint64_t lanes[LANES] = {crc};
    for (size_t done = 0; done < lane; done += 8)
#pragma GCC unroll 8
        for (size_t k = 0; k < LANES; k++) lanes[k] = CRC_WORD(lanes[k], word_at(bytes + k * lane + done));
    crc = (uint32_t)lanes[0];
    for (size_t k = 1; k < LANES; k++) crc = shifted(crc, shifts) ^ (uint32_t)lanes[k];
    return crc;
}

static int has_avx512;

#ifdef WITH_AVX512
#define FOLD_BYTES 256
#define FOLD_FROM_BYTES 1024
static uint64_t fold_factors[2];

/* Folding: a carry-less multiplication moves 256 bytes on to the next 256 without changing the checksum of the whole.
 * What is left at the end is one such block, whose checksum is that of all `size` bytes. */
WITH_AVX512 static uint32_t crc_by_folding(uint32_t crc, const char *bytes, size_t size) {
    __m512i block[4], factors = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)fold_factors));
    for (int k = 0; k < 4; k++) block[k] = _mm512_loadu_si512(bytes + 64 * k);
    block[0] ^= _mm512_maskz_set1_epi32(1, (int)crc);
    for (size_t done = FOLD_BYTES; done < size; done += FOLD_BYTES)
        for (int k = 0; k < 4; k++)
            block[k] = _mm512_clmulepi64_epi128(block[k], factors, 0) ^ _mm512_clmulepi64_epi128(block[k], factors, 0x11) ^
                       _mm512_loadu_si512(bytes + done + 64 * k);
    uint64_t left = 0;
    for (size_t done = 0; done < FOLD_BYTES; done += 8) left = CRC_WORD(left, word_at((const char *)block + done));
    return (uint32_t)left;
}

/* Return x to a power, modulo the checksum's polynomial, with its bits in reverse as the checksum has them. */
static uint32_t power_of_x(int power) {
    uint32_t value = 0x80000000u;
    while (power--) value = value >> 1 ^ (value & 1 ? 0x82F63B78u : 0);
    return value;
}
#endif

/* Return the checksum of some earlier bytes, whose own is `checksum`, followed by these. */
WITH_CRC static uint32_t crc32c(uint32_t checksum, const char *bytes, size_t size) {
    uint32_t crc = ~checksum;
#ifdef WITH_AVX512
    if (has_avx512 && size >= FOLD_FROM_BYTES) {
        size_t folded = size - size % FOLD_BYTES;
        crc = crc_by_folding(crc, bytes, folded);
        bytes += folded;
        size -= folded;
    }
#endif
    for (; size >= LANES * LONG_LANE; bytes += LANES * LONG_LANE, size -= LANES * LONG_LANE)
        crc = crc_of_lanes(crc, bytes, LONG_LANE, long_shifts);
    for (; size >= LANES * SHORT_LANE; bytes += LANES * SHORT_LANE, size -= LANES * SHORT_LANE)
        crc = crc_of_lanes(crc, bytes, SHORT_LANE, short_shifts);
    for (; size >= 8; bytes += 8, size -= 8) crc = (uint32_t)CRC_WORD(crc, word_at(bytes));
    for (; size; bytes++, size--) crc = CRC_BYTE(crc, (unsigned char)*bytes);
    return ~crc;
}

/* Whether the last four of `size` bytes are the checksum of the others, continued from `checksum`. */
static inline int ends_in_checksum(uint32_t checksum, const char *bytes, size_t size) {
    uint32_t stored;
    memcpy(&stored, bytes + size - 4, 4);
    return crc32c(checksum, bytes, size - 4) == stored;
}

static void make_shifts(Shifts shifts, size_t lane) {
    static const char zeros[LONG_LANE];
    for (int index = 0; index < 4; index++)
        for (uint32_t byte = 0; byte < 256; byte++) shifts[index][byte] = ~crc32c(~(byte << 8 * index), zeros, lane);
}

static void prepare_checksums(void) {
    make_shifts(short_shifts, SHORT_LANE); /* First, because the long lanes are measured with the short ones. */
    make_shifts(long_shifts, LONG_LANE);
#ifdef WITH_AVX512
    fold_factors[0] = power_of_x(8 * FOLD_BYTES + 31);
    fold_factors[1] = power_of_x(8 * FOLD_BYTES - 33);
    /* Processors with this multiplication are recent enough not to slow down for AVX-512. */
    has_avx512 = __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("vpclmulqdq");
#endif
}
