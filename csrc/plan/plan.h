// Which kernels run, and how their work is divided: pure functions of the problem.
#pragma once

#include <cstdint>
#include <string_view>

#include "csrc/formats.h"
#include "csrc/plan/shader.h"

namespace moe {

struct Tile;

// What a matmul's shader is specialised on, apart from its tile.
struct Specialisation {
  std::string matmul;              // The template-id of its types, formats and activation.
  std::vector<std::string> files;  // The formats' names for their files, such as "formats/e2m1.h".
  std::string x;
  int x_bytes;
  int bits;  // Of the two formats, ORed.
  bool transpose;
  int K;
  int N;
};

// Where the scales are, if the rows of x are FP8 codes like the weights: in the epilogue, or one on
// each side for every kFp8Block of K.
enum class Fp8Rows { none, scaled_last, in_blocks };
constexpr int kFp8Block = 128;

// A loop over K, in the GEMM kernel.
struct Loop {
  const char* name;
  Shader (*shader)(const Tile&, const Specialisation&);
  int (*threads)(const Tile&);
  // Only for a persistent loop: the threadgroups that take all the tiles between them.
  int (*most_groups)(const Tile&) = nullptr;
  bool loads_scales_as_vectors = false;
  // Only for a loop that does not suit an adapter's A: the tile that stands in for it.
  Tile (*for_adapters)(const Tile&) = nullptr;
  Fp8Rows fp8_rows = Fp8Rows::none;
};

// One matmul's whole configuration. With no loop it is a GEMV, which needs no sort.
struct Tile {
  const Loop* loop = nullptr;
  int bm = 0;
  int bn = 0;  // Weight rows: the columns, or twice as many with a gate.
  int bk = 0;
  int split_k = 1;  // In a GEMV, the most SIMD groups that share an output.
  int band = 1;     // Row tiles that run side by side, and find each other's weights in cache.

  bool operator==(const Tile&) const = default;
};

// Every choice of kernel that depends on the size of the input.
struct Plan {
  Tile tile;  // For gate and up, or for an op's only matmul.
  Tile down = tile;
  bool counts_first = false;  // Whether a sort takes two launches.
  bool sorts = true;          // Without a sort, a tile holds only rows that share an id.
  bool is_invariant = false;  // On the CPU: no row's bits may depend on the other rows.

  bool operator==(const Plan&) const = default;
};

// A token's result has the same bits in any batch of up to this many, so that speculative decoding
// verifies a draft with the numbers that plain decoding would give.
constexpr int kInvariantTokens = 8;

struct MatmulShape {
  int64_t outputs = 0;  // Rows of the result.
  int weight_rows = 0;  // N, or twice as many with a gate.
  int K = 0;
};

struct Problem {
  int64_t slots = 0;
  int64_t tokens = 0;
  int slots_per_token = 1;  // Consecutive slots that read one row of x, with different experts.
  int segment = 1;          // Consecutive slots that share an expert whatever the ids.
  int experts = 1;
  MatmulShape first;
  MatmulShape down;  // All zeros if the op has only one matmul.
  bool has_float32_x = false;
  bool has_float32_weights = false;
  bool is_unquantized = false;  // All of the weights.
  bool transpose = true;
  bool allows_tf32 = false;
  // Set only if the result hides the errors of a narrower sum.
  Fp8Rows fp8_rows = Fp8Rows::none;
  bool is_backward = false;  // Then `down` stands for the matmuls that have no transpose.

  // If so, a sort would find nothing to bring together.
  bool is_grouped() const;
  double rows_per_expert() const;
};

// Every tile that suits a problem's types, whatever its size. The planner picks among the first
// `defaults`, and a tuner among them all.
struct Candidates {
  std::vector<Tile> tiles;
  size_t defaults;
};

struct Architecture {
  std::string_view name;
  Tile (*choose)(const Problem&, const MatmulShape&);
  Candidates (*candidates)(const Problem&);
  // In one launch, the sort has every threadgroup count every slot, which beats a second up to
  // here.
  int most_slots_in_one_sort = 4096;
};

// "cpu", "simdgroup", "nax", or "sm" and a compute capability.
const Architecture& architecture_named(std::string_view name);

// The best one for an NVIDIA GPU.
const Architecture& architecture_for_capability(int major);

Plan plan_for(const Architecture& architecture, const Problem& problem);

// The tile for A x, beside a projection that has `tile`.
Tile adapter_tile(const Tile& tile);

std::string name_of(const Tile& tile);

std::string name_of(const Plan& plan);

Shader matmul_shader(const Tile& tile, const Specialisation& specialisation);

// Slots per threadgroup of the sort.
int choose_sort_chunk(int slots, int experts, bool counts_first);

// Bytes of each row that permute copies in one pass over the rows.
int choose_copy_span(int sources, int rows, int row_bytes);

struct Split {
  int split_slots;
  int split_k;
};

// How up to `most` SIMD groups share one output of a GEMV.
Split choose_split(const MatmulParams& p, const Format& format, bool transpose, int most);

}  // namespace moe
