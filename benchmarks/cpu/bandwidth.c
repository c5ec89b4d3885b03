// Reads a buffer as several far-apart streams, and does nothing else.
#include <stddef.h>

// One word brings in its whole line, and costs the same whatever vectors the CPU has.
typedef struct {
    long first, rest[7];
} Line;

volatile long sink;

void read_all(const Line *buffer, size_t bytes, int passes, int streams, int lines_ahead) {
    size_t lines = bytes / sizeof(Line) / streams;
    for (int pass = 0; pass < passes; pass++) {
        long sum = 0;
        for (size_t line = 0; line < lines; line++)
            for (int stream = 0; stream < streams; stream++) {
                const Line *at = buffer + stream * lines + line;
                if (lines_ahead) __builtin_prefetch(at + lines_ahead);
                sum ^= at->first;
            }
        sink = sum;
    }
}
