// Moving tokens and positions between the runner's per-request state and one step's batch.
// Entry i of a batch is request idx_mapping[i], and owns the tokens from query_start_loc[i] to
// query_start_loc[i + 1].
#include "bindings/memory.h"
#include "bindings/runner/registry.h"
#include "bindings/runner/table.h"

namespace lowbit {
namespace {

struct Entry {
  int64_t index;
  int64_t request;
  int64_t start;
  int64_t tokens;
};

std::vector<Entry> entries(const Tensor& idx_mapping, const Tensor& query_start_loc) {
  LOWBIT_INTS(requests, idx_mapping);
  LOWBIT_INTS(starts, query_start_loc);
  std::vector<Entry> batch;
  for (int64_t i = 0; i < requests.rows(); ++i) {
    batch.push_back({i, requests(i), starts(i), starts(i + 1) - starts(i)});
  }
  return batch;
}

// The caller has zeroed the output, padding rows included.
void gather_block_table(Tensor block_table, Tensor output, Tensor idx_mapping, Tensor num_blocks,
                        int64_t /*num_reqs_padded*/) {
  LOWBIT_INTS(blocks, block_table);
  LOWBIT_INTS(out, output);
  LOWBIT_INTS(requests, idx_mapping);
  LOWBIT_INTS(counts, num_blocks);
  for (int64_t i = 0; i < requests.rows(); ++i) {
    const int64_t request = requests(i), count = counts(request);
    for (int64_t j = 0; j < count; ++j) out.set(i, j, blocks(request, j));
  }
}

void compute_slot_mapping(Tensor block_table, Tensor slot_mapping, Tensor idx_mapping,
                          Tensor query_start_loc, Tensor positions, int64_t block_size,
                          bool mapping_enabled, int64_t pad_slot_id) {
  require(block_size > 0, "block_size must be positive");
  LOWBIT_INTS(blocks, block_table);
  LOWBIT_INTS(slots, slot_mapping);
  LOWBIT_INTS(position, positions);
  int64_t mapped = 0;
  if (mapping_enabled) {
    for (const Entry& entry : entries(idx_mapping, query_start_loc)) {
      mapped = entry.start + entry.tokens;
      for (int64_t token = entry.start; token < mapped; ++token) {
        const int64_t at = position(token);
        slots.set(token, blocks(entry.request, at / block_size) * block_size + at % block_size);
      }
    }
  }
  for (int64_t token = mapped; token < slots.rows(); ++token) slots.set(token, pad_slot_id);
}

void prepare_prefill_inputs(Tensor input_ids, Tensor next_prefill_tokens, Tensor idx_mapping,
                            Tensor query_start_loc, Tensor all_token_ids, Tensor prefill_len,
                            Tensor num_computed_tokens) {
  LOWBIT_INTS(inputs, input_ids);
  LOWBIT_INTS(upcoming, next_prefill_tokens);
  LOWBIT_INTS(history, all_token_ids);
  LOWBIT_INTS(prompt_ends, prefill_len);
  LOWBIT_INTS(computed, num_computed_tokens);
  for (const auto [index, request, start, tokens] : entries(idx_mapping, query_start_loc)) {
    const int64_t done = computed(request), end = prompt_ends(request);
    if (done >= end) continue;
    for (int64_t i = 0; i < tokens; ++i) inputs.set(start + i, history(request, done + i));
    for (int64_t ahead = 0; ahead < upcoming.rows(); ++ahead) {
      const int64_t at = done + tokens + ahead;
      upcoming.set(ahead, request, at < end ? history(request, at) : 0);
    }
  }
}

void prepare_pos_seq_lens(Tensor idx_mapping, Tensor query_start_loc, Tensor num_computed_tokens,
                          Tensor pos, Tensor seq_lens) {
  LOWBIT_INTS(computed, num_computed_tokens);
  LOWBIT_INTS(positions, pos);
  LOWBIT_INTS(lengths, seq_lens);
  for (int64_t i = 0; i < lengths.rows(); ++i) lengths.set(i, 0);
  for (const auto [index, request, start, tokens] : entries(idx_mapping, query_start_loc)) {
    const int64_t done = computed(request);
    lengths.set(index, done + tokens);
    for (int64_t i = 0; i < tokens; ++i) positions.set(start + i, done + i);
  }
}

// Returns the batch's tokens whose logits are wanted.
Tensor combine_sampled_and_draft_tokens(Tensor input_ids, Tensor idx_mapping,
                                        Tensor last_sampled_tokens, Tensor query_start_loc,
                                        Tensor seq_lens, Tensor prefill_len, Tensor draft_tokens,
                                        Tensor cu_num_logits, int64_t num_logits,
                                        int64_t num_new_sampled_tokens) {
  Tensor logits_indices = new_tensor({num_logits}, ScalarType::Long);
  LOWBIT_INTS(wanted, logits_indices);
  LOWBIT_INTS(inputs, input_ids);
  LOWBIT_INTS(sampled, last_sampled_tokens);
  LOWBIT_INTS(lengths, seq_lens);
  LOWBIT_INTS(prompt_ends, prefill_len);
  LOWBIT_INTS(drafts, draft_tokens);
  LOWBIT_INTS(logit_starts, cu_num_logits);
  for (const auto [index, request, start, tokens] : entries(idx_mapping, query_start_loc)) {
    const int64_t count = logit_starts(index + 1) - logit_starts(index);
    const int64_t first = start + tokens - count;
    for (int64_t i = 0; i < count; ++i) wanted.set(logit_starts(index) + i, first + i);
    if (lengths(index) <= prompt_ends(request)) continue;
    if (num_new_sampled_tokens > 0 && lengths(index) - count >= prompt_ends(request)) {
      inputs.set(first, sampled(request));
    }
    for (int64_t i = num_new_sampled_tokens; i < count; ++i) {
      inputs.set(first + i, drafts(request, i - num_new_sampled_tokens));
    }
  }
  return logits_indices;
}

void post_update(Tensor idx_mapping, Tensor num_computed_tokens, Tensor last_sampled_tokens,
                 OptionalTensor output_bin_counts, Tensor sampled_tokens, Tensor num_sampled,
                 Tensor num_rejected, OptionalTensor query_start_loc, Tensor all_token_ids,
                 Tensor total_len) {
  LOWBIT_INTS(requests, idx_mapping);
  LOWBIT_INTS(computed, num_computed_tokens);
  LOWBIT_INTS(last, last_sampled_tokens);
  LOWBIT_INTS(sampled, sampled_tokens);
  LOWBIT_INTS(accepted, num_sampled);
  LOWBIT_INTS(rejected, num_rejected);
  LOWBIT_INTS(history, all_token_ids);
  LOWBIT_INTS(lengths, total_len);
  for (int64_t i = 0; i < requests.rows(); ++i) {
    const int64_t request = requests(i);
    if (request < 0) continue;
    for (int64_t j = 0; j < accepted(i); ++j) {
      const int64_t token = sampled(i, j);
      history.set(request, lengths(request), token);
      lengths.set(request, lengths(request) + 1);
      last.set(request, token);
      if (!output_bin_counts) continue;
      LOWBIT_INTS(counts, *output_bin_counts);
      counts.set(request, token, counts(request, token) + 1);
    }
    int64_t advance = -rejected(i);
    if (query_start_loc) {
      LOWBIT_INTS(starts, *query_start_loc);
      advance += starts(i + 1) - starts(i);
    }
    computed.set(request, computed(request) + advance);
  }
}

// Returns the token that follows each of the batch's, or 0 where the history has no room for one.
Tensor get_prompt_logprobs_token_ids(int64_t num_tokens, Tensor query_start_loc, Tensor idx_mapping,
                                     Tensor num_computed_tokens, Tensor all_token_ids) {
  Tensor token_ids = new_tensor({num_tokens}, ScalarType::Long);
  LOWBIT_INTS(targets, token_ids);
  LOWBIT_INTS(computed, num_computed_tokens);
  LOWBIT_INTS(history, all_token_ids);
  for (const auto [index, request, start, tokens] : entries(idx_mapping, query_start_loc)) {
    for (int64_t i = 0, at = computed(request) + 1; i < tokens; ++i, ++at) {
      targets.set(start + i, at < history.columns() ? history(request, at) : 0);
    }
  }
  return token_ids;
}

void prepare_mrope_positions(Tensor positions, Tensor prefill_positions, Tensor prefill_delta,
                             Tensor idx_mapping, Tensor query_start_loc, Tensor prefill_lens,
                             Tensor num_computed_tokens) {
  LOWBIT_INTS(out, positions);
  LOWBIT_INTS(prompt, prefill_positions);
  LOWBIT_INTS(shifts, prefill_delta);
  LOWBIT_INTS(prompt_ends, prefill_lens);
  LOWBIT_INTS(computed, num_computed_tokens);
  const int64_t axes = out.rows();
  for (const auto [index, request, start, tokens] : entries(idx_mapping, query_start_loc)) {
    for (int64_t i = 0, at = computed(request); i < tokens; ++i, ++at) {
      for (int64_t axis = 0; axis < axes; ++axis) {
        out.set(
            axis, start + i,
            at < prompt_ends(request) ? prompt(request * axes + axis, at) : at + shifts(request));
      }
    }
  }
}

}  // namespace

std::vector<RunnerOp> batch_ops() {
  return {
      {"gather_block_table_cpu",
       "(Tensor block_table, Tensor(a!) output, Tensor idx_mapping, Tensor num_blocks, "
       "int num_reqs_padded) -> ()",
       TORCH_BOX(&gather_block_table)},
      {"compute_slot_mapping_cpu",
       "(Tensor block_table, Tensor(a!) slot_mapping, Tensor idx_mapping, Tensor query_start_loc, "
       "Tensor positions, int block_size, bool mapping_enabled, int pad_slot_id) -> ()",
       TORCH_BOX(&compute_slot_mapping)},
      {"prepare_prefill_inputs_cpu",
       "(Tensor(a!) input_ids, Tensor(b!) next_prefill_tokens, Tensor idx_mapping, "
       "Tensor query_start_loc, Tensor all_token_ids, Tensor prefill_len, "
       "Tensor num_computed_tokens) -> ()",
       TORCH_BOX(&prepare_prefill_inputs)},
      {"prepare_pos_seq_lens_cpu",
       "(Tensor idx_mapping, Tensor query_start_loc, Tensor num_computed_tokens, Tensor(a!) pos, "
       "Tensor(b!) seq_lens) -> ()",
       TORCH_BOX(&prepare_pos_seq_lens)},
      {"combine_sampled_and_draft_tokens_cpu",
       "(Tensor(a!) input_ids, Tensor idx_mapping, Tensor last_sampled_tokens, "
       "Tensor query_start_loc, Tensor seq_lens, Tensor prefill_len, Tensor draft_tokens, "
       "Tensor cu_num_logits, int num_logits, int num_new_sampled_tokens) -> Tensor",
       TORCH_BOX(&combine_sampled_and_draft_tokens)},
      {"post_update_cpu",
       "(Tensor idx_mapping, Tensor(a!) num_computed_tokens, Tensor(b!) last_sampled_tokens, "
       "Tensor(c!)? output_bin_counts, Tensor sampled_tokens, Tensor num_sampled, "
       "Tensor num_rejected, Tensor? query_start_loc, Tensor(d!) all_token_ids, "
       "Tensor(e!) total_len) -> ()",
       TORCH_BOX(&post_update)},
      {"get_prompt_logprobs_token_ids_cpu",
       "(int num_tokens, Tensor query_start_loc, Tensor idx_mapping, Tensor num_computed_tokens, "
       "Tensor all_token_ids) -> Tensor",
       TORCH_BOX(&get_prompt_logprobs_token_ids)},
      {"prepare_mrope_positions_cpu",
       "(Tensor(a!) positions, Tensor prefill_positions, Tensor prefill_delta, Tensor idx_mapping, "
       "Tensor query_start_loc, Tensor prefill_lens, Tensor num_computed_tokens) -> ()",
       TORCH_BOX(&prepare_mrope_positions)},
  };
}

}  // namespace lowbit
