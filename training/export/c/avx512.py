"""`sparse8` for a CPU whose registers hold all 256 inputs.

In plain C each weight needs a load of its own input, which is what limits its speed.
"""

GUARD = "defined(__AVX512VBMI__) && defined(__AVX512BW__)"
INPUTS = 256  # the floats that it reads, however many the matrix has
OVERRUN = 7  # the entries that it may read after the last slice. Masked loads take twice as long
CALL_COST, SLICE_COST = 32, 3  # as the entries that plain C gets through in that time

SHUFFLED = """\
#include <immintrin.h>

/* 64 of the 256 bytes in `table`. */
static inline __m512i look_up(const __m512i *table, __m512i at)
{
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(at),
                                  _mm512_permutex2var_epi8(table[0], at, table[1]),
                                  _mm512_permutex2var_epi8(table[2], at, table[3]));
}

static inline __m512 weighted(const float *w, __m512i x, __m512 sum, uint64_t mask)
{
    return _mm512_mask3_fmadd_ps(_mm512_loadu_ps(w), _mm512_castsi512_ps(x), sum, (__mmask16)mask);
}

/* The plain form below, 64 weights at a time. Each byte of their inputs is looked up apart. */
static void shuffled(const float *w, const uint8_t *column, const uint8_t *length,
                     const float *bias, long slices, const float *x, float *y)
{
    const __m512i count = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    const __m512i across = _mm512_set_epi32(15, 11, 7, 3, 14, 10, 6, 2, 13, 9, 5, 1, 12, 8, 4, 0);
    const __m512i fourths = _mm512_add_epi8( /* 0, 4, ..., 252 */
        _mm512_mullo_epi32(count, _mm512_set1_epi32(0x10101010)), _mm512_set1_epi32(0x0c080400));
    __m512i bytes[4][4], floats[4];
    for (int part = 0; part < 4; part++) {
        for (int i = 0; i < 4; i++) floats[i] = _mm512_loadu_si512(x + 64 * part + 16 * i);
        for (int i = 0; i < 4; i++)
            bytes[i][part] = look_up(floats, _mm512_add_epi8(fourths, _mm512_set1_epi8((char)i)));
    }
    for (; slices > 0; slices--, bias += 8, y += 8) {
        const long total = 8L * *length++;
        __m512 a = _mm512_maskz_loadu_ps(0xff, bias), b = _mm512_setzero_ps();
        for (long k = 0; k < total; k += 64) {
            const uint64_t mask = UINT64_MAX >> (total - k < 64 ? 64 - (total - k) : 0);
            /* Transposed, since the unpacking below transposes. */
            const __m512i at =
                _mm512_maskz_permutexvar_epi32(0xffff, across, _mm512_loadu_si512(column + k));
            const __m512i b0 = look_up(bytes[0], at), b1 = look_up(bytes[1], at);
            const __m512i b2 = look_up(bytes[2], at), b3 = look_up(bytes[3], at);
            const __m512i low0 = _mm512_unpacklo_epi8(b0, b1), low1 = _mm512_unpackhi_epi8(b0, b1);
            const __m512i top0 = _mm512_unpacklo_epi8(b2, b3), top1 = _mm512_unpackhi_epi8(b2, b3);
            a = weighted(w + k, _mm512_unpacklo_epi16(low0, top0), a, mask);
            b = weighted(w + k + 16, _mm512_unpackhi_epi16(low0, top0), b, mask >> 16);
            a = weighted(w + k + 32, _mm512_unpacklo_epi16(low1, top1), a, mask >> 32);
            b = weighted(w + k + 48, _mm512_unpackhi_epi16(low1, top1), b, mask >> 48);
        }
        a = _mm512_add_ps(a, b);
        a = _mm512_add_ps(a, _mm512_maskz_shuffle_f32x4(0xff, a, a, 0x4e));
        _mm512_mask_storeu_ps(y, 0xff, a);
        w += total, column += total;
    }
}
"""
