// Compares random matmuls on every instruction set with a scalar float64 reference. Each array is
// a heap block of its exact size, so that AddressSanitizer sees any access beside it.
// Usage: check_matmul CASES
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "csrc/cpu/matmul.h"

namespace {

using namespace moe;

std::mt19937 generator;

int below(int bound) { return int(generator() % bound); }
bool one_in(int odds) { return below(odds) == 0; }
float signed_unit() { return float(below(1 << 24)) / (1 << 23) - 1; }

template <typename T>
T any_of(std::initializer_list<T> choices) {
  return choices.begin()[below(int(choices.size()))];
}

Element any_float() { return any_of({Element::float16, Element::bfloat16, Element::float32}); }

double epsilon(Element type) {
  return type == Element::float32 ? 0x1p-23 : type == Element::float16 ? 0x1p-10 : 0x1p-7;
}

struct Array {
  Element type = Element::none;
  std::vector<uint8_t> bytes;

  Array() = default;

  // Random values of about the size of `magnitude`, which is a power of two.
  Array(Element element, size_t count, float magnitude) : type(element), bytes(count * width()) {
    for (size_t i = 0; i < count; ++i) set(i, magnitude * signed_unit());
  }

  size_t width() const {
    return type == Element::float32 ? 4 : type == Element::e8m0 || type == Element::e4m3 ? 1 : 2;
  }

  // Stores something near `value`; the reference reads back what that was.
  void set(size_t index, float value) {
    uint32_t bits = bits_of(value);
    const int exponent = int(bits >> 23 & 0xFF) - 127;
    if (type == Element::bfloat16) bits >>= 16;
    if (type == Element::e8m0) bits = exponent + 127;
    if (type == Element::e4m3) bits = std::clamp(exponent + 7, 0, 15) << 3 | (bits >> 20 & 7);
    if (type == Element::float16) {
      bits = (bits >> 16 & 0x8000) | std::clamp(exponent + 15, 0, 31) << 10 | (bits >> 13 & 0x3FF);
    }
    std::memcpy(&bytes[index * width()], &bits, width());
  }

  double operator[](size_t index) const {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[index * width()], width());
    if (type == Element::e8m0) return from_e8m0(bits);
    if (type == Element::e4m3) return from_e4m3(bits);
    if (type != Element::float16) return float_from_bits(bits << (32 - 8 * width()));
    if ((bits & 0x7C00) != 0x7C00) return from_minifloat<5, 10>(bits);
    return bits & 0x3FF ? NAN : bits & 0x8000 ? -INFINITY : INFINITY;
  }
};

Format any_format() {
  const Mode& mode = kModes[one_in(3) ? 0 : below(std::size(kModes))];
  Format format = mode.format;
  const auto any_size = [](const auto& sizes, int own) {
    const int count = int(std::find(std::begin(sizes), std::end(sizes), 0) - std::begin(sizes));
    return count == 0 || one_in(4) ? own : sizes[below(count)];
  };
  format.bits = any_size(mode.widths, format.bits);
  format.group =
      format.layout == Layout::blocks ? 16 << below(7) : any_size(mode.groups, format.group);
  if (format.scale == Element::none && format.layout != Layout::plain) format.scale = any_float();
  return format;
}

bool is_block_scaled(const Format& format) { return format.layout == Layout::blocks; }

int length_step(const Format& format) {
  return format.layout == Layout::groups ? format.group : 16;
}

Element plain_type(const Format& format) {
  if (format.layout != Layout::plain) return Element::none;
  if (format.codes == "half"_codes) return Element::float16;
  return format.bits == 16 ? Element::bfloat16 : Element::float32;
}

double largest_magnitude(const double* values, int count) {
  double largest = 0;
  for (int i = 0; i < count; ++i) largest = std::max(largest, std::abs(values[i]));
  return largest;
}

// A value, and how far from it a correct result may lie.
struct Bounded {
  double value = 0, error = 0;
};

struct Weights {
  Format format;
  int w_rows, length, columns;
  MatrixParams params{};
  std::vector<uint8_t> codes;
  Array values, scales, biases, bias, global_scale;

