// Reads one buffer and writes another, and computes next to nothing. See limit.py.
#include <immintrin.h>
#include <omp.h>
#include <stddef.h>

typedef long Line __attribute__((vector_size(64)));
enum { kLinesPerStep = 32, kLinesAhead = 64 };

static inline void store(Line* to, Line value, int bypass) {
  if (!bypass) return (void)(*to = value);
  for (int part = 0; part < 4; ++part) {
    _mm_stream_si128((__m128i*)to + part, ((__m128i*)&value)[part]);
  }
}

// Each thread goes through its share of both buffers at once, as `streams` sequential streams.
// Lengths are in cache lines. The result only keeps the loads alive.
long move(const Line* source, size_t reads, Line* result, size_t writes, int streams, int prefetch,
          int bypass) {
  long seen = 0;
#pragma omp parallel reduction(| : seen)
  {
    const size_t parts = (size_t)omp_get_num_threads() * streams;
    const size_t steps = (reads > writes ? reads : writes) / parts / kLinesPerStep + 1;
    const double read_step = (double)reads / (parts * steps);
    const double write_step = (double)writes / (parts * steps);
    Line total = {0};
    for (size_t step = 0; step < steps; ++step) {
      for (int stream = 0; stream < streams; ++stream) {
        const size_t at = ((size_t)omp_get_thread_num() * streams + stream) * steps + step;
        for (size_t line = at * read_step, end = (at + 1) * read_step; line < end; ++line) {
          if (prefetch) __builtin_prefetch(source + line + kLinesAhead);
          total |= source[line];
        }
        for (size_t line = at * write_step, end = (at + 1) * write_step; line < end; ++line) {
          store(result + line, total, bypass);
        }
      }
    }
    _mm_sfence();
    for (int lane = 0; lane < 8; ++lane) seen |= total[lane];
  }
  return seen;
}
