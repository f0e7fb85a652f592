// The router's formulas, and what it learns at run time.
#pragma once

#include "portable/minifloat.h"

namespace moe {

enum class Score : int { softmax, sigmoid, sqrt_softplus };

// What the selection bias is added to. `rounded` is the score in the logits' own type.
enum class Rank : int { score, rounded, logit };

MOE_CONSTANT int kRouteSimds = 4;
MOE_CONSTANT int kMostGroups = 256;

struct RouteParams {
  int tokens;
  int experts;
  int top_k;
  Score score;
  Rank rank;
  int ties_to_higher;
  int groups;  // 0 where groups decide nothing.
  int top_groups;
  int group_best_of;  // A group is rated by the sum of its best 1 or 2.
  int group_ties_to_higher;
  int losers_score_zero;  // Whether a losing group's experts still compete, with the value 0.
  int normalize;
  float scale;
  Element bias_type;
  Element expert_scale_type;
};

MOE_CONSTANT float kLargestFloat = 3.402823466e38f;

// Unsigned keys that order as the values do. NaN ties with -infinity, and 0 is below every key.
MOE_FUNC uint32_t key_of(float value) {
  const uint32_t bits = bits_of(value);
  if ((bits & 0x7FFFFFFFu) > 0x7F800000u) return 0x007FFFFFu;
  return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

MOE_FUNC float value_of(uint32_t key) {
  return float_from_bits(key >= 0x80000000u ? key & 0x7FFFFFFFu : ~key);
}

// Of two equal keys, the one with the greater tag wins. Applied to a tag, this gives the index.
MOE_FUNC uint32_t tag_of(uint32_t index, int ties_to_higher) {
  return ties_to_higher != 0 ? index : index ^ 0x7FFFFFFFu;
}

// An infinite logit then takes the whole softmax, where infinity less infinity would be NaN.
MOE_FUNC float finite_above(float logit) { return logit > kLargestFloat ? kLargestFloat : logit; }

// The softmax needs the row's largest logit, and its sum of exp(logit - peak).
template <typename Math>
MOE_FUNC float score_of(Score kind, float logit, float peak, float total) {
  if (kind == Score::softmax) {
    return total == 0.0f ? 0.0f : Math::divide(Math::exp(finite_above(logit) - peak), total);
  }
  if (kind == Score::sigmoid) return Math::divide(1.0f, 1.0f + Math::exp(-logit));
  // log(1 + small), corrected for the rounding of the sum.
  const float small = Math::exp(logit > 0.0f ? -logit : logit);
  const float sum = 1.0f + small;
  const float tail = sum == 1.0f ? small : Math::log(sum) * Math::divide(small, sum - 1.0f);
  return Math::sqrt((logit > 0.0f ? logit : 0.0f) + tail);
}

// The sum of the best one or two of `size` values from `keys.at(first)` on.
template <typename Keys>
MOE_FUNC uint32_t group_rating(const MOE_THREAD Keys& keys, int first, int size, int best_of) {
  uint32_t best = 0;
  uint32_t second = 0;
  for (int expert = first; expert < first + size; expert++) {
    const uint32_t key = keys.at(expert);
    const uint32_t lesser = key < best ? key : best;
    second = lesser > second ? lesser : second;
    best = key > best ? key : best;
  }
  return best_of == 1 || size == 1 ? best : key_of(value_of(best) + value_of(second));
}

// `Ratings` is a pointer, in whichever address space.
template <typename Ratings>
MOE_FUNC bool group_wins(Ratings ratings, int group, RouteParams p) {
  int ahead = 0;
  for (int other = 0; other < p.groups; other++) {
    const bool wins_tie = p.group_ties_to_higher != 0 ? other > group : other < group;
    ahead += int(ratings[other] > ratings[group] || (ratings[other] == ratings[group] && wins_tie));
  }
  return ahead < p.top_groups;
}

MOE_FUNC uint32_t losers_key(RouteParams p) { return p.losers_score_zero != 0 ? key_of(0.0f) : 0u; }

// `sum` is that of the token's chosen scores.
MOE_FUNC float weight_of(float score, float sum, RouteParams p) {
  if (p.normalize == 0) return score * p.scale;
  return sum == 0.0f ? 0.0f : score / sum * p.scale;
}

}  // namespace moe
