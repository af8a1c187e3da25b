#include "cpu/moe.h"

#include <algorithm>
#include <atomic>
#include <span>
#include <utility>

#include "cpu/linear.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

// Experts run in waves of at most this many routes, which bounds the scratch memory.
constexpr int64_t kWaveRows = 768;
constexpr int64_t kColumnsPerSum = 512, kTokensPerSum = 32;

float* floats(const Rows& rows, int64_t row) { return static_cast<float*>(rows.at(row)); }

// One matrix of one expert, times some of its routes.
struct Product {
  const PackedWeight* weight = nullptr;
  Activations in{};
  Rows out;
  Rows bias;
  int64_t in_offset = 0, out_offset = 0;  // In the wave's memory, which comes after planning.
};

struct Batch {
  std::span<const Route> routes;
  Product gate, up, down;

  bool is_small() const { return routes.size() <= kStreamingTokens; }
};

// Every token, rounded once for all the matrices that read their inputs as `weight` does.
struct Inputs {
  const PackedWeight& weight;
  Activations all;
};

struct Wave {
  std::vector<Batch> batches;
  int64_t rows = 0;
  int64_t bytes = 0;

  int64_t take(int64_t count) { return std::exchange(bytes, bytes + round_up(count, kLineBytes)); }
};

bool read_same_inputs(const PackedWeight& a, const PackedWeight& b) {
  return a.layout.columns == b.layout.columns && a.layout.group_size == b.layout.group_size &&
         a.layout.code == b.layout.code && a.layout.value_bits == b.layout.value_bits &&
         a.layout.has_zeros == b.layout.has_zeros && a.layout.zero == b.layout.zero &&
         a.layout.has_integer_scales() == b.layout.has_integer_scales() &&
         a.layout.header_bytes() == b.layout.header_bytes() &&
         std::memcmp(a.data, b.data, a.layout.header_bytes()) == 0;
}

void add_batch(Wave& wave, const Expert& expert, std::span<const Route> routes, bool quantize) {
  const int64_t rows = routes.size();
  int64_t biases_taken = 0;
  const auto plan = [&](const PackedWeight& weight, const Product* reads_the_same = nullptr) {
    const Layout& layout = weight.layout;
    const bool int8 = quantize && layout.is_integer();
    const int64_t stride = round_up(layout.rows, kPanelRows);
    Product product{&weight, {nullptr, rows, int8}, {nullptr, DType::kF32, stride}, expert.biases};
    if (product.bias.data) product.bias.data = expert.biases.at(0, biases_taken);
    biases_taken += layout.rows;
    product.in_offset = reads_the_same ? reads_the_same->in_offset
                                       : wave.take(Activations::bytes(layout, rows, int8));
    product.out_offset = wave.take(rows * stride * sizeof(float));
    return product;
  };
  const Product gate = expert.gate.data ? plan(expert.gate) : Product{};
  const bool shares_inputs = gate.weight && read_same_inputs(expert.gate, expert.up);
  wave.batches.push_back(
      {routes, gate, plan(expert.up, shares_inputs ? &gate : nullptr), plan(expert.down)});
  wave.rows += rows;
}

std::vector<Wave> plan_waves(const Mixture& mixture) {
  std::vector<Wave> waves(1);
  for (const Expert& expert : mixture.experts) {
    for (std::span<const Route> routes = expert.routes; !routes.empty();) {
      const int64_t count = std::min<int64_t>(routes.size(), kWaveRows);
      if (waves.back().rows + count > kWaveRows) waves.emplace_back();
      add_batch(waves.back(), expert, routes.first(count), mixture.quantize_activations);
      routes = routes.subspan(count);
    }
  }
  return waves;
}

// Runs body(item, task) for count(item) tasks of every item, all in one parallel loop.
template <class Item, class Count, class Body>
void parallel_over(const std::vector<Item>& items, const Count& count, const Body& body) {
  std::vector<int64_t> starts{0};
  for (const Item& item : items) starts.push_back(starts.back() + count(item));
  parallel_for(starts.back(), [&](int64_t task) {
    const int64_t index = std::upper_bound(starts.begin(), starts.end(), task) - starts.begin() - 1;
    body(items[index], task - starts[index]);
  });
}

// Calls done(batch) on the thread that finishes a batch's last task.
template <class Done>
void multiply_all(const Wave& wave, std::initializer_list<Product Batch::*> members,
                  const Done& done) {
  const int threads = ceil_div(thread_count(), std::max<size_t>(1, wave.batches.size()));
  std::vector<std::pair<ProductTasks, size_t>> products;
  std::vector<std::atomic<int64_t>> unfinished(wave.batches.size());
  for (size_t index = 0; index < wave.batches.size(); ++index) {
    for (const auto member : members) {
      const Product& p = wave.batches[index].*member;
      if (!p.weight) continue;
      products.emplace_back(ProductTasks(*p.weight, p.in, p.bias, p.out, threads), index);
      unfinished[index] += products.back().first.count();
    }
  }
  parallel_over(
      products, [](const auto& product) { return product.first.count(); },
      [&](const auto& product, int64_t task) {
        product.first.run(task);
        if (--unfinished[product.second] == 0) done(wave.batches[product.second]);
      });
}

Inputs prepare_inputs(const Mixture& mixture) {
  const PackedWeight& weight = mixture.experts[0].up;
  const bool int8 = mixture.quantize_activations && weight.layout.is_integer();
  thread_local Scratch memory;
  const Activations all{memory.take(Activations::bytes(weight.layout, mixture.tokens, int8)),
                        mixture.tokens, int8};
  parallel_for(mixture.tokens, [&](int64_t token) {
    kernels().prepare(weight, mixture.x.at(token), mixture.x.dtype, all, token);
  });
  return {weight, all};
}