  Weights(Format f, int experts, int K, int n, bool transpose)
      : format(f),
        w_rows(transpose ? n : K),
        length(transpose ? K : n),
        columns(n),
        params{.expert_rows = w_rows * any_of({1, 1, 2}),
               .row_step = 1,
               .bias_expert_stride = n,
               .bias_stride = 1} {
    // The halves of a joined matrix: one after the other, or row by row.
    if (params.expert_rows > w_rows) params.row_step = any_of({1, 2});
    const size_t rows_in_all =
        w_rows == 0 ? 0
                    : size_t(experts - 1) * params.expert_rows + (w_rows - 1) * params.row_step + 1;
    codes.resize(rows_in_all * length * f.bits / 8);
    for (uint8_t& byte : codes) {
      byte = uint8_t(generator());
      if (f.codes == "e4m3"_codes && (byte & 0x7F) == 0x7F) byte = 0;
    }
    if (f.layout == Layout::plain) {
      values = Array(plain_type(f), rows_in_all * length, 0.25f);
      codes = values.bytes;
    }
    params.rows_per_scale = is_block_scaled(f) ? any_of({1, 2, 16, 128}) : 1;
    const int groups = (length + f.group - 1) / f.group;
    const int scale_rows = (w_rows + params.rows_per_scale - 1) / params.rows_per_scale;
    const bool by_group = is_block_scaled(f) && one_in(2);
    params.expert_stride = groups * scale_rows;
    params.row_stride = by_group ? 1 : groups;
    params.group_stride = by_group ? scale_rows : 1;
    const size_t count = f.layout == Layout::plain ? 0 : size_t(experts) * params.expert_stride;
    if (count > 0) scales = Array(f.scale, count, 0.25f / float(1 << f.bits));
    if (f.has_biases) biases = Array(f.scale, count, 0.125f);
    if (one_in(3)) bias = Array(any_float(), size_t(experts) * columns, 1);
    if (f.scale == Element::e4m3 && one_in(2))
      global_scale = Array(Element::float32, experts, 4096);
    params.bias_type = bias.type;
    params.column_scale = global_scale.bytes.empty() ? ColumnScale::none : ColumnScale::per_expert;

    // NaN must reach the results that use it, and no others.
    if (count > 0 && one_in(4)) scales.set(below(int(count)), NAN);
    if (count > 0 && f.has_biases && one_in(4)) biases.set(below(int(count)), NAN);
    if (count > 0 && f.codes == "e4m3"_codes && one_in(4)) codes[below(int(codes.size()))] |= 0x7F;
  }

  cpu::Matrix matrix() const {
    return {format,
            codes.data(),
            scales.bytes.data(),
            biases.bytes.data(),
            bias.bytes.data(),
            reinterpret_cast<const float*>(global_scale.bytes.data())};
  }

  // A weight may be rounded to bfloat16, and its two terms are summed in float32.
  Bounded weight(int expert, int w_row, int position, bool rounded) const {
    const size_t index =
        (size_t(expert) * params.expert_rows + w_row * params.row_step) * length + position;
    const double rounding = rounded ? epsilon(Element::bfloat16) / 2 : 0;
    if (format.layout == Layout::plain)
      return {values[index], (rounding + 0x1p-20) * std::abs(values[index])};
    const size_t bit = index * format.bits;
    uint32_t code = codes[bit / 8] | codes[(bit + format.bits - 1) / 8] << 8;
    code = code >> bit % 8 & ((1 << format.bits) - 1);
    const size_t at = size_t(expert) * params.expert_stride +
                      w_row / params.rows_per_scale * params.row_stride +
                      position / format.group * params.group_stride;
    const bool integer = format.has_biases;
    const double value = integer                        ? code
                         : format.codes == "e2m1"_codes ? from_e2m1(code)
                                                        : from_e4m3(code);
    const double scaled = value * scales[at], offset = integer ? biases[at] : 0;
    return {scaled + offset,
            rounding * std::abs(scaled + offset) + 0x1p-20 * (std::abs(scaled) + std::abs(offset))};
  }

