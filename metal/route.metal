// Scores a token's experts and picks the best, with one SIMD group for each token.
#include "metal/common.h"
#include "portable/route_params.h"

namespace moe {

// A token's first so many keys are kept in threadgroup memory, and any others computed again.
MOE_CONSTANT int kKeptKeys = 1024;

template <typename T>
struct TokenScores {
  const device T* logits;
  const device uchar* bias;
  threadgroup uint* kept;
  RouteParams p;
  float peak;
  float total;

  MOE_FUNC float score(int expert) const thread {
    const float value = score_of<ShaderMath>(p.score, float(logits[expert]), peak, total);
    return p.rank == Rank::rounded ? float(static_cast<T>(value)) : value;
  }

  MOE_FUNC uint key(int expert) const thread {
    const float value = p.rank == Rank::logit ? float(logits[expert]) : score(expert);
    if (p.bias_type == Element::none) return key_of(value);
    return key_of(value + read_float(bias, p.bias_type, size_t(expert)));
  }

  MOE_FUNC uint at(int expert) const thread {
    return expert < kKeptKeys ? kept[expert] : key(expert);
  }

  MOE_FUNC void prepare(int lane) thread {
    if (p.score == Score::softmax) {
      for (int expert = lane; expert < p.experts; expert += kSimdSize) {
        const float logit = finite_above(float(logits[expert]));
        peak = logit > peak ? logit : peak;
      }
      peak = simd_max(peak);
      for (int expert = lane; expert < p.experts; expert += kSimdSize) {
        total += ShaderMath::exp(finite_above(float(logits[expert])) - peak);
      }
      total = simd_sum(total);
    }
    for (int expert = lane; expert < min(p.experts, int(kKeptKeys)); expert += kSimdSize) {
      kept[expert] = key(expert);
    }
  }
};

template <typename T>
[[kernel]] void route(const device T* logits [[buffer(0)]], const device uchar* bias [[buffer(1)]],
                      const device uchar* expert_scale [[buffer(2)]], device int* ids [[buffer(3)]],
                      device float* weights [[buffer(4)]],
                      const constant RouteParams& params [[buffer(5)]],
                      uint3 group [[threadgroup_position_in_grid]],
                      uint simd [[simdgroup_index_in_threadgroup]],
                      uint lane [[thread_index_in_simdgroup]]) {
  MOE_THREADGROUP_VARIABLE uint all_keys[kRouteSimds * kKeptKeys];
  MOE_THREADGROUP_VARIABLE uint all_ratings[kRouteSimds * kMostGroups];
  MOE_THREADGROUP_VARIABLE uint all_wins[kRouteSimds * kMostGroups];
  threadgroup uint* keys = all_keys + simd * kKeptKeys;
  threadgroup uint* ratings = all_ratings + simd * kMostGroups;
  threadgroup uint* wins = all_wins + simd * kMostGroups;

  const RouteParams p = params;
  const long token = flat_position(group) * kRouteSimds + long(simd);
  if (token >= p.tokens) return;
  ids += token * p.top_k;
  weights += token * p.top_k;
  TokenScores<T> scores{logits + token * p.experts, bias, keys, p, -kLargestFloat, 0.0f};
  scores.prepare(int(lane));

  // Rate the groups, and overrule the losers' keys.
  const int kept = min(p.experts, int(kKeptKeys));
  const int size = p.groups == 0 ? 1 : p.experts / p.groups;
  if (p.groups != 0) {
    simdgroup_barrier(mem_flags::mem_threadgroup);
    for (int g = int(lane); g < p.groups; g += kSimdSize) {
      ratings[g] = group_rating(scores, g * size, size, p.group_best_of);
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    for (int g = int(lane); g < p.groups; g += kSimdSize) wins[g] = uint(group_wins(ratings, g, p));
    simdgroup_barrier(mem_flags::mem_threadgroup);
    for (int expert = int(lane); expert < kept; expert += kSimdSize) {
      if (wins[expert / size] == 0) keys[expert] = losers_key(p);
    }
  }

  // A key and its tag order the experts strictly, so each round takes the best below the last.
  ulong last = ~ulong(0);
  float sum = 0.0f;
  int own_expert = 0;
  for (int j = 0; j < p.top_k; j++) {
    ulong best = 0;
    for (int expert = int(lane); expert < kept; expert += kSimdSize) {
      const ulong ranked = ulong(keys[expert]) << 32 | tag_of(uint(expert), p.ties_to_higher);
      best = ranked < last && ranked > best ? ranked : best;
    }
    for (int expert = kept + int(lane); expert < p.experts; expert += kSimdSize) {
      const bool lost = p.groups != 0 && wins[expert / size] == 0;
      const uint key = lost ? losers_key(p) : scores.key(expert);
      const ulong ranked = ulong(key) << 32 | tag_of(uint(expert), p.ties_to_higher);
      best = ranked < last && ranked > best ? ranked : best;
    }
    const uint key = simd_max(uint(best >> 32));
    const uint tag = simd_max(uint(best >> 32) == key ? uint(best) : 0u);
    last = ulong(key) << 32 | tag;
    if (j % kSimdSize == int(lane)) own_expert = int(tag_of(tag, p.ties_to_higher));

    // Each lane scores the winner that it noted, once all have one.
    const int own_j = j - j % kSimdSize + int(lane);
    if ((j % kSimdSize == kSimdSize - 1 || j == p.top_k - 1) && own_j <= j) {
      const float score = scores.score(own_expert);
      ids[own_j] = own_expert;
      weights[own_j] = score;
      sum += score;
    }
  }

  sum = simd_sum(sum);
  for (int j = int(lane); j < p.top_k; j += kSimdSize) {
    float weight = weight_of(weights[j], sum, p);
    if (p.expert_scale_type != Element::none) {
      weight *= read_float(expert_scale, p.expert_scale_type, size_t(ids[j]));
    }
    weights[j] = weight;
  }
}

}  // namespace moe
