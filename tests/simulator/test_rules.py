"""Planted breaches of Metal's rules are refused, and their nearest legal forms are not."""

import pytest
from metalsim import Launch, RuleError, execute

from .tiny import run

COMPILER = "does not compile"
SPACE = "needs an address space"
BFLOAT = "to bfloat only explicitly"

# (text before the kernel, text inside it, message)
BREACHES = [
    # Address spaces
    ("", "float a = 0; float* p = &a;", SPACE),
    ("", "float a = 0; const float& r = a;", SPACE),
    ("", "T a = 0; auto& r = a;", SPACE),
    ("", "float a = 0; y[id] = *(float*)&a;", SPACE),
    ("template <typename U> void f(U& value) {}", "", SPACE),
    ("void f(float values[4]) {}", "", SPACE),
    ("struct S { const float* p; };", "", SPACE),
    ("struct S { int a; int& get() thread { return a; } };", "", SPACE),
    ("struct S { int a; int get() const { return a; } };", "", "a method needs an address space"),
    ("struct S { int a; S() : a(0) {} };", "", "a method needs an address space"),
    ("", "threadgroup float t[4]; device float* p = t;", COMPILER),
    ("", "const constant float* p = x;", COMPILER),
    (
        "",
        "y[id] = *(const threadgroup float*)x;",
        "device memory is used as threadgroup|" + COMPILER,
    ),
    ("", "float a = 0; y[id] = *(device float*)&a;", "thread memory is used as device"),
    ("void f(thread float& a) {}", "f(y[id]);", "device memory is used as thread"),
    ("template <typename U> void f(thread U* p) { *p = 1; }", "f(y + id);", "as thread memory"),
    (
        "struct S { int a; void set() thread { a = 1; } };",
        "threadgroup S s; s.set();",
        "threadgroup memory is used as thread",
    ),
    ("void f(constant int& a) { a = 1; }", "", COMPILER),
    ("int counter = 0;", "", "must be `constant`"),
    ("constexpr int size = 4;", "", "must be `constant`"),
    ("struct S { static constexpr int size = 4; };", "", "must be `constant`"),
    ("", "static int calls = 0;", "static variable"),
    ("void f() { threadgroup float t[4]; }", "", "only a kernel"),
    ("", "threadgroup float t = 0;", COMPILER),
    # Types
    ("", "simdgroup_matrix<float, 8, 8> m; m.thread_elements() = float2(0);", COMPILER),
    ("", "simdgroup_matrix<int, 8, 8> m;", COMPILER),
    ("", "double a = 0;", "no such type"),
    ("", "long long a = 0;", "no such type"),
    ("", "y[id] = 1ull;", "no such type"),
    ("", "bfloat a = x[id];", BFLOAT),
    ("", "bfloat a = 1.0f;", BFLOAT),
    ("", "T a = 1.0f;", BFLOAT),
    ("", "T a = T(1); a = a * x[id];", BFLOAT),
    ("", "T a = T(1); a += x[id];", BFLOAT),
    ("", "half a = T(x[id]);", COMPILER),
    ("", "float4 a = int4(1);", COMPILER),
    ("", "float4 a = float4(1, 2, 3);", "wrong number of elements"),
    ("", "y[id] = as_type<float>(half(1));", "one size"),
    ("", "int a[2] = {x[0], 0};", "cannot be narrowed"),
    # The parts of C++ that Metal lacks
    ("", "goto end; end:;", "lacks this part"),
    ("", "auto p = new int;", "lacks this part"),
    ("struct S { virtual void f() thread; };", "", "lacks this part"),
    ("struct A {}; struct B : A {};", "", "no derived classes"),
    ("int f(int n) { return n ? f(n - 1) : 0; }", "y[id] = f(id);", "recursive"),
    (
        "int g(int); int f(int n) { return g(n); } int g(int n) { return f(n); }",
        "f(1);",
        "recursive",
    ),
    ("", "float a[id + 1];", "variable length array"),
    ("int f(int n) { if (n) return 1; }", "", "does not return a value"),
    ("#include <cstdint>", "", "file not found"),
    ("", "std::size_t n = 0;", "no C.. standard library"),
    # Reserved names
    ("", "int kernel = 0;", "reserves"),
    ("", "int fragment = 0;", "reserves"),
    ("", "int vertex = 0;", "reserves"),
    ("", "int half = 0;", "reserves"),
    ("void f(int half) {}", "", "reserves"),
    ("", "int thread = 0;", "reserves"),
    ("void f(int thread) {}", "", "reserves"),
    ("void f(int a, int device, int b) {}", "", "reserves"),
    ("void main() {}", "", "cannot be called main"),
    # Newer than Metal 3.1
    ("", "auto f = [&](int i) { return i; };", "lambdas need"),
    ("template <auto N> struct S {};", "", COMPILER),
    ("template <typename U> struct S { S(U) thread {} };", "S s(1);", COMPILER),
    ("struct S { int a, b; };", "S s{.a = 1, .b = 2};", "C..20 extension"),
    # Overloads that Apple's library lacks
    ("", "y[id] = min(1, id);", "ambiguous"),
    ("", "y[id] = max(x[id], 0);", "ambiguous"),
    ("", "constexpr int n = min(1, 2);", COMPILER),
    ("", "T a = exp(T(1));", BFLOAT),
    ("", "y[id] = simd_sum(T(1));", COMPILER),
    ("", "y[id] = simd_shuffle(long(id), 0);", COMPILER),
    ("", "y[id] = simd_shuffle(id > 3, 0);", COMPILER),
    ("", "uint votes = simd_ballot(true);", COMPILER),
    ("", "y[id] = expf(x[id]);", COMPILER),
    ("", "y[id] = __popc(id);", COMPILER),
    ("", "threadgroup atomic_int n; n = 0;", COMPILER),
]


