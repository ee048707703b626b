/* The gated delta rule. The input is a token's query heads, key heads (`kv_heads` of `inputs` channels each, already
   normalized) and value heads (`heads` of `outputs`). The other input is b for each value head, and then a.
   The weights are the logarithms of the heads' rates of decay, and the bias is added to a.

   A value head has a state S, [inputs][outputs]. For each token,
     u = sigmoid(b) (v - decay S'k),   out = decay S'q + (k'q) u,   and then   S = decay S + k u'.

   Mamba-2 is the same without the correction: u = softplus(a) v, and out gets D v too. Its input has the values first,
   then the keys (B) and the queries (C). Its other input is only a, and its weights have each head's D after the rates.

   That last step cannot be undone. So a token only leaves a record (k, u, decay), which is folded into S when the
   next token needs it: in place if the token is kept, and in a scratch copy while it is a draft. A draft that proves
   right is folded again in a later pass, by the same operations, so S has the same bits however the text was read.
   In a tree, a token that does not go on from the scratch copy makes it anew, from the records of its ancestors.

   The columns of S do not interact. A strip of PANEL of them stays in the first cache for all of a row's tokens. */
#pragma once

#include <math.h>

#include "panel.h"
#include "pool.h"
#include "sequence.h"

typedef float Sums[PANEL];

/* One value head of one row. Records are a ring, by cell. */
typedef struct {
    int32_t folded, unused[PANEL - 1]; /* the slots that S holds */
    float decays[RECORDS];
    float rest[]; /* k, [RECORDS][inputs]; then for each strip S, [inputs][PANEL], and u, [RECORDS][PANEL] */
} State;

typedef struct {
    const float *key, *update;
    float decay;
} Record;

/* What one token brings to one head. */
typedef struct {
    const float *query, *key, *value;
    float *out;
    float decay, beta, overlap, skip;
    Token token;
} Reader;

INLINE size_t strip_floats(const Op *op) { return (size_t)(op->inputs + RECORDS) * PANEL; }

INLINE State *find_state(const Op *op, int row, int head) {
    size_t floats = RECORDS * op->inputs + divide_up(op->outputs, PANEL) * strip_floats(op);
    return (State *)((char *)op->cache + ((size_t)row * op->heads + head) * (sizeof(State) + floats * sizeof(float)));
}

/* One walk down a strip: it folds a record in, if there is one, and gives S'k and S'q of the result to a reader, if
   there is one. */
INLINE void sweep(int size, const float *from, float *to, const Record *record, const Reader *reader, Sums *found) {
    vf update[COLUMNS] = {{0}}, recalled[COLUMNS] = {{0}}, read[COLUMNS] = {{0}};
    vf decay = splat(record ? record->decay : 1);
    const float *folded_key = record ? record->key : NULL;
    const float *key = reader ? reader->key : NULL, *query = reader ? reader->query : NULL;
    UNROLLED (int c = 0; c < COLUMNS; c++)
        if (record) update[c] = load(record->update + c * LANES);
    for (size_t i = 0; i < (size_t)size; i++) {
        prefetch(from + i * PANEL, ahead.past);
        UNROLLED (int c = 0; c < COLUMNS; c++) {
            vf s = load(from + i * PANEL + c * LANES);
            if (record) store(to + i * PANEL + c * LANES, s = fused(splat(folded_key[i]), update[c], s * decay));
            if (!reader) continue;
            recalled[c] = fused(s, splat(key[i]), recalled[c]);
            read[c] = fused(s, splat(query[i]), read[c]);
        }
    }
    UNROLLED (int c = 0; c < COLUMNS; c++) {
        store(found[0] + c * LANES, recalled[c]);
        store(found[1] + c * LANES, read[c]);
    }
}

