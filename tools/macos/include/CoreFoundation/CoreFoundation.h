// The little of Apple's SDK that metal-cpp needs and zig does not ship.
#pragma once

#include <assert.h>
#include <dispatch/dispatch.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

using CFTimeInterval = double;
using CFTypeRef = const void*;
using CFStringRef = const struct __CFString*;
