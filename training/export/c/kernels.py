"""The C functions that a step may call. Their loops are shaped so that GCC vectorises at -O2."""

from . import avx512

BLOCK = 32  # rows of `dense`, whose sums fill eight SSE registers
SLICE = 8  # rows of `sparse`
LANES = 8  # -O2 vectorises only a loop whose length is a known multiple of the vector's

_DENSE = f"""\
/* y = bias + W x. The weights are [block of {BLOCK} rows][column][row]. */
#if defined(__GNUC__) && __GNUC__ >= 8 && !defined(__clang__)
__attribute__((noipa)) /* or -O3 rearranges the loops for each size, and halves the speed */
#endif
static void dense(const float *w, const float *bias, int rows, int columns, const float *x,
                  float *y)
{{
    for (int row = 0; row < rows; row += {BLOCK}) {{
        float sum[{BLOCK}];
        for (int i = 0; i < {BLOCK}; i++) sum[i] = bias[row + i];
        for (int column = 0; column < columns; column++, w += {BLOCK}) {{
#if defined(__GNUC__) && __GNUC__ >= 8
#pragma GCC unroll 8
#endif
            for (int i = 0; i < {BLOCK}; i++) sum[i] += w[i] * x[column];
        }}
        for (int i = 0; i < {BLOCK}; i++) y[row + i] = sum[i];
    }}
}}
"""

_DOTS = """\
/* y = bias + W x, for a few rows. The weights are [row][column]. */
static void dots(const float *w, const float *bias, int rows, int columns, const float *x, float *y)
{
    const int whole = columns - columns % 16;
    for (int row = 0; row < rows; row++, w += columns) {
        float low[8] = {0}, high[8] = {0}, sum = bias[row];
        for (int column = 0; column < whole; column += 16) {
            for (int i = 0; i < 8; i++) low[i] += w[column + i] * x[column + i];
            for (int i = 0; i < 8; i++) high[i] += w[column + 8 + i] * x[column + 8 + i];
        }
        for (int i = 0; i < 8; i++) low[i] += high[i];
        for (int i = 0; i < 4; i++) low[i] += low[i + 4];
        sum += (low[0] + low[2]) + (low[1] + low[3]);
        for (int column = whole; column < columns; column++) sum += w[column] * x[column];
        y[row] = sum;
    }
}
"""


def _sparse(name: str, bits: int) -> str:
    def lanes(statement: str) -> str:  # as a loop, the sums would not stay in registers
        return "\n".join(statement.format(i=i) for i in range(SLICE))

    starts = lanes("        sum[{i}] = bias[{i}];")
    products = lanes("            sum[{i}] += w[{i}] * x[column[{i}]];")
    ends = lanes("        y[{i}] = sum[{i}];")
    return f"""\
/* y = bias + W x, in sliced ELLPACK form. Rows are sorted by their number of weights, and each
   slice of {SLICE} rows is as long as its first. Weights and columns are [slice][entry][row]. */
static void {name}(const float *w, const uint{bits}_t *column, const uint{bits}_t *length,
                    const float *bias, long slices, const float *x, float *y)
{{
    for (; slices > 0; slices--, bias += {SLICE}, y += {SLICE}) {{
        float sum[{SLICE}];
{starts}
        for (long left = (long)*length++; left > 0; left--, w += {SLICE}, column += {SLICE}) {{
{products}
        }}
{ends}
    }}
}}
"""


# The coefficients are a minimax fit on [0, 7.5].
_TANH = """\
/* Volatile, since GCC turns a clamp by a constant into branches, which it does not vectorise. */
static const volatile float tanh_limit = 7.5f;

/* Within 1e-6 of tanh. */
static inline float fast_tanh(float x, float limit)
{
    float s;
    x = limit < x ? limit : x;
    x = -limit > x ? -limit : x;
    s = x * x;
    return x * (1.0f + s * (0.12968053f + s * (0.0029970368f + s * 1.194048e-05f)))
        / (1.0f + s * (0.46301323f + s * (0.024002414f
            + s * (0.00024525324f + s * 2.626373e-07f))));
}
"""

_RELU = """\
static inline float relu(float x)
{
    return x < 0.0f ? 0.0f : x;
}
"""

_CLAMP = """\
static inline float clamp(float x, float low, float high)
{
    x = high < x ? high : x;
    return low > x ? low : x;
}
"""

_ARGMAX = """\
/* The first of the largest. */
static long argmax(const float *x, long count)
{
    long best = 0;
    for (long i = 1; i < count; i++)
        if (x[i] > x[best]) best = i;
    return best;
}
"""

KERNELS = {
    "fast_tanh": _TANH,
    "relu": _RELU,
    "clamp": _CLAMP,
    "argmax": _ARGMAX,
    "dense": _DENSE,
    "dots": _DOTS,
    **{f"sparse{bits}": _sparse(f"sparse{bits}", bits) for bits in (8, 16, 32)},
    "shuffled": f"#if {avx512.GUARD}\n{avx512.SHUFFLED}#else\n{_sparse('shuffled', 8)}#endif\n",
}
