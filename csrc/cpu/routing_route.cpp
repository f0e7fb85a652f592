#include <algorithm>
#include <cmath>
#include <vector>

#include "csrc/cpu/kernel/elements.h"
#include "csrc/cpu/routing.h"
#include "csrc/cpu/routing_ranges.h"

namespace moe::cpu {
namespace {

struct HostMath {
  static float exp(float value) { return std::exp(value); }
  static float log(float value) { return std::log(value); }
  static float sqrt(float value) { return std::sqrt(value); }
  static float divide(float top, float bottom) { return top / bottom; }
};

class TokenRouter {
 public:
  TokenRouter(const RouteParams& p, const Router& router)
      : p(p),
        router(router),
        logits(widened(nullptr, Element::none, 0.0f)),
        scores(logits),
        rounded(logits),
        bias(widened(router.bias, p.bias_type, 0.0f)),
        expert_scale(widened(router.expert_scale, p.expert_scale_type, 1.0f)),
        keys(p.experts),
        best(p.experts) {}

  void route(int64_t token) {
    widen(logits.data(), router.logits, router.type, token * p.experts, p.experts);
    score();
    const float* values = p.rank == Rank::logit ? logits.data() : scores.data();
    for (int e = 0; e < p.experts; e++) keys[e] = key_of(values[e] + bias[e]);
    if (p.groups != 0) overrule_losers();
    select();

    int* ids = router.ids + token * p.top_k;
    float sum = 0.0f;
    for (int j = 0; j < p.top_k; j++) {
      ids[j] = int(tag_of(uint32_t(best[j]), p.ties_to_higher));
      sum += scores[ids[j]];
    }
    for (int j = 0; j < p.top_k; j++) {
      router.weights[token * p.top_k + j] =
          weight_of(scores[ids[j]], sum, p) * expert_scale[ids[j]];
    }
  }

 private:
  std::vector<float> widened(const void* array, Element type, float absent) const {
    std::vector<float> values(round_up(p.experts, kLanes), absent);
    if (type != Element::none) widen(values.data(), array, type, 0, p.experts);
    return values;
  }

  void score() {
    if (p.score == Score::softmax) {
      // score_of, with each exponential taken once.
      float peak = -kLargestFloat;
      for (int e = 0; e < p.experts; e++) peak = std::max(peak, finite_above(logits[e]));
      double total = 0;
      for (int e = 0; e < p.experts; e++)
        total += scores[e] = std::exp(finite_above(logits[e]) - peak);
      const float divisor = total == 0 ? 1.0f : float(total);
      for (int e = 0; e < p.experts; e++) scores[e] /= divisor;
    } else {
      for (int e = 0; e < p.experts; e++) scores[e] = score_of<HostMath>(p.score, logits[e], 0, 0);
    }
    if (p.rank != Rank::rounded) return;
    narrow(rounded.data(), router.type, 0, scores.data(), p.experts);
    widen(scores.data(), rounded.data(), router.type, 0, p.experts);
  }

  void overrule_losers() {
    const int size = p.experts / p.groups;
    uint32_t ratings[kMostGroups];
    for (int g = 0; g < p.groups; g++)
      ratings[g] = group_rating(keys, g * size, size, p.group_best_of);
    for (int g = 0; g < p.groups; g++) {
      if (!group_wins(ratings, g, p)) std::fill_n(keys.begin() + g * size, size, losers_key(p));
    }
  }

  // Leaves the best keys, each above its tag, in descending order.
  void select() {
    // The least of k disjoint sets' maxima is a floor for the k-th best, which few keys pass.
    const int size = p.experts / p.top_k;
    uint32_t floor = UINT32_MAX;
    for (int j = 0; j < p.top_k; j++) {
      uint32_t most = 0;
      for (int e = j * size; e < (j + 1) * size; e++) most = std::max(most, keys[e]);
      floor = std::min(floor, most);
    }
    int count = 0;
    for (int e = 0; e < p.experts; e++) {
      best[count] = uint64_t(keys[e]) << 32 | tag_of(e, p.ties_to_higher);
      count += keys[e] >= floor;
    }
    // Rounds of a maximum have no branch to mispredict.
    for (int j = 0; j < p.top_k; j++) {
      uint64_t most = best[j];
      for (int i = j + 1; i < count; i++) {
        const uint64_t other = best[i];
        best[i] = other < most ? other : most;
        most = other < most ? most : other;
      }
      best[j] = most;
    }
  }

  const RouteParams p;
  const Router router;
  std::vector<float> logits, scores, rounded, bias, expert_scale;
  std::vector<uint32_t> keys;
  std::vector<uint64_t> best;
};

}  // namespace

void route(const RouteParams& p, const Router& router) {
  // An exponential takes about as long as copying this much.
  constexpr int kBytesPerScore = 64;
  for_ranges(p.tokens, int64_t(p.experts) * kBytesPerScore, [&](int first, int last) {
    TokenRouter own(p, router);
    for (int token = first; token < last; token++) own.route(token);
  });
}

}  // namespace moe::cpu
