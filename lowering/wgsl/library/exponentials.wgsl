// Exponentials, logarithms and error functions of float32. The fits are those of the CPU's kernels.

// exp(r) - 1, for |r| <= ln(2) / 2.
fn expm1_near_zero(r: f32) -> f32 {
    let high = 0.041666464 + r * (0.00833331082 + r * (0.00139337514 + r * 0.000198911034));
    return kept_f32(r + r * r * (0.5 + r * (0.166666667 + r * high)));
}

// x - n * ln(2). The product with the leading digits of ln(2) is exact.
fn less_doublings(x: f32, n: f32) -> f32 { return kept_f32(x - n * 0.693359375) + n * 2.12194440e-4; }

// exp(x + tail) * 2^doublings, for a small `tail`.
fn scaled_exp(x: f32, tail: f32, doublings: i32) -> f32 {
    let bounded = clamp(x, -110.0, 90.0);
    let n = round((bounded + tail) * 1.44269504);
    let rest = kept_f32(less_doublings(bounded, n)) + tail;
    return unless_nan(scaled(1.0 + expm1_near_zero(rest), i32(n) + doublings), x);
}

fn exp_f32(x: f32) -> f32 { return scaled_exp(x, 0.0, 0); }

fn expm1_f32(x: f32) -> f32 {
    let bounded = clamp(x, -40.0, 89.0);
    let n = round(bounded * 1.44269504);
    let power = scaled(1.0, i32(n) - 1);
    let halved = kept_f32(power * expm1_near_zero(less_doublings(bounded, n)) + kept_f32(power - 0.5));
    return select(halved + halved, x, is_nan_f32(x) | (size_bits(x) < 0x30000000u));
}

fn sinh_f32(x: f32) -> f32 {
    let size = abs_f32(x);
    let grown = expm1_f32(size);
    let near = 0.5 * (grown + grown / (grown + 1.0));
    return with_sign(unless_nan(select(near, scaled_exp(size, 0.0, -1), size > 10.0), x), x);
}

fn cosh_f32(x: f32) -> f32 {
    let halved = scaled_exp(abs_f32(x), 0.0, -1);
    return halved + 0.25 / halved;
}

fn tanh_f32(x: f32) -> f32 {
    let grown = expm1_f32(2.0 * min(abs_f32(x), 10.0));
    return unless_nan(with_sign(grown / (grown + 2.0), x), x);
}

// `m` within a factor of sqrt(2) of 1, and a whole `n`, with |x| = m * 2^n.
fn split_power(x: f32) -> vec2f {
    let is_subnormal = size_bits(x) < 0x800000u;
    let bits = select(size_bits(x), bitcast<u32>(f32(size_bits(x))), is_subnormal) + 0x4afb0du;
    let n = i32(bits >> 23u) - select(127, 276, is_subnormal);
    return vec2f(bitcast<f32>((bits & 0x7fffffu) + 0x3f3504f3u), f32(n));
}

// 2 * (atanh(s) - s) / s, for |s| < 0.18.
fn atanh_excess(s: f32) -> f32 {
    let q = s * s;
    return q * (0.666666667 + q * (0.4 + q * (0.285714286 + q * (0.222222222 + q * 0.186))));
}

fn log_f32(x: f32) -> f32 {
    let parts = split_power(x);
    let f = kept_f32(parts.x - 1.0);
    let s = f / (f + 2.0);
    let small = kept_f32(kept_f32(s * (atanh_excess(s) - f) - parts.y * 2.12194440e-4) + f);
    let result = select(x, small + parts.y * 0.693359375, is_finite(x));
    return select(select(result, not_a_number(), has_minus(x)), -infinity(), size_bits(x) == 0u);
}

fn log1p_f32(x: f32) -> f32 {
    let rounded = kept_f32(x + 1.0);
    let lost = (x - kept_f32(rounded - 1.0)) / rounded;
    let result = log_f32(rounded) + select(0.0, lost, is_finite(lost));
    return select(result, x, size_bits(x) < 0x30000000u);
}

// log1p(less_one). For a large `x`, where `less_one` can overflow, it is log(2 * x).
fn log_of_sum(x: f32, less_one: f32) -> f32 {
    let is_large = size_bits(x) > 0x4b000000u;
    return log1p_f32(select(less_one, x, is_large)) + select(0.0, 0.693147181, is_large);
}

fn asinh_f32(x: f32) -> f32 {
    let size = abs_f32(x);
    return with_sign(log_of_sum(size, size + x * x / (sqrt(x * x + 1.0) + 1.0)), x);
}

fn acosh_f32(x: f32) -> f32 {
    let above = kept_f32(x - 1.0);
    return select(log_of_sum(x, above + sqrt(above * (x + 1.0))), not_a_number(), x < 1.0);
}

