/* How a matrix is packed. Python knows none of it: it asks for a matrix's size, and pack.h writes its bytes.

   Output channels come in panels of 16, and a panel's inputs in groups of 32. A group is cut into four slices of
   8 inputs, and each slice goes to a plane of its own: a core reads four streams from memory faster than one.

     matrix           [PLANES][panels][groups] slices
     f32, f16 slice   [8 inputs][PANEL]
     bf16 slice       [4 pairs][PANEL][2 inputs], so that a shift or a mask makes floats of them
     int8 slice       [2 quads][PANEL][4 inputs], unsigned, with 128 for zero
     int4 slice       [PANEL][4 inputs], with 8 for zero; the second quad is in the bytes' upper halves

   After the planes, a quantized matrix has int8 factors, [panels][groups][PANEL], and float scales, [panels][PANEL].
   A weight is its level, times its group's factor, times its channel's scale. Two kinds of int4 have more:
     shifted   int8 shifts, like the factors. SHIFT_UNIT times its group's is added to a weight before the scale
     coded     [panels][16] bytes: the level, as in int8, that each four-bit code stands for */
#pragma once

#include "plan.h"

enum { PLANES = 4, SLICE = GROUP / PLANES, SHIFT_UNIT = 4 };

typedef struct {
    char *slices;
    size_t plane, group; /* the bytes from a slice to the next in its group, and to its like in the next group */
    int8_t *factors;
    float *scales;
    int8_t *extra; /* the shifts or the table */
} Panel;

INLINE int is_quantized(Format format) { return format >= INT8; }
INLINE int has_byte_levels(Format format) { return format == INT8 || format == INT4_CODED; }
INLINE int zero_point(Format format) { return has_byte_levels(format) ? 128 : 8; }
INLINE size_t float_bytes(Format format) { return format == F32 ? 4 : 2; }

INLINE size_t slice_bytes(Format format) {
    return format >= INT4 ? SLICE * PANEL / 2 : SLICE * PANEL * (format == INT8 ? 1 : float_bytes(format));
}

/* For each channel, after the scales. */
INLINE size_t extra_bytes(Format format, size_t groups) {
    return format == INT4_SHIFTED ? groups : format == INT4_CODED;
}

EXPORT size_t matrix_bytes(Format format, int outputs, int inputs) {
    size_t groups = divide_up(inputs, GROUP);
    size_t after_planes = is_quantized(format) ? groups + sizeof(float) + extra_bytes(format, groups) : 0;
    return divide_up(outputs, PANEL) * (PLANES * groups * slice_bytes(format) + PANEL * after_planes);
}

INLINE Panel find_panel(const void *matrix, Format format, int outputs, int inputs, int index) {
    size_t panels = divide_up(outputs, PANEL), groups = divide_up(inputs, GROUP), slice = slice_bytes(format);
    Panel panel = {(char *)matrix + index * groups * slice, panels * groups * slice, slice, NULL, NULL, NULL};
    if (is_quantized(format)) {
        int8_t *factors = (int8_t *)matrix + PLANES * panel.plane;
        panel.factors = factors + index * groups * PANEL;
        panel.scales = (float *)(factors + panels * groups * PANEL) + index * PANEL;
        panel.extra = factors + panels * (groups + sizeof(float)) * PANEL;
        panel.extra += index * PANEL * extra_bytes(format, groups);
    }
    return panel;
}

/* Where a weight is in a float slice, in elements. */
INLINE int place_in_slice(Format format, int input, int channel) {
    return format == BF16 ? (input / 2 * PANEL + channel) * 2 + input % 2 : input * PANEL + channel;
}

/* An f32 or f16 panel in one piece, [inputs][PANEL]. */
INLINE Panel plain_panel(const void *data, Format format) {
    return (Panel){(char *)data, slice_bytes(format), PLANES * slice_bytes(format), NULL, NULL, NULL};
}

INLINE char *find_slice(const Panel *panel, unsigned input) {
    return panel->slices + input / GROUP * panel->group + input / SLICE % PLANES * panel->plane;
}