  Bounded project(const cpu::Matmul& p, const double* x, int expert, int column,
                  bool rounded) const {
    Bounded sum;
    double half_step = 0;
    for (int k = 0; k < p.params.K; ++k) {
      const Bounded w =
          p.transpose ? weight(expert, column, k, rounded) : weight(expert, k, column, rounded);
      sum.value += x[k] * w.value;
      sum.error += std::abs(x[k]) * w.error;
      if (p.int8_activations && p.transpose && format.has_biases) {
        if (k % format.group == 0) half_step = largest_magnitude(x + k, format.group) / 253;
        sum.error += half_step * (std::abs(w.value) + w.error);
      }
    }
    const double scale = global_scale.bytes.empty() ? 1 : global_scale[expert] / kGlobalScaleUnit;
    const double added = bias.type == Element::none ? 0 : bias[size_t(expert) * columns + column];
    return {sum.value * scale + added, sum.error * std::abs(scale) + 0x1p-22 * std::abs(added)};
  }
};

struct ExactMath {
  static double exp(double x) { return std::exp(x); }
  static double tanh(double x) { return std::tanh(x); }
  static double divide(double a, double b) { return a / b; }
};

double activated(const cpu::Matmul& p, double gate, double up) {
#define MOE_VALUE(name) activation::name::of<ExactMath, double>,
  constexpr double (*kFunctions[])(double, double, ActivationParams) = {MOE_ACTIVATIONS(MOE_VALUE)};
  return kFunctions[int(p.activation)](gate, up, p.params.activation);
}

Bounded activated(const cpu::Matmul& p, Bounded gate, Bounded up) {
  Bounded result{activated(p, gate.value, up.value)};
  for (const double g : {-gate.error, 0.0, gate.error}) {
    for (const double u : {-up.error, up.error}) {
      const double moved = activated(p, gate.value + g, up.value + u);
      result.error = std::max(result.error, std::abs(moved - result.value));
    }
  }
  // An exponential turns the rounding of its argument into a relative error.
  result.error += 0x1p-20 * std::abs(result.value) * (1 + std::abs(gate.value)) + 1e-9;
  return result;
}

struct Case {
  cpu::Matmul matmul{};
  std::optional<Weights> up, gate;
  std::vector<uint32_t> ids;
  Array x, routing_weights;
  int outputs;

  Case() {
    cpu::Matmul& p = matmul;
    p.transpose = !one_in(4);
    const bool plain = !p.transpose || one_in(2), gated = !plain && !one_in(4);
    const Format up_format = any_format(), gate_format = one_in(2) ? up_format : any_format();
    const int step = std::max(length_step(up_format), gated ? length_step(gate_format) : 0);
    // Large in one direction at a time, to cross each of the planner's and the loops' seams.
    const int large = below(12);
    const int length = step * (1 + below((large == 0 ? 2400 : large < 4 ? 128 : 400) / step));
    const int w_rows = 1 + below(large == 1 ? 1100 : large < 4 ? 5 : 70);
    const int experts = one_in(8) && large > 3 ? 40 : 1 + below(4), top_k = any_of({1, 1, 2, 3});
    const int tokens = 1 + below(large == 2 ? 2500 : large == 3 ? 300 : any_of({2, 6, 30}));
    p.params.K = one_in(100) ? 0 : p.transpose ? length : w_rows;
    p.params.N = p.transpose ? w_rows : length;

    up.emplace(up_format, experts, p.params.K, p.params.N, p.transpose);
    p.up = up->matrix();
    p.params.up = up->params;
    if (gated) {
      gate.emplace(gate_format, experts, p.params.K, p.params.N, true);
      p.gate = gate->matrix();
      p.params.gate = gate->params;
    }
    p.activation = plain ? Activation::identity : Activation(1 + below(int(Activation::count) - 1));
    p.params.activation = {1.702f, one_in(2) ? 1.5f : INFINITY};

    ids.resize(tokens * top_k);
    for (uint32_t& id : ids) id = one_in(10) ? any_of({-1, experts}) : below(experts);
    const bool summed = plain && one_in(2);
    p.params.slots = {int(ids.size()), experts, 1, 1, -1, 0, 0, summed ? 1 : top_k};
    p.params.slots.sources = p.params.slots.count / p.params.slots.ids_per_source;
    p.slots = {ids.data(), nullptr, nullptr, p.params.slots};
    p.params.slots_per_output = summed ? top_k : 1;
    outputs = p.params.slots.count / p.params.slots_per_output;
    if (summed) routing_weights = Array(any_float(), ids.size(), 1);
    for (int slot = 0; summed && slot < p.params.slots.count; ++slot) {
      if (p.slots.expert(slot) < 0) routing_weights.set(slot, NAN);
    }
    p.params.row_scale_type = routing_weights.type;
    p.row_scales = routing_weights.bytes.data();

    const int x_size = p.params.slots.sources * p.params.K;
    x = Array(any_float(), x_size, 2);
    // Some elements are too small for their group's integers: none, a few, or too many.
    const int odds = any_of({1 << 30, 300, 30, 3});
    for (int i = 0; i < x_size; ++i) {
      if (one_in(odds)) x.set(i, std::ldexp(signed_unit(), -below(24)));
    }
    if (x_size > 0 && tokens > 2 && one_in(3)) x.set(below(x_size), NAN);
    p.x = x.bytes.data();
    p.x_type = x.type;
    p.int8_activations = one_in(3);
    p.is_invariant = tokens <= 8 && one_in(2);
    p.out_type = one_in(2) ? Element::float32 : any_float();
  }

