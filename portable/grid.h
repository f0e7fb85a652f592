#pragma once

#include "portable/language.h"

namespace moe {

// Launchers fold a long run of threadgroups into rows of this many. The last row may overshoot.
MOE_CONSTANT int kGridWidth = 1 << 20;

}  // namespace moe
