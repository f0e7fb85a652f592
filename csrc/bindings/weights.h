// Takes an mlx_moe.ExpertWeights as an argument, field by field and by name.
#pragma once

#include "csrc/bindings/bindings.h"

namespace moe {

// Empty for None, where an argument allows that.
struct GivenWeights {
  std::optional<Weights> weights;
};

// An attribute. Every token's calls read it, so it is looked up only when the owner's type changes.
class Field {
 public:
  explicit constexpr Field(const char* name) : name_(name) {}

  // Null if `owner` has no such field.
  nb::object of(nb::handle owner) {
    if (!owner.type().is(type_)) {
      // These references are never given back, since Python may be gone by then.
      type_ = owner.type().inc_ref();
      descriptor_ = nb::getattr(type_, name_, nb::none()).release();
    }
    const descrgetfunc get = Py_TYPE(descriptor_.ptr())->tp_descr_get;
    PyObject* found = get ? get(descriptor_.ptr(), owner.ptr(), type_.ptr()) : nullptr;
    if (!found) PyErr_Clear();
    return nb::steal(found);
  }

 private:
  const char* name_;
  nb::handle type_;
  nb::handle descriptor_;
};

}  // namespace moe

template <>
struct nanobind::detail::type_caster<moe::GivenWeights> {
  NB_TYPE_CASTER(moe::GivenWeights, const_name("mlx_moe._weights.ExpertWeights"))

  bool from_python(handle source, uint32_t, cleanup_list* cleanup) noexcept {
    if (source.is_none()) return true;
    using moe::Field;
    static struct {
      Field weight{"weight"}, scales{"scales"}, biases{"biases"}, group_size{"group_size"};
      Field bits{"bits"}, mode{"mode"}, bias{"bias"}, global_scale{"global_scale"}, block{"block"};
      Field by_group{"by_group"}, lora{"lora"}, a{"a"}, b{"b"}, scale{"scale"};
    } fields;

    // None leaves `into` as it is. What it borrows from is held until the call returns.
    const auto read = [&]<typename T>(Field& field, handle owner, T& into) {
      object found = field.of(owner);
      if (!found || found.is_none()) return found.is_valid();
      make_caster<T> caster;
      if (!caster.from_python(found, uint8_t(cast_flags::convert), cleanup)) return false;
      into = caster.operator cast_t<T>();
      *held_end_++ = std::move(found);
      return true;
    };
    const mlx::core::array *weight{}, *scales{}, *biases{}, *bias{}, *global_scale{};
    std::optional<int64_t> group_size, bits;
    std::optional<moe::GivenBlock> block;
    std::string_view mode = "None";
    const bool fits = read(fields.weight, source, weight) && read(fields.biases, source, biases) &&
                      read(fields.group_size, source, group_size) &&
                      read(fields.bits, source, bits) && read(fields.mode, source, mode) &&
                      read(fields.bias, source, bias) && read(fields.block, source, block) &&
                      read(fields.global_scale, source, global_scale);
    const bool preshuffled = !read(fields.scales, source, scales);
    if (preshuffled) {
      const object wrapper = fields.scales.of(source);
      if (!wrapper || !read(fields.by_group, wrapper, scales) || !scales) return false;
    }
    const object lora = fields.lora.of(source);
    if (!fits || !weight || !lora) return false;
    // An array would convert to a number, and lose its gradient in silence.
    if (!lora.is_none() && isinstance<mlx::core::array>(getattr(lora, "scale", none())))
      return false;
    const mlx::core::array *lora_a{}, *lora_b{};
    std::optional<float> lora_scale;
    if (!lora.is_none() &&
        !(read(fields.a, lora, lora_a) && read(fields.b, lora, lora_b) &&
          read(fields.scale, lora, lora_scale) && lora_a && lora_b && lora_scale)) {
      return false;
    }
    value.weights.emplace(moe::Weights{.weight = *weight,
                                       .scales = scales,
                                       .biases = biases,
                                       .group_size = group_size,
                                       .bits = bits,
                                       .mode = mode,
                                       .bias = bias,
                                       .global_scale = global_scale,
                                       .block = block,
                                       .preshuffled = preshuffled,
                                       .lora_a = lora_a,
                                       .lora_b = lora_b,
                                       .lora_scale = lora_scale.value_or(0)});
    return true;
  }

 private:
  object held_[12];
  object* held_end_ = held_;
};