@pytest.mark.parametrize(("before", "body", "message"), BREACHES)
def test_breach_is_refused(before, body, message):
    with pytest.raises(RuleError, match=f"(?s)^tiny: .*(?:{message})"):
        run(f"y[id] = 0; {body}", before=before, type="bfloat")


def test_nearest_legal_forms_run():
    before = """
    constant constexpr int size = 4;
    enum class Kind : int { plain };
    struct Pair {
      static constant constexpr int count = 2;
      float a, b;
      thread float& first() thread { return a; }
      static float twice(float value) { return 2 * value; }
    };
    template <typename U> void bump(thread U& value) { value += 1; }
    template <typename Pointer> float read(Pointer p) { return *p; }
    template <int N> int factorial() { if constexpr (N) return N * factorial<N - 1>(); return 1; }
    float sum(const thread float values[size], const device float (&more)[2]) {
      return values[0] * more[1];
    }"""
    body = """
    threadgroup Pair pairs[64];
    pairs[id] = {x[id], 0.5};  // A double would be a new type, and this comment has a goto.
    Pair pair = pairs[id];
    bump(pair.first());
    thread auto& first = pair.a;
    auto own = &first;
    const threadgroup float* shared = &pairs[id].b;
    const T two = T(2.0f);
    const float values[size] = {two, 0, 0, 0};
    const int global = factorial<3>(), local = min(1, int(id + 1));
    y[id] = read(own) + read(shared) + read(x) + sum(values, *(const device float (*)[2])x) +
            global + local;"""
    y, _ = run(body, before=before, type="bfloat")
    assert y.tolist() == [i + 1 + 0.5 + 0 + 2 + 6 + 1 for i in range(64)]


def test_lambdas_are_allowed_where_nax_needs_metal_4():
    include = "#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>"
    y, _ = run("auto f = [&](int i) { return x[i]; }; y[id] = f(3);", before=include)
    assert (y == 3).all()


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("void other(device int* y [[buffer(31)]])", "beyond Metal's 31"),
        ("void other(device int* a [[buffer(0)]], device int* b [[buffer(0)]])", "two parameters"),
        ("void other(int n [[buffer(0)]])", "device or constant pointer or reference"),
        ("void other(int lane [[thread_index_in_simdgroup]])", "uint or ushort"),
        ("void other(uint lane [[lane_index]])", "unknown or unsupported attribute"),
        ("int other()", "must return void"),
    ],
)
def test_bad_kernel_signature_is_refused(kernel, message):
    source = f"#include <metal_stdlib>\n[[kernel]] {kernel} {{}}"
    with pytest.raises(RuleError, match=message):
        execute(Launch("other", "other", source, [], (1, 1, 1), 32))


def test_implicit_bfloat_is_found_in_a_namespace_too():
    entry = "space::fill<bfloat>"
    source = f"""#include <metal_stdlib>
    namespace space {{
    template <typename T> [[kernel]] void fill(device T* y [[buffer(0)]]) {{ y[0] = 1.0f; }}
    }}
    template [[host_name("fill")]] [[kernel]] decltype({entry}) {entry};"""
    with pytest.raises(RuleError, match=f"{BFLOAT}\n  line 3: "):
        execute(Launch("fill", entry, source, [], (1, 1, 1), 1))


def test_template_that_the_source_does_not_instantiate_is_refused():
    source = "template <int N> [[kernel]] void other() {}"
    with pytest.raises(RuleError, match="does not instantiate"):
        execute(Launch("other", "other<1>", source, [], (1, 1, 1), 32))
