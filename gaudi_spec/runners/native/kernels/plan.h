/* What Python hands over. abi.py mirrors these types, and checks every size and index beforehand. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    PANEL = 16,      /* output channels that are stored side by side */
    GROUP = 32,      /* inputs that share a scale */
    PAGE = 64,       /* slots of the cache that are stored together */
    MAX_TOKENS = 64, /* in one pass over the plan */
    MAX_HEAD = 512,  /* channels in a head */
    MAX_TAPS = 64,   /* of a convolution */
    MAX_EXPERTS = 4096,
    MAX_BLOCKS = 4096, /* of outputs, in a product that has followers */
    MAX_CHOSEN = 32, /* experts for one token */
    RECORDS = 32,    /* of the latest tokens, kept beside a DeltaNet's state: more than there can be drafts */
};

typedef enum { F32, F16, BF16, INT8, INT4, INT4_SHIFTED, INT4_CODED } Format;
typedef enum {
    EMBED, POSITION, NORM, QUANTIZE, MATMUL, ROPE, STORE, ATTEND, SCALE, CONVOLVE, DELTA, ROUTE, MERGE,
    KEEP, RECALL, CONVOLVE_BLOCK, SCORE_TWICE, MAMBA, SELECT, GATHER, SCATTER, AGREE
} Kind;
typedef enum {
    IDENTITY, RELU, SILU, GELU, GELU_TANH, SOFTCAP, SIGMOID, CLAMPED_SWISH, CLAMPED_PLUS_ONE, RELU_SQUARED
} Activation;
typedef enum { SET, ADD, MULTIPLY } Combine;

/* A tree's drafts are stored one after the other from `kept` on, parents first. So a draft's cell in the cache may lie
   past its `slot`, which is its place in its own text. Outside a tree the two are the same. */
typedef struct {
    int32_t id, row, slot;
    int32_t angles; /* its line of the RoPE tables */
    int32_t branch; /* the cells of its ancestors and its own, as bits: bit i is cell `kept` + i. 0 outside a tree */
    int32_t kept;   /* no later pass goes back into its row's slots before this one. In a drafter, its round's first */
} Token;

/* One group of one token's quantized activations. */
typedef struct {
    int8_t values[GROUP];
    float scale;
    int32_t offset; /* starts the dot product, and cancels the weights' zero point */
    float total;    /* of the activations, in the unit of the weights' shifts */
} Group;

/* A token has a line in the experts' buffers for each of its choices. The lines are sorted by expert. */
typedef struct {
    int32_t line;
    float weight;
} Choice;

typedef struct {
    int32_t expert, first, count; /* its lines */
} Batch;

/* The output of the last ROUTE. */
typedef struct {
    Choice choices[MAX_TOKENS][MAX_CHOSEN];
    Batch batches[MAX_TOKENS * MAX_CHOSEN];
    int32_t active; /* how many experts have a batch */
} Routing;

typedef struct {
    float *in, *out;      /* [tokens][stride] */
    const float *other;   /* a second input: keys and values, gates, or a router's scores */
    const void *weights;  /* a packed matrix, a vector of floats or a RoPE table */
    const float *bias;    /* or NULL */
    void *cache;          /* one layer's */
    int64_t expert_bytes; /* from one expert's matrix to the next */
    int32_t kind;
    int32_t wanted_only; /* skip the tokens whose logits nobody wants */
    int32_t in_stride, out_stride, other_stride;
    int32_t inputs, outputs; /* for each token, or for each head where there are heads */
    int32_t format;          /* of the matrix or the cache */
    int32_t activation, combine;
    int32_t heads, kv_heads;
    int32_t window;          /* how many slots a token sees, itself included; 0 for all */
    int32_t ring;            /* a row of the cache wraps around after this many pages, or slots where it has none */
    int32_t centered;        /* layer norm rather than RMS norm */
    int32_t span;            /* RoPE turns each channel with the one this much further on; others' is in their file */
    int32_t experts, chosen; /* how many there are, and how many a token gets; 0 outside a layer of experts */
    int32_t renormalize;     /* the chosen experts' weights sum to one */
    int32_t anchored;        /* the window counts back from the token's `kept`, and not from its slot */
    int32_t both_ways;       /* a token sees the whole block that starts at its `kept`, and nothing after that */
    int32_t split;           /* attention is summed in parts of so many slots, which are whole pages; 0 for one part */
    int32_t followers;       /* how many of the next operations are done in the same job; see followers.h */
    int32_t groups_at;       /* where among the pass's groups its quantized input is */
    float scale, epsilon, cap;
} Op;

typedef struct {
    const Token *tokens; /* those whose logits are wanted come first */
    Group *groups;       /* quantized inputs */
    Routing *routing;
    const int32_t *panels; /* the only ones that a product computes, or NULL for all */
    int32_t listed;        /* how many those are */
    int32_t count, wanted;
    int32_t block; /* the slots in a drafter's block */
    int32_t threads;
    int32_t grain; /* the least work worth handing to a thread, in multiplications */
    int32_t keeping; /* compute nothing, but move each token's branch from its cells to its slots */
} Pass;

/* One operation being applied to the first `count` tokens of a pass. */
typedef struct {
    const Op *op;
    const Pass *pass;
    int count;
    int followers; /* the operation's, unless the list ends before them */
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

INLINE Call call_of(const Op *op, const Pass *pass, int count) { return (Call){op, pass, count, 0}; }
INLINE Group *groups_of(const Call *call) { return call->pass->groups + call->op->groups_at; }

/* Where one of the slots up to the token's own is stored. */
INLINE int cell_of(Token token, int slot) {
    if (!token.branch || slot < token.kept) return slot;
    uint32_t bits = token.branch;
    for (int skip = slot - token.kept; skip; skip--) bits &= bits - 1;
    return token.kept + __builtin_ctz(bits);
}

INLINE int own_cell(Token token) { return token.branch ? token.kept + 31 - __builtin_clz(token.branch) : token.slot; }
