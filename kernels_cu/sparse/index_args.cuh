// What the indexer's two kernels of scores share: their arguments, and which keys a query sees.
//
// Parameter: TOKENS_PER_KEY, by default 1. A key that pools several tokens is seen from the last of them on.
#pragma once
#include "cache/pool.cuh"

#ifndef TOKENS_PER_KEY
#define TOKENS_PER_KEY 1
#endif

struct IndexArgs {
  Tensor q;
  Matrix weights;  // float32
  BlockTable table;
  Integers seq_lens, cu_q_lens, tree_mask;
  float* scores;          // [end - first, pitch]: NaN where a tree hides a key, and untouched past `lens`
  int *lens, *sequences;  // [end - first]
  int first, end;         // the range of tokens
  int batch, queries_each, longest, pitch;  // longest: the keys that a row of the table can hold
  int span;  // keys for each block of index_scores.cu
};

// Adjacent tokens of one sequence.
struct Queries {
  int sequence, first, count;
  int length, cached;  // all the sequence's keys, and the tokens before its new ones
  int index;           // of token `first` among the new tokens

  DEVICE Queries(const IndexArgs& args, int token, int end) : first(token) {
    const bool ragged = args.cu_q_lens.data;
    sequence = ragged ? args.cu_q_lens.sequence_of(token, args.batch) : token / args.queries_each;
    count = end - token, length = cached = index = 0;
    if (sequence >= args.batch) return;  // padding
    const int start = ragged ? clamp(args.cu_q_lens.at(sequence), 0, token) : sequence * args.queries_each;
    const int stop = ragged ? clamp(args.cu_q_lens.at(sequence + 1), token + 1, MAX_INT32) : start + args.queries_each;
    const int tokens = clamp(args.seq_lens.at(sequence), 0, args.longest * TOKENS_PER_KEY);
    length = tokens / TOKENS_PER_KEY;
    count = min(stop, end) - token, cached = tokens - (stop - start), index = token - start;
  }

  // One past the last key that a query may see.
  DEVICE int key_limit(const IndexArgs& args, int query) const {
    return args.tree_mask.data ? length : clamp((cached + index + query + 1) / TOKENS_PER_KEY, 0, length);
  }
  DEVICE bool tree_masked(const IndexArgs& args, int query, int key) const {
    return args.tree_mask.data && key >= cached &&
           (u32(key - cached) >= 64 || !(u64(args.tree_mask.at(first + query)) >> (key - cached) & 1));
  }
  DEVICE RowLocation find(const IndexArgs& args, const Pool& pool, int key) const {
    return key < length ? args.table.find(pool, sequence, key) : NO_ROW;
  }
};
