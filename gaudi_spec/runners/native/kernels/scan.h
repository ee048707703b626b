/* Reads memory as fast as the machine can: to measure that speed, and to notice a damaged file of packed weights. */
#pragma once

#include "panel.h"
#include "pool.h"

enum { SCAN_BLOCK = 1 << 16, BURST = 4 * LINE };

typedef struct {
    const char *data;
    size_t blocks, streams, ahead;
    _Atomic uint64_t *checksum;
} Scan;

/* Fletcher's sums in each of a line's 16 words, so that the result is the same on every instruction set. */
static void scan_blocks(const void *context, int begin, int end) {
    const Scan *scan = context;
    uint64_t checksum = 0;
    for (int block = begin; block < end; block++) {
        size_t length = SCAN_BLOCK / scan->streams;
        vu sums[COLUMNS] = {{0}}, weighted[COLUMNS] = {{0}};
        for (size_t at = block * length; at < (block + 1) * length; at += BURST) {
            for (size_t stream = 0; stream < scan->streams; stream++) {
                const char *burst = scan->data + stream * scan->blocks * length + at;
                UNROLLED (size_t i = 0; i < BURST / sizeof(vu); i++) {
                    if (i % COLUMNS == 0) prefetch(burst, scan->ahead + i * sizeof(vu));
                    weighted[i % COLUMNS] += sums[i % COLUMNS] += (vu)load(burst + i * sizeof(vu));
                }
            }
        }
        uint64_t hash = block;
        for (int i = 0; i < PANEL; i++) {
            hash ^= (uint64_t)weighted[i / LANES][i % LANES] << 32 | sums[i / LANES][i % LANES];
            hash = (hash ^ hash >> 29) * 0x9e3779b97f4a7c15u;
        }
        checksum += hash;
    }
    *scan->checksum += checksum;
}