void copy_token(const Layout& layout, const Activations& from, int64_t token, const Activations& to,
                int64_t row) {
  const int64_t bytes = from.int8 ? sizeof(Int8Slab) : sizeof(FloatSlab);
  for (int64_t slab = 0; slab * kSlabColumns < layout.columns; ++slab) {
    std::memcpy(static_cast<char*>(to.slabs) + (slab * to.tokens + row) * bytes,
                static_cast<char*>(from.slabs) + (slab * from.tokens + token) * bytes, bytes);
  }
}

// A matrix that takes every token reads the common inputs where they are.
void gather_inputs(const Mixture& mixture, Wave& wave, const Inputs& inputs) {
  struct Need {
    std::span<const Route> routes;
    const Product& product;
    bool is_common;
  };
  std::vector<Need> needs;
  for (Batch& batch : wave.batches) {
    bool has_all = std::ssize(batch.routes) == mixture.tokens;
    for (int64_t t = 0; has_all && t < mixture.tokens; ++t) has_all = batch.routes[t].token == t;
    for (Product* product : {&batch.up, &batch.gate}) {
      if (!product->weight) continue;
      const bool is_common = read_same_inputs(*product->weight, inputs.weight);
      if (product == &batch.gate && batch.gate.in_offset == batch.up.in_offset) {
        batch.gate.in = batch.up.in;
      } else if (is_common && has_all) {
        product->in = inputs.all;
      } else {
        needs.push_back({batch.routes, *product, is_common});
      }
    }
  }
  parallel_over(
      needs, [](const Need& need) { return need.routes.size(); },
      [&](const Need& need, int64_t row) {
        const int64_t token = need.routes[row].token;
        const Product& p = need.product;
        if (need.is_common) return copy_token(p.weight->layout, inputs.all, token, p.in, row);
        kernels().prepare(*p.weight, mixture.x.at(token), mixture.x.dtype, p.in, row);
      });
}

// A small batch is activated as soon as it is multiplied, so that all of a decode step's experts
// have one barrier between their two halves.
void run_wave(const Mixture& mixture, Wave& wave, char* memory, const Inputs& inputs) {
  for (Batch& batch : wave.batches) {
    for (Product* product : {&batch.gate, &batch.up, &batch.down}) {
      product->in.slabs = memory + product->in_offset;
      product->out.data = memory + product->out_offset;
    }
  }
  gather_inputs(mixture, wave, inputs);
  const auto activate = [&](const Batch& batch, int64_t row) {
    float* up = floats(batch.up.out, row);
    const float* gate = batch.gate.weight ? floats(batch.gate.out, row) : nullptr;
    kernels().activate(mixture.nonlinearity, gate, batch.up.weight->layout.rows, up);
    kernels().prepare(*batch.down.weight, up, DType::kF32, batch.down.in, row);
  };
  multiply_all(wave, {&Batch::gate, &Batch::up}, [&](const Batch& batch) {
    for (size_t row = 0; batch.is_small() && row < batch.routes.size(); ++row) activate(batch, row);
  });
  parallel_over(
      wave.batches, [](const Batch& batch) { return batch.is_small() ? 0 : batch.routes.size(); },
      activate);
  multiply_all(wave, {&Batch::down}, [](const Batch&) {});
}

// The first wave starts the sums, and the last one writes them out.
void add_wave(const Mixture& mixture, const Wave& wave, const Rows& sums, bool is_first,
              bool is_last) {
  const int64_t pieces = ceil_div(mixture.hidden, kColumnsPerSum);
  parallel_for(pieces * ceil_div(mixture.tokens, kTokensPerSum), [&](int64_t task) {
    const int64_t column = task % pieces * kColumnsPerSum, first = task / pieces * kTokensPerSum;
    const int64_t count = std::min(kColumnsPerSum, mixture.hidden - column);
    const int64_t end = std::min(mixture.tokens, first + kTokensPerSum);
    for (int64_t t = first; is_first && t < end; ++t)
      std::fill_n(floats(sums, t) + column, count, 0.0f);
    for (const Batch& batch : wave.batches) {
      auto route = std::ranges::lower_bound(batch.routes, first, {}, &Route::token);
      for (; route != batch.routes.end() && route->token < end; ++route) {
        const float* result = floats(batch.down.out, route - batch.routes.begin()) + column;
        float *sum = floats(sums, route->token) + column, weight = route->weight;
        for (int64_t i = 0; i < count; ++i) sum[i] += weight * result[i];
      }
    }
    for (int64_t t = first; is_last && t < end; ++t) {
      kernels().from_float(floats(sums, t) + column, count, mixture.out.dtype,
                           mixture.out.at(t, column));
    }
  });
}

}  // namespace

void mix_experts(const Mixture& mixture) {
  std::vector<Wave> waves = plan_waves(mixture);
  const int64_t stride = round_up(mixture.hidden, kPanelRows);
  const int64_t sum_bytes = mixture.tokens * stride * sizeof(float);
  const int64_t wave_bytes = std::ranges::max_element(waves, {}, &Wave::bytes)->bytes;
  char* memory = static_cast<char*>(scratch(sum_bytes + wave_bytes));
  const Rows sums{memory, DType::kF32, stride};
  if (mixture.experts.empty()) return add_wave(mixture, waves[0], sums, true, true);
  const Inputs inputs = prepare_inputs(mixture);
  for (Wave& wave : waves) {
    run_wave(mixture, wave, memory + sum_bytes, inputs);
    add_wave(mixture, wave, sums, &wave == &waves.front(), &wave == &waves.back());
  }
}

}  // namespace lowbit