fn atanh_f32(x: f32) -> f32 {
    let size = abs_f32(x);
    return with_sign(0.5 * log1p_f32((size + size) / (1.0 - size)), x);
}

// log2(|x|) as a sum: its leading digits, and the rest. A power magnifies any error in it.
fn log2_in_two_parts(x: f32) -> vec2f {
    let parts = split_power(x);
    let above = kept_f32(parts.x - 1.0);
    let sum = kept_f32(parts.x + 1.0);
    let s = above / sum;
    let sum_rest = parts.x - kept_f32(leading(sum) - 1.0);
    let s_rest = (kept_f32(above - leading(s) * leading(sum)) - leading(s) * sum_rest) / sum;
    let exact = kept_f32(leading(s) * 2.884765625);
    let rest = leading(s) * 6.24456778e-4 + (2.0 * s_rest + s * atanh_excess(s)) * 1.44269504;
    let high = leading(kept_f32(exact + rest) + parts.y);
    return vec2f(high, kept_f32(rest - kept_f32(kept_f32(high - parts.y) - exact)));
}

fn pow_f32(x: f32, y: f32) -> f32 {
    let logarithm = log2_in_two_parts(x);
    let high = kept_f32(leading(y) * logarithm.x);
    let low = kept_f32(kept_f32(y - leading(y)) * logarithm.x + y * logarithm.y);
    let n = round(high + low);
    var size = scaled(1.0 + expm1_near_zero((kept_f32(high - n) + low) * 0.693147181), i32(n));
    let is_whole = floor(y) == y;
    size = select(size, round(size), is_whole & (y > 0.0) & (floor(x) == x));
    let is_extreme = !is_finite(x) | !is_finite(y) | (size_bits(x) == 0u) | (abs(high) > 200.0);
    let is_huge = (size_bits(x) > 0x3f800000u) != has_minus(y);
    size = select(size, select(0.0, infinity(), is_huge), is_extreme);
    size = select(size, 1.0, size_bits(x) == 0x3f800000u);
    var result = select(size, with_sign(size, x), is_whole & (floor(y * 0.5) != y * 0.5));
    let is_complex = has_minus(x) & (size_bits(x) != 0u) & is_finite(x) & !is_whole;
    result = select(result, not_a_number(), is_complex | !are_ordered_f32(x, y));
    return select(result, 1.0, (size_bits(y) == 0u) | (bitcast<u32>(x) == 0x3f800000u));
}

fn erf_f32(x: f32) -> f32 {
    let q = x * x;
    let top = 0.00377961006 + q * (0.000284808649 + q * 2.04197096e-06);
    let bottom = 0.0149974389 + q * (0.00116521298 + q * 3.80040793e-05);
    let ratio = x * (1.12837915 + q * (0.190783846 + q * (0.0527902883 + q * top)))
        / (1.0 + q * (0.502410501 + q * (0.114257529 + q * bottom)));
    return unless_nan(with_sign(select(min(abs(ratio), 1.0), 1.0, abs(x) > 3.92), x), x);
}

fn erfc_f32(x: f32) -> f32 {
    let size = min(abs_f32(x), 10.1);
    let t = (size - 2.0) / (size + 2.0);
    var fit = 0.00866313716 + t * (0.00132829174 + t * (-0.0012623772 + t * -0.000423322257));
    fit = 0.16405506 + t * (-0.0542140764 + t * (-0.00806145042 + t * fit));
    fit = 1.27697838 + t * (-0.0927639562 + t * (-0.166030427 + t * fit));
    let high = leading(size);
    let tail = fit / (2.0 * size + 1.0) * scaled_exp(-high * high, (high - size) * (high + size), 0);
    return unless_nan(select(select(tail, 2.0 - tail, x < 0.0), 1.0, size_bits(x) == 0u), x);
}

// The single-precision fits of Giles, "Approximating the erfinv function" (2010).
fn erfinv_f32(x: f32) -> f32 {
    let w = -log_f32(kept_f32(1.0 - x) * kept_f32(1.0 + x));
    let a = w - 2.5;
    var near = -4.39150654e-06 + a * (-3.5233877e-06 + a * (3.43273939e-07 + a * 2.81022636e-08));
    near = -0.00417768164 + a * (-0.00125372503 + a * (0.00021858087 + a * near));
    near = 1.50140941 + a * (0.246640727 + a * near);
    let b = sqrt(w) - 3.0;
    var far = -0.00367342844 + b * (0.00134934322 + b * (0.000100950558 + b * -0.000200214257));
    far = 0.00943887047 + b * (-0.0076224613 + b * (0.00573950773 + b * far));
    far = 2.83297682 + b * (1.00167406 + b * far);
    return unless_nan(select(select(far, near, w < 5.0), infinity(), is_infinite(w)) * x, w);
}
