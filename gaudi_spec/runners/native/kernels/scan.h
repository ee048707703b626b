/* Reads memory as fast as the machine can: to measure that speed, and to notice a damaged file of packed weights. */
#pragma once

#include "panel.h"
#include "pool.h"

enum { SCAN_BLOCK = 1 << 16 };

typedef struct {
    const char *data;
    size_t distance;
    _Atomic uint64_t *checksum;
} Scan;

/* Fletcher's sums in each of a line's 16 words, so that the result is the same on every instruction set. */
static void scan_blocks(const void *context, int begin, int end) {
    const Scan *scan = context;
    uint64_t checksum = 0;
    for (int block = begin; block < end; block++) {
        const char *line = scan->data + (size_t)block * SCAN_BLOCK;
        vu sums[COLUMNS] = {{0}}, weighted[COLUMNS] = {{0}};
        for (int i = 0; i < SCAN_BLOCK / LINE; i++, line += LINE) {
            prefetch((uintptr_t)line + scan->distance);
            UNROLLED (int c = 0; c < COLUMNS; c++) weighted[c] += sums[c] += (vu)load(line + c * sizeof(vf));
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
