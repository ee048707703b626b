/* How a matrix is packed.

   Output channels come in panels of 16, and a panel's inputs in groups of 32. A group is cut into four slices of
   8 inputs, and each slice goes to a plane of its own: a core reads four streams from memory faster than one.

     matrix           [PLANES][panels][groups] slices
     f32, f16 slice   [8 inputs][PANEL]
     bf16 slice       [4 pairs][PANEL][2 inputs], so that a shift or a mask makes floats of them
     int8 slice       [2 quads][PANEL][4 inputs], unsigned, with 128 for zero
     int4 slice       [PANEL][4 inputs], with 8 for zero; the second quad is in the bytes' upper halves

   After the planes, a quantized matrix has int8 factors, [panels][groups][PANEL], and float scales, [panels][PANEL].
   A weight is its level, times its group's factor, times its channel's scale. */
#pragma once

#include "plan.h"

enum { PLANES = 4, SLICE = GROUP / PLANES };

typedef struct {
    char *slices;
    size_t plane, group; /* the bytes from a slice to the next in its group, and to its like in the next group */
    int8_t *factors;
    float *scales;
} Panel;

INLINE int is_quantized(Format format) { return format == INT8 || format == INT4; }
INLINE int zero_point(Format format) { return format == INT8 ? 128 : 8; }
INLINE size_t float_bytes(Format format) { return format == F32 ? 4 : 2; }

INLINE size_t slice_bytes(Format format) {
    return format == INT4 ? SLICE * PANEL / 2 : SLICE * PANEL * (format == INT8 ? 1 : float_bytes(format));
}

INLINE Panel find_panel(const void *matrix, Format format, int outputs, int inputs, int index) {
    size_t panels = divide_up(outputs, PANEL), groups = divide_up(inputs, GROUP), slice = slice_bytes(format);
    Panel panel = {(char *)matrix + index * groups * slice, panels * groups * slice, slice, NULL, NULL};
    if (is_quantized(format)) {
        int8_t *factors = (int8_t *)matrix + PLANES * panel.plane;
        panel.factors = factors + index * groups * PANEL;
        panel.scales = (float *)(factors + panels * groups * PANEL) + index * PANEL;
    }
    return panel;
}

/* Where a weight is in a float slice, in elements. */
INLINE int place_in_slice(Format format, int input, int channel) {
    return format == BF16 ? (input / 2 * PANEL + channel) * 2 + input % 2 : input * PANEL + channel;
}

/* An f32 or f16 panel in one piece, [inputs][PANEL]. */
INLINE Panel plain_panel(const void *data, Format format) {
    return (Panel){(char *)data, slice_bytes(format), PLANES * slice_bytes(format), NULL, NULL};
}

INLINE char *find_slice(const Panel *panel, unsigned input) {
    return panel->slices + input / GROUP * panel->group + input / SLICE % PLANES * panel->plane;
}
