#include "csrc/bindings/bindings.h"

NB_MODULE(_ext, module) {
  moe::bind_cache(module);
  moe::bind_engines(module);
  moe::bind_fp8(module);
  moe::bind_graph(module);
  moe::bind_matmuls(module);
  moe::bind_routing(module);
}
