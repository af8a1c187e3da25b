#include "cpu/moe.h"

#include <algorithm>
#include <span>
#include <utility>

#include "cpu/linear.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

// Experts run in waves of at most this many routes, which bounds the scratch memory.
constexpr int64_t kWaveRows = 4 * kBlockTokens;
constexpr int64_t kColumnsPerSum = 512;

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

void multiply_all(const Wave& wave, std::initializer_list<Product Batch::*> members) {
  const int threads = ceil_div(thread_count(), std::max<size_t>(1, wave.batches.size()));
  std::vector<ProductTasks> products;
  for (const Batch& batch : wave.batches) {
    for (const auto member : members) {
      const Product& p = batch.*member;
      if (p.weight) products.emplace_back(*p.weight, p.in, p.bias, p.out, threads);
    }
  }
  parallel_over(
      products, [](const ProductTasks& tasks) { return tasks.count(); },
      [](const ProductTasks& tasks, int64_t task) { tasks.run(task); });
}

void run_wave(const Mixture& mixture, Wave& wave, char* memory, const Rows& sums) {
  for (Batch& batch : wave.batches) {
    for (Product* product : {&batch.gate, &batch.up, &batch.down}) {
      product->in.slabs = memory + product->in_offset;
      product->out.data = memory + product->out_offset;
    }
  }
  const auto rows_of = [](const Batch& batch) { return batch.routes.size(); };
  parallel_over(wave.batches, rows_of, [&](const Batch& batch, int64_t row) {
    const void* x = mixture.x.at(batch.routes[row].token);
    kernels().prepare(*batch.up.weight, x, mixture.x.dtype, batch.up.in, row);
    if (batch.gate.weight && batch.gate.in.slabs != batch.up.in.slabs) {
      kernels().prepare(*batch.gate.weight, x, mixture.x.dtype, batch.gate.in, row);
    }
  });
  multiply_all(wave, {&Batch::gate, &Batch::up});
  parallel_over(wave.batches, rows_of, [&](const Batch& batch, int64_t row) {
    float* up = floats(batch.up.out, row);
    const float* gate = batch.gate.weight ? floats(batch.gate.out, row) : nullptr;
    kernels().activate(mixture.nonlinearity, gate, batch.up.weight->layout.rows, up);
    kernels().prepare(*batch.down.weight, up, DType::kF32, batch.down.in, row);
  });
  multiply_all(wave, {&Batch::down});
  parallel_for(ceil_div(mixture.hidden, kColumnsPerSum), [&](int64_t task) {
    const int64_t first = task * kColumnsPerSum;
    const int64_t end = std::min(mixture.hidden, first + kColumnsPerSum);
    for (const Batch& batch : wave.batches) {
      for (size_t row = 0; row < batch.routes.size(); ++row) {
        const auto [token, weight] = batch.routes[row];
        const float* result = floats(batch.down.out, row);
        float* sum = floats(sums, token);
        for (int64_t i = first; i < end; ++i) sum[i] += weight * result[i];
      }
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
  parallel_for(mixture.tokens,
               [&](int64_t t) { std::fill_n(floats(sums, t), mixture.hidden, 0.0f); });
  for (Wave& wave : waves) run_wave(mixture, wave, memory + sum_bytes, sums);
  parallel_for(mixture.tokens, [&](int64_t t) {
    kernels().from_float(floats(sums, t), mixture.hidden, mixture.out.dtype, mixture.out.at(t));
  });
}

}  // namespace lowbit