/* The readers have consecutive cells. */
static void walk_strip(const Op *op, State *state, int strip, const Reader *readers, int count, int kept) {
    int size = op->inputs, first = own_cell(readers[0].token), done = state->folded;
    float *saved = state->rest + RECORDS * size + strip * strip_floats(op), *updates = saved + size * PANEL;
    _Alignas(LINE) float scratch[MAX_HEAD * PANEL];
    _Alignas(LINE) Sums found[2];
    if (!first) memset(saved, 0, size * sizeof(Sums));
    float *current = saved; /* it holds `done` slots */
    uint32_t drafts = 0;    /* those of them that are, as in `Token.branch` */
    for (const Reader *reader = readers; reader < readers + count; reader++) {
        Token token = reader->token;
        if (token.branch && drafts & ~token.branch) current = saved, done = kept, drafts = 0;
        if (done >= token.slot) sweep(size, current, NULL, NULL, reader, found);
        for (; done < token.slot; done++) {
            int cell = cell_of(token, done), at = cell % RECORDS;
            Record record = {state->rest + at * size, updates + at * PANEL, state->decays[at]};
            if (cell >= first) record.key = readers[cell - first].key, record.decay = readers[cell - first].decay;
            float *next = done < kept ? saved : scratch;
            if (done + 1 < token.slot) sweep(size, current, next, &record, NULL, found);
            else sweep(size, current, next, &record, reader, found);
            current = next;
            if (done >= kept) drafts |= 1u << (cell - kept);
        }
        float *update = updates + own_cell(token) % RECORDS * PANEL;
        for (int lane = 0, at = strip * PANEL; lane < PANEL && at < op->outputs; lane += LANES, at += LANES) {
            int left = op->outputs - at;
            vf value = load_some(reader->value + at, left);
            vf u = (op->kind == MAMBA ? value : value - load(found[0] + lane) * reader->decay) * reader->beta;
            vf out = load(found[1] + lane) * reader->decay + u * reader->overlap;
            store_some(reader->out + at, op->kind == MAMBA ? out + value * reader->skip : out, left);
            store_some(update + lane, u, left);
        }
    }
}

static Reader make_reader(const Call *call, size_t t, int head) {
    const Op *op = call->op;
    const float *in = op->in + t * op->in_stride, *gates = op->other + t * op->other_stride;
    const float *weights = op->weights;
    int size = op->inputs, keys = op->kv_heads * size, own = head / (op->heads / op->kv_heads) * size;
    int mamba = op->kind == MAMBA;
    const float *key = in + (mamba ? op->heads * op->outputs : keys) + own, *query = mamba ? key + keys : key - keys;
    vf products = {0};
    for (int at = 0; at < size; at += LANES)
        products = fused(load_some(query + at, size - at), load_some(key + at, size - at), products);
    float a = gates[mamba ? head : op->heads + head] + op->bias[head], softplus = a > 20 ? a : log1pf(expf(a));
    float decay = exponential(splat(-expf(weights[head]) * softplus))[0];
    const float *value = in + (mamba ? 0 : 2 * keys) + head * op->outputs;
    float *out = op->out + t * op->out_stride + head * op->outputs;
    float beta = mamba ? softplus : sigmoid(splat(gates[head]))[0], skip = mamba ? weights[op->heads + head] : 0;
    return (Reader){query, key, value, out, decay, beta, sum_lanes(products), skip, call->pass->tokens[t]};
}

static void walk_heads(const void *context, int begin, int end) {
    const Sequence *sequence = context;
    const Op *op = sequence->call.op;
    for (int item = begin; item < end; item++) {
        const int *start = &sequence->starts[item / op->heads], *order = sequence->order + *start;
        int head = item % op->heads, count = start[1] - start[0];
        Token first = sequence->call.pass->tokens[order[0]];
        State *state = find_state(op, first.row, head);
        Reader readers[MAX_TOKENS];
        for (int i = 0; i < count; i++) readers[i] = make_reader(&sequence->call, order[i], head);
        if (!own_cell(first)) state->folded = 0;
        for (int strip = 0; strip * PANEL < op->outputs; strip++)
            walk_strip(op, state, strip, readers, count, first.kept);
        state->folded = max(state->folded, min(first.kept, readers[count - 1].token.slot));
        for (const Reader *reader = readers; reader < readers + count; reader++) {
            int cell = own_cell(reader->token);
            if (cell < state->folded) continue;
            state->decays[cell % RECORDS] = reader->decay;
            memcpy(state->rest + cell % RECORDS * op->inputs, reader->key, op->inputs * sizeof(float));
        }
    }
}

static void move_record(const Op *op, int row, int from, int to) {
    int size = op->inputs, source = from % RECORDS, place = to % RECORDS;
    for (int head = 0; head < op->heads; head++) {
        State *state = find_state(op, row, head);
        state->decays[place] = state->decays[source];
        memcpy(state->rest + place * size, state->rest + source * size, size * sizeof(float));
        for (int strip = 0; strip * PANEL < op->outputs; strip++) {
            float *updates = state->rest + RECORDS * size + strip * strip_floats(op) + size * PANEL;
            memcpy(updates + place * PANEL, updates + source * PANEL, sizeof(Sums));
        }
    }
}

static void apply_delta_rule(const Call *call) {
    const Op *op = call->op;
    Sequence sequence = in_sequence(call);
    int64_t cost = (int64_t)8 * op->inputs * op->outputs * call->count / sequence.rows;
    share_call(walk_heads, &sequence, call->pass, sequence.rows * op->heads, cost);
}
