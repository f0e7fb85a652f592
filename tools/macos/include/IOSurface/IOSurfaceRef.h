// The little of Apple's SDK that metal-cpp needs and zig does not ship.
#pragma once

using IOSurfaceRef = struct __IOSurface*;
