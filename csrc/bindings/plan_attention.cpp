// The instructions of a plan in which tokens meet. They are declared as in plan_instructions.cpp.
#include "bindings/latent.h"
#include "bindings/plan_builder.h"
#include "bindings/recurrence.h"
#include "cpu/encoder_attention.h"

namespace lowbit {
namespace {

using enum Pace;

PagedCache cache_of(const Arguments& given) {
  return as_cache(given.tensor("cache"), given.get("key_size"), given.get("value_size"));
}

void add_cache_write(Plan& plan, const Arguments& given) {
  const PagedCache cache = cache_of(given);
  const int group = given.group_of(cache);
  const Place keys = given.place("keys", cache.heads * cache.key_size);
  const Place values = given.place("values", cache.heads * cache.value_stride());
  plan.add([=](PlanBatch& batch, const Frame& frame, int64_t token) {
    write_cache({{frame[keys]}, cache.key_size}, {{frame[values]}, cache.value_stride()},
                batch.groups[group].slots + token, 1, cache);
  });
}
const Declaration kCacheWrite("cache_write", add_cache_write,
                              {.reads = {"keys", "values"},
                               .pace = kByToken,
                               .needs_every_token = true});

// Tokens meet only in the cache, so this needs none but those that are wanted.
void add_attention(Plan& plan, const Arguments& given) {
  const PagedCache cache = cache_of(given);
  const int group = given.group_of(cache);
  const Attention settings =
      attention_settings(cache, given.get("heads"), given.get<double>("scale"), given.get("window"),
                         given.get<double>("soft_cap"), given.optional_tensor("alibi_slopes"),
                         given.optional_tensor("sinks"));
  const Place query = given.place("query", settings.heads * cache.key_size);
  const Place out = given.place("out", settings.heads * cache.value_size);
  const bool sees_images = given.get<bool>("sees_images");
  plan.add([=](PlanBatch& batch) {
    Attention attention = settings;
    if (sees_images) attention.last_visible = batch.groups[group].last_visible;
    attention.query = {batch.kept(query), cache.key_size};
    attention.out = {batch.kept(out), cache.value_size};
    attention.sequences = batch.groups[group].sequences;
    attend(attention);
  });
}
const Declaration kAttention("attention", add_attention, {.reads = {"query"}, .writes = {"out"}});

void add_encoder_attention(Plan& plan, const Arguments& given) {
  const PagedCache cache =
      passing_cache(given.get("key_heads"), given.get("key_size"), given.get("value_size"));
  const int group = given.group_without_cache();
  const Attention settings = with_distance_biases(
      attention_settings(cache, given.get("heads"), given.get<double>("scale"), given.get("window"),
                         given.get<double>("soft_cap"), {}, {}),
      given.optional_tensor("distance_biases"));
  const Place query = given.place("query", settings.heads * cache.key_size);
  const Place keys = given.place("keys", cache.heads * cache.key_size);
  const Place values = given.place("values", cache.heads * cache.value_size);
  const Place out = given.place("out", settings.heads * cache.value_size);
  plan.add([=](PlanBatch& batch) {
    Attention attention = settings;
    attention.query = {batch.kept(query), cache.key_size};
    attention.out = {batch.kept(out), cache.value_size};
    attend_to_all(attention, {batch.kept(keys), cache.key_size},
                  {batch.kept(values), cache.value_size}, batch.groups[group].starts);
  });
}
const Declaration kEncoderAttention("encoder_attention", add_encoder_attention,
                                    {.reads = {"query", "keys", "values"},
                                     .writes = {"out"},
                                     .needs_every_token = true});

void add_recurrence(Plan& plan, const Arguments& given) {
  const Recurrence settings = recurrence_settings(
      given.tensor("states"), given.get<std::string>("rule"), given.tensor("weights"),
      given.get("groups"), given.get("heads"), given.get("rows"), given.get("columns"));
  const Drafts drafts =
      as_drafts(settings, given.optional_tensor("drafts"), given.optional_tensor("saved"));
  const int group = given.group_of(states_as_cache(given.tensor("states")));
  const Place inputs = given.place("inputs", settings.input_size());
  const Place gates =
      settings.is_convolution() ? inputs : given.place("gates", settings.counts().gates);
  const Place out = given.place("out", settings.out_size());
  plan.add([=](PlanBatch& batch) {
    Recurrence layer = settings;
    layer.inputs = batch.kept(inputs);
    layer.gates = batch.kept(gates);
    layer.out = batch.kept(out);
    layer.sequences = batch.groups[group].sequences;
    run_recurrence(layer, drafts);
  });
}
const Declaration kRecurrence("recurrence", add_recurrence,
                              {.reads = {"inputs", "gates"},
                               .writes = {"out"},
                               .needs_every_token = true});

void add_latent_attention(Plan& plan, const Arguments& given) {
  const LatentAttention settings =
      latent_settings(given.tensor("cache"), given.stack("key"), given.stack("value"),
                      given.get<bool>("keys_are_turned"), given.get<double>("scale"),
                      given.get("window"), given.get<bool>("quantize_activations"),
                      given.optional_tensor("adapter_a"), given.optional_tensor("adapter_b"));
  const int group = given.group_of(settings.attention.cache), heads = settings.attention.heads;
  const int query_size = settings.key_size + settings.rotated_size();
  const Place query = given.place("query", heads * query_size);
  const Place out = given.place("out", heads * settings.value_size);
  const int most_chosen = given.get<int>("most_chosen");
  const auto chosen = given.optional_place("chosen", most_chosen);
  const auto slots = given.optional_place("adapter_slots", 1);
  const OptionalTensor expanded = given.optional_tensor("expanded");
  plan.add([=](PlanBatch& batch) {
    LatentAttention layer = settings;
    layer.attention.query = {batch.kept(query), query_size};
    layer.attention.out = {batch.kept(out), layer.value_size};
    layer.attention.sequences = batch.groups[group].sequences;
    layer.expanded = as_expanded(expanded, layer.attention.sequences);
    if (chosen) layer.chosen = batch.kept(*chosen), layer.most_chosen = most_chosen;
    std::vector<int64_t> numbers(slots ? batch.tokens : 0);
    for (size_t token = 0; token < numbers.size(); ++token) {
      const float number = load<float>(batch.kept(*slots).at(token));
      numbers[token] = number < 0 ? -1 : batch.as_index(number, kMaxSize);
    }
    set_slots(layer, std::move(numbers));
    attend_to_latents(layer);
  });
}
const Declaration kLatentAttention("latent_attention", add_latent_attention,
                                   {.reads = {"query", "chosen", "adapter_slots"},
                                    .writes = {"out"}});

void add_choose_keys(Plan& plan, const Arguments& given) {
  const Indexer settings =
      indexer_settings(given.tensor("cache"), given.get("heads"), given.get("most_chosen"));
  const int group = given.group_of(settings.cache);
  const Place query = given.place("query", settings.heads * settings.cache.key_size);
  const Place weights = given.place("weights", settings.heads);
  const Place chosen = given.place("chosen", settings.most_chosen);
  plan.add([=](PlanBatch& batch) {
    Indexer indexer = settings;
    indexer.query = {batch.kept(query), settings.cache.key_size};
    indexer.weights = batch.kept(weights);
    indexer.sequences = batch.groups[group].sequences;
    indexer.chosen = batch.kept(chosen);
    choose_keys(indexer);
  });
}
const Declaration kChooseKeys("choose_keys", add_choose_keys,
                              {.reads = {"query", "weights"}, .writes = {"chosen"}});

}  // namespace
}  // namespace lowbit
