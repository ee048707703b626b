/* Repeats recorded calls of the kernels without Python, for sanitizers and emulators. recording.py writes the input.

   Each array gets an allocation of exactly its size, so that a sanitizer sees any access outside it. */
#include <stdio.h>
#include <stdlib.h>

#include "library.c"

typedef struct {
    uint64_t recorded, size;
    char *data;
} Array;

static void *read_bytes(size_t size) {
    void *data = malloc(size);
    if (fread(data, 1, size, stdin) != size) abort();
    return data;
}

static uint64_t read_number(void) {
    uint64_t number;
    if (fread(&number, sizeof number, 1, stdin) != 1) exit(0);
    return number;
}

static void relocate(void *structure, int pointers, const Array *arrays, int count) {
    for (char **pointer = structure; pointers--; pointer++) {
        uint64_t recorded = (uintptr_t)*pointer;
        *pointer = NULL;
        for (int i = 0; i < count; i++) {
            uint64_t offset = recorded - arrays[i].recorded;
            if (offset < arrays[i].size) *pointer = arrays[i].data + offset;
        }
    }
}

/* A call is its arrays, of which the first is the result, then a count of ops and their pass, or 0 and a packing. */
int main(void) {
    for (;;) {
        int count = read_number();
        Array arrays[count];
        for (int i = 0; i < count; i++) {
            arrays[i].recorded = read_number();
            arrays[i].size = read_number();
            arrays[i].data = read_bytes(arrays[i].size);
        }
        int length = read_number();
        if (length) {
            Op *ops = read_bytes(length * sizeof(Op));
            Pass *pass = read_bytes(sizeof(Pass));
            for (int i = 0; i < length; i++) relocate(&ops[i], 6, arrays, count);
            relocate(pass, 4, arrays, count);
            for (int next = 0; next < length;) next = replay(ops, next, length, pass, 0);
            free(ops);
            free(pass);
        } else {
            Packing *job = read_bytes(sizeof(Packing));
            relocate(job, 5, arrays, count);
            pack(job, 3);
            free(job);
        }
        fwrite(arrays[0].data, 1, arrays[0].size, stdout);
        for (int i = 0; i < count; i++) free(arrays[i].data);
    }
}
