/* What Python hands over. abi.py mirrors these types, and checks every size and index beforehand. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    PANEL = 16,      /* output channels that are stored side by side */
    GROUP = 32,      /* inputs that share a scale */
    PAGE = 64,       /* slots of the cache that are stored together */
    MAX_TOKENS = 64, /* in one pass over the plan */
    MAX_HEAD = 512,  /* channels in an attention head */
};

typedef enum { F32, F16, BF16, INT8, INT4 } Format;
typedef enum { EMBED, POSITION, NORM, QUANTIZE, MATMUL, ROPE, STORE, ATTEND } Kind;
typedef enum { IDENTITY, RELU, SILU, GELU, GELU_TANH, SOFTCAP } Activation;
typedef enum { SET, ADD, MULTIPLY } Combine;

typedef struct {
    int32_t id, row, slot;
    int32_t angles; /* its line of the RoPE tables */
    int32_t aside;  /* it stands in for the token at its slot, and is not stored */
} Token;

/* One group of one token's quantized activations. */
typedef struct {
    int8_t values[GROUP];
    float scale;
    int32_t offset; /* starts the dot product, and cancels the weights' zero point */
} Group;

typedef struct {
    float *in, *out;     /* [tokens][stride] */
    const void *weights; /* a packed matrix, a norm's gains or a RoPE table */
    const float *bias;   /* or NULL */
    void *cache;         /* one layer's keys and values */
    int32_t kind;
    int32_t wanted_only; /* skip the tokens whose logits nobody wants */
    int32_t in_stride, out_stride;
    int32_t inputs, outputs; /* for each token, or for each head where there are heads */
    int32_t format;          /* of the matrix or the cache */
    int32_t activation, combine;
    int32_t heads, kv_heads;
    int32_t window;   /* how many slots a token sees, itself included; 0 for all */
    int32_t centered; /* layer norm rather than RMS norm */
    float scale, epsilon, cap;
} Op;

typedef struct {
    const Token *tokens; /* those whose logits are wanted come first */
    Group *groups;       /* the output of the last QUANTIZE */
    int32_t count, wanted;
    int32_t pages; /* in a row of the cache */
    int32_t threads;
    int32_t grain; /* the least work worth handing to a thread, in multiplications */
} Pass;

/* One operation being applied to the first `count` tokens of a pass. */
typedef struct {
    const Op *op;
    const Pass *pass;
    int count;
} Call;

#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))
#ifndef UNROLLED /* builds for sanitizers do without, and compile much sooner */
#define UNROLLED _Pragma("GCC unroll 16") for
#endif

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int b) { return divide_up(a, b) * b; }
