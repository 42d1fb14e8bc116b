// The bits of floats. A kernel gets only the functions that it calls, so each is one paragraph.

// Drivers rewrite float arithmetic as if it were exact: x * 0 becomes 0, and (a + b) - b becomes a.
// They cannot see through this, since `zero` is known only at run time.
fn kept_f32(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ zero); }

fn kept_f64(x: f64) -> f64 { return bitcast<f64>(bitcast<u64>(x) ^ u64(zero)); }

// WGSL has no literal for an infinity or a NaN.
fn float_of(bits: u32) -> f32 { return bitcast<f32>(bits ^ zero); }

fn infinity() -> f32 { return float_of(0x7f800000u); }

fn not_a_number() -> f32 { return float_of(0x7fc00000u); }

fn size_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }

fn abs_f32(x: f32) -> f32 { return bitcast<f32>(size_bits(x)); }

fn neg_f32(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ 0x80000000u); }

fn round_f32(x: f32) -> f32 { return round(x); }

fn floor_f32(x: f32) -> f32 { return floor(x); }

fn ceil_f32(x: f32) -> f32 { return ceil(x); }

fn is_nan_f32(x: f32) -> bool { return size_bits(x) > 0x7f800000u; }

fn is_infinite(x: f32) -> bool { return size_bits(x) == 0x7f800000u; }

fn is_finite(x: f32) -> bool { return size_bits(x) < 0x7f800000u; }

fn has_minus(x: f32) -> bool { return bitcast<i32>(x) < 0; }

fn are_ordered_f32(a: f32, b: f32) -> bool { return !(is_nan_f32(a) | is_nan_f32(b)); }

fn is_padding_f32(x: f32) -> bool { return bitcast<u32>(x) == 0x80000000u; }

fn with_sign(size: f32, of_x: f32) -> f32 {
    return bitcast<f32>(size_bits(size) | (bitcast<u32>(of_x) & 0x80000000u));
}

// `result`, or `x` if that is NaN.
fn unless_nan(result: f32, x: f32) -> f32 { return select(result, x, is_nan_f32(x)); }

// The leading 12 digits. A product of two such numbers is exact.
fn leading(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) & 0xfffff000u); }

fn abs_f64(x: f64) -> f64 { return bitcast<f64>(bitcast<u64>(x) & 0x7ffffffffffffffflu); }

fn neg_f64(x: f64) -> f64 { return bitcast<f64>(bitcast<u64>(x) ^ (1lu << 63u)); }

fn is_nan_f64(x: f64) -> bool { return bitcast<u64>(abs_f64(x)) > 0x7ff0000000000000lu; }

fn are_ordered_f64(a: f64, b: f64) -> bool { return !(is_nan_f64(a) | is_nan_f64(b)); }

fn is_padding_f64(x: f64) -> bool { return bitcast<u64>(x) == (1lu << 63u); }

fn from_bf16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }

fn to_bf16(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    let nan = (bits >> 16u) | select(0u, 0x40u, (bits & 0x7f0000u) == 0u);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, nan, is_nan_f32(x));
}

// By hand, since WGSL leaves the rounding, overflow and subnormals of its own f16 to the driver.
fn from_f16(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    let wide = select(normal, bitcast<u32>(f32(size) * 0x1p-24f), size < 0x400u);
    return bitcast<f32>(wide | ((bits & 0x8000u) << 16u));
}

fn to_f16(x: f32) -> u32 {
    let size = size_bits(x);
    var bits = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    bits = select(bits, u32(round(abs_f32(x) * 0x1p24f)), size < 0x38800000u);
    bits = select(bits, 0x7c00u | max((size >> 13u) & 0x3ffu, 1u), is_nan_f32(x));
    return bits | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn nextafter_f32(x: f32, goal: f32) -> f32 {
    let bits = bitcast<u32>(x);
    let grows = (has_minus(x) == has_minus(goal)) & (size_bits(goal) > size_bits(x));
    var next = bitcast<f32>(select(bits - 1u, bits + 1u, grows));
    next = select(next, with_sign(float_of(1u), goal), size_bits(x) == 0u);
    let is_there = (bits == bitcast<u32>(goal)) | ((size_bits(x) | size_bits(goal)) == 0u);
    return unless_nan(unless_nan(select(next, goal, is_there), x), goal);
}

// The whole number that is multiplied by a power of two, and that power's biased exponent.
fn digits_and_exponent(x: f32) -> vec2u {
    let exponent = size_bits(x) >> 23u;
    return vec2u((size_bits(x) & 0x7fffffu) | (u32(exponent > 0u) << 23u), max(exponent, 1u));
}

// Long division, eight digits at a time, so that the remainder is exact.
fn rem_f32(x: f32, y: f32) -> f32 {
    if !is_finite(x) | is_nan_f32(y) | (size_bits(y) == 0u) { return not_a_number(); }
    if size_bits(x) < size_bits(y) { return x; }
    let top = digits_and_exponent(x);
    let bottom = digits_and_exponent(y);
    var rest = top.x % bottom.x;
    for (var left = i32(top.y - bottom.y); left > 0; left -= 8) {
        rest = (rest << u32(min(left, 8))) % bottom.x;
    }
    return with_sign(scaled(f32(rest), i32(bottom.y) - 150), x);
}

// x * 2^n, by two factors, since 2^n can be out of range when the result is not.
fn scaled(x: f32, n: i32) -> f32 {
    let first = n >> 1u;
    return kept_f32(x * bitcast<f32>((first + 127) << 23u)) * bitcast<f32>((n - first + 127) << 23u);
}
