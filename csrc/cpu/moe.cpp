#include "cpu/moe.h"

#include <algorithm>
#include <span>

#include "cpu/linear.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

// Experts run in waves of at most this many routes, which bounds the scratch memory.
constexpr int64_t kWaveRows = 4 * kBlockTokens;
constexpr int64_t kColumnsPerSum = 512;

// Hands out scratch memory. Without a base, it only counts.
class Arena {
 public:
  explicit Arena(void* base) : base_(static_cast<char*>(base)) {}

  void* take(int64_t bytes) {
    void* taken = base_ ? base_ + used_ : nullptr;
    used_ += round_up(bytes, kLineBytes);
    return taken;
  }

  Rows take_floats(int64_t rows, int64_t columns) {
    const int64_t stride = round_up(columns, kPanelRows);
    return {take(rows * stride * sizeof(float)), DType::kF32, stride};
  }

  int64_t used() const { return used_; }

 private:
  char* base_;
  int64_t used_ = 0;
};

float* floats(const Rows& rows, int64_t row) { return static_cast<float*>(rows.at(row)); }

// One matrix of one expert, times some of its routes.
struct Product {
  const PackedWeight* weight = nullptr;
  Activations in{};
  Rows out;
  Rows bias;
};

struct Batch {
  std::span<const Route> routes;
  Product gate, up, down;
};

using Wave = std::vector<Batch>;

bool read_same_inputs(const PackedWeight& a, const PackedWeight& b) {
  return a.layout.columns == b.layout.columns && a.layout.group_size == b.layout.group_size &&
         a.layout.code == b.layout.code && a.layout.value_bits == b.layout.value_bits &&
         a.layout.has_zeros == b.layout.has_zeros && a.layout.zero == b.layout.zero &&
         a.layout.header_bytes() == b.layout.header_bytes() &&
         std::memcmp(a.data, b.data, a.layout.header_bytes()) == 0;
}

Batch plan_batch(const Expert& expert, std::span<const Route> routes, bool quantize, Arena& arena) {
  const int64_t rows = routes.size();
  int64_t biases_taken = 0;
  const auto plan = [&](const PackedWeight& weight, const Product* reads_the_same = nullptr) {
    const Layout& layout = weight.layout;
    const bool int8 = quantize && layout.is_integer();
    const Activations in =
        reads_the_same
            ? reads_the_same->in
            : Activations{arena.take(Activations::bytes(layout, rows, int8)), rows, int8};
    const Rows& all = expert.biases;
    const Rows bias = all.data ? Rows{all.at(0, biases_taken), all.dtype} : Rows{};
    biases_taken += layout.rows;
    return Product{&weight, in, arena.take_floats(rows, layout.rows), bias};
  };
  const Product gate = expert.gate.data ? plan(expert.gate) : Product{};
  const bool shares_inputs = gate.weight && read_same_inputs(expert.gate, expert.up);
  return {routes, gate, plan(expert.up, shares_inputs ? &gate : nullptr), plan(expert.down)};
}

// Calls visit(wave, scratch bytes) for each wave. All of them reuse what is left of `arena`.
template <class Visit>
void for_each_wave(const Mixture& mixture, const Arena& arena, const Visit& visit) {
  Wave wave;
  Arena left = arena;
  int64_t rows = 0;
  for (const Expert& expert : mixture.experts) {
    for (std::span<const Route> routes = expert.routes; !routes.empty();) {
      const int64_t count = std::min<int64_t>(routes.size(), kWaveRows);
      if (rows + count > kWaveRows) {
        visit(wave, left.used());
        wave.clear();
        left = arena;
        rows = 0;
      }
      wave.push_back(plan_batch(expert, routes.first(count), mixture.quantize_activations, left));
      routes = routes.subspan(count);
      rows += count;
    }
  }
  visit(wave, left.used());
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
  std::vector<Product> products;
  for (const Batch& batch : wave) {
    for (const auto member : members) {
      if ((batch.*member).weight) products.push_back(batch.*member);
    }
  }
  parallel_over(
      products, [](const Product& p) { return product_tasks(p.weight->layout, p.in.tokens); },
      [](const Product& p, int64_t task) {
        run_product_task(*p.weight, p.in, p.bias, p.out, task);
      });
}

void run_wave(const Mixture& mixture, const Wave& wave, const Rows& sums) {
  const auto rows_of = [](const Batch& batch) { return batch.routes.size(); };
  parallel_over(wave, rows_of, [&](const Batch& batch, int64_t row) {
    const void* x = mixture.x.at(batch.routes[row].token);
    kernels().prepare(*batch.up.weight, x, mixture.x.dtype, batch.up.in, row);
    if (batch.gate.weight && batch.gate.in.slabs != batch.up.in.slabs) {
      kernels().prepare(*batch.gate.weight, x, mixture.x.dtype, batch.gate.in, row);
    }
  });
  multiply_all(wave, {&Batch::gate, &Batch::up});
  parallel_over(wave, rows_of, [&](const Batch& batch, int64_t row) {
    float* up = floats(batch.up.out, row);
    const float* gate = batch.gate.weight ? floats(batch.gate.out, row) : nullptr;
    kernels().activate(mixture.nonlinearity, gate, batch.up.weight->layout.rows, up);
    kernels().prepare(*batch.down.weight, up, DType::kF32, batch.down.in, row);
  });
  multiply_all(wave, {&Batch::down});
  parallel_for(ceil_div(mixture.hidden, kColumnsPerSum), [&](int64_t task) {
    const int64_t first = task * kColumnsPerSum;
    const int64_t end = std::min(mixture.hidden, first + kColumnsPerSum);
    for (const Batch& batch : wave) {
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

int64_t mixture_scratch_bytes(const Mixture& mixture) {
  Arena arena(nullptr);
  arena.take_floats(mixture.tokens, mixture.hidden);
  int64_t most = 0;
  for_each_wave(mixture, arena, [&](const Wave&, int64_t bytes) { most = std::max(most, bytes); });
  return most;
}

void mix_experts(const Mixture& mixture, void* scratch) {
  Arena arena(scratch);
  const Rows sums = arena.take_floats(mixture.tokens, mixture.hidden);
  parallel_for(mixture.tokens,
               [&](int64_t t) { std::fill_n(floats(sums, t), mixture.hidden, 0.0f); });
  for_each_wave(mixture, arena, [&](const Wave& wave, int64_t) { run_wave(mixture, wave, sums); });
  parallel_for(mixture.tokens, [&](int64_t t) {
    kernels().from_float(floats(sums, t), mixture.hidden, mixture.out.dtype, mixture.out.at(t));
  });
}

}  // namespace lowbit