  std::vector<Bounded> reference(bool rounded) const {
    const cpu::Matmul& p = matmul;
    const int K = p.params.K, columns = p.params.N;
    std::vector<Bounded> out(size_t(outputs) * columns);
    std::vector<double> row(K);
    for (int slot = 0; slot < p.params.slots.count; ++slot) {
      const int expert = p.slots.expert(slot);
      if (expert < 0) continue;
      for (int k = 0; k < K; ++k) row[k] = x[size_t(p.slots.x_row(slot)) * K + k];
      const double weight = p.params.row_scale_type == Element::none ? 1 : routing_weights[slot];
      for (int column = 0; column < columns; ++column) {
        Bounded y = up->project(p, row.data(), expert, column, rounded);
        if (gate) {
          y = activated(p, gate->project(p, row.data(), expert, column, rounded), y);
        } else if (p.activation != Activation::identity) {
          y = activated(p, y, Bounded{1, 0});
        }
        Bounded& sum = out[size_t(slot / p.params.slots_per_output) * columns + column];
        sum.value += weight * y.value;
        sum.error += std::abs(weight) * y.error;
      }
    }
    return out;
  }

  Array run(int instruction_set, uint8_t poison) {
    Array out(matmul.out_type, 0, 0);
    out.bytes = std::vector<uint8_t>(out.width() * outputs * matmul.params.N, poison);
    matmul.out = out.bytes.data();
    cpu::run(matmul, instruction_set);
    return out;
  }
};

bool agrees(double got, Bounded wanted, Element type) {
  if (std::isnan(wanted.value)) return std::isnan(got);
  if (type == Element::float16 && std::isinf(got)) {
    return std::copysign(1, got) * wanted.value + wanted.error > 65504;
  }
  const double subnormal = type == Element::float16 ? 0x1p-25 : 0;
  const double rounding = epsilon(type) / 2 * (std::abs(wanted.value) + wanted.error) + subnormal;
  return std::abs(got - wanted.value) <= wanted.error + rounding;
}

bool passes(int seed) {
  generator.seed(seed);
  Case test;
  const std::vector<Bounded> exact = test.reference(false);
  for (int set = 0; set < int(cpu::instruction_sets().size()); ++set) {
    const char* name = cpu::instruction_sets()[set].c_str();
    const bool rounds = !std::strcmp(name, "avx512") && test.x.type == Element::bfloat16;
    const std::vector<Bounded> wanted = rounds ? test.reference(true) : exact;
    const Array got = test.run(set, 0xFF);
    if (got.bytes != test.run(set, 0x55).bytes) {
      std::printf("case %d on %s: two runs differ\n", seed, name);
      return false;
    }
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (agrees(got[i], wanted[i], got.type)) continue;
      std::printf("case %d on %s: element %zu is %.9g, not %.9g within %.3g\n", seed, name, i,
                  got[i], wanted[i].value, wanted[i].error);
      return false;
    }
  }
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  const int cases = argc > 1 ? std::atoi(argv[1]) : 1000;
  int passed = 0;
  for (int seed = 0; seed < cases; ++seed) passed += passes(seed);
  std::printf("%d of %d cases passed on", passed, cases);
  for (const std::string& name : cpu::instruction_sets()) std::printf(" %s", name.c_str());
  std::printf("\n");
  return passed == cases ? 0 : 1;
}
