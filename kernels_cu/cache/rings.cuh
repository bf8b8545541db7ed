// Where a step's tokens lie in the caches of a layer that keeps a state: in the rings of a sequence's latest tokens,
// and among the rows that each pool several tokens.
#pragma once
#include "cache/pool.cuh"

// One sequence of a step. Its new tokens are those from `cached` up to `length`.
struct StepSequence {
  int number, first_token, cached, length;
  int source, target;  // the state that has its cached tokens, and the one that takes the new ones

  DEVICE int index_of(int token) const { return cached + (token - first_token); }
  DEVICE bool has(int token) const { return token >= first_token && token - first_token < length - cached; }
};

struct StepSequences {
  Integers seq_lens, cu_q_lens, states;
  BlockTable table;
  int batch, page_tokens;
  int longest;  // the tokens that a row of the table can hold

  // One past the batch has no tokens.
  DEVICE StepSequence at(int number) const {
    if (number >= batch) return {};
    const int first = clamp(cu_q_lens.at(number), 0, MAX_INT32);
    const int end = clamp(cu_q_lens.at(number + 1), first, MAX_INT32);
    const int length = clamp(seq_lens.at(number), 0, longest);
    const auto state = [&](int which) { return clamp(states.at(2 * i64(number) + which), -1, MAX_INT32); };
    return {number, first, max(length - (end - first), 0), length, state(0), state(1)};
  }
  // A search is a chain of loads, which a plain decoding step need not wait for.
  DEVICE StepSequence of(int token) const {
    const StepSequence guess = at(token);
    return guess.has(token) ? guess : at(cu_q_lens.sequence_of(token, batch));
  }

  // The slot of the row that pools the `ratio` tokens up to and with `last`, which is under `longest`; or -1.
  DEVICE i64 pooled_slot(int sequence, u32 last, u32 ratio, int pages, int page_rows) const {
    const i64 page = table.at(sequence, last / page_tokens);
    return u64(page) < u64(pages) ? page * page_rows + last % page_tokens / ratio : -1;
  }
};
