/* The memory limit: read one buffer once and write another once, on every thread. */
#include <stddef.h>
#ifdef __AVX__
#include <immintrin.h>
#endif

typedef long long block __attribute__((vector_size(32)));

static void store(block *to, const block *value, int streaming) {
#ifdef __AVX__
    if (streaming) {
        _mm256_stream_si256((__m256i *)to, (__m256i)*value);
        return;
    }
#endif
    (void)streaming;
    *to = *value;
}

/* Both buffers are whole, aligned cache lines. Reads and writes alternate `turns` times. */
long long read_and_write(const block *input, size_t input_lines, block *output,
                         size_t output_lines, size_t turns, int streaming) {
    long long checksum = 0;
#pragma omp parallel reduction(^ : checksum)
    {
        block even = {0}, odd = {0};
#pragma omp for schedule(static) nowait
        for (size_t turn = 0; turn < turns; turn++) {
            size_t end = input_lines * (turn + 1) / turns;
            for (size_t line = input_lines * turn / turns; line < end; line++) {
                even ^= input[2 * line];
                odd ^= input[2 * line + 1];
            }
            end = output_lines * (turn + 1) / turns;
            for (size_t line = output_lines * turn / turns; line < end; line++) {
                store(output + 2 * line, &even, streaming);
                store(output + 2 * line + 1, &odd, streaming);
            }
        }
        __sync_synchronize();
        even ^= odd;
        checksum ^= even[0] ^ even[1] ^ even[2] ^ even[3];
    }
    return checksum;
}
