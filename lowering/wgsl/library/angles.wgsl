// Trigonometric functions of float32, and their inverses. The fits are those of the CPU's kernels.

// |x| less a whole number of quarter turns, and that number modulo 4. The product with 2 / pi is
// made in integers, from just those of its bits that matter (Payne and Hanek, 1983).
fn reduce_angle(x: f32) -> vec2f {
    var bits = array(
        0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu,
    );
    let parts = digits_and_exponent(x);
    let start = max(parts.y, 120u) - 120u;
    let word = start >> 5u;
    let first = funnel(bits[word], bits[word + 1u], start & 31u);
    let second = funnel(bits[word + 1u], bits[word + 2u], start & 31u);
    let third = funnel(bits[word + 2u], bits[word + 3u], start & 31u);
    let turns = add_pair(mul_pair(vec2u(second, first), vec2u(parts.x, 0u)), vec2u(mul_high(third, parts.x), 0u));
    let quadrant = (turns.y + 0x20000000u) >> 30u;
    let high = i32(turns.y - (quadrant << 30u) + (turns.x >> 31u));
    let coarse = high & -0x40000;
    let fine = f32(high - coarse) + f32(i32(turns.x)) * 0x1p-32f;
    let whole = f32(high) + f32(i32(turns.x)) * 0x1p-32f;
    let exact = kept_f32(f32(coarse) * 1.5703125) + kept_f32(fine * 1.5703125 + whole * 4.83826795e-4);
    let rest = select(whole * 1.57079633, exact, abs(high) > 0x400000) * 0x1p-30f;
    let reduced = select(vec2f(rest, f32(quadrant)), vec2f(abs_f32(x), 0.0), abs_f32(x) < 0.785);
    return select(vec2f(not_a_number(), 0.0), reduced, is_finite(x));
}

// The sine of an angle of at most pi / 4 plus `quadrant` quarter turns.
fn sine_in_quadrant(r: f32, quadrant: u32) -> f32 {
    let q = r * r;
    let sine = r + r * q * (-0.166666548 + q * (0.0083321691 + q * -0.000195159512));
    let cosine = 1.0 + q * (-0.5 + q * (0.0416666468 + q * (-0.00138873624 + q * 2.44376361e-05)));
    let result = select(sine, cosine, (quadrant & 1u) != 0u);
    return select(result, neg_f32(result), (quadrant & 2u) != 0u);
}

fn sin_f32(x: f32) -> f32 {
    let angle = reduce_angle(x);
    return sine_in_quadrant(angle.x, u32(angle.y) + select(0u, 2u, has_minus(x)));
}

fn cos_f32(x: f32) -> f32 {
    let angle = reduce_angle(x);
    return sine_in_quadrant(angle.x, u32(angle.y) + 1u);
}

fn tan_f32(x: f32) -> f32 { return sin_f32(x) / cos_f32(x); }

fn atan2_f32(y: f32, x: f32) -> f32 {
    let rise = abs_f32(y);
    let run = abs_f32(x);
    // Two zeros, or two infinities, have no quotient.
    let s = select(min(rise, run) / max(rise, run), f32(rise > 0.0), rise == run);
    let q = s * s;
    var fit = 0.0625016944 + q * (-0.035871539 + q * (0.0135077714 + q * -0.00238699732));
    fit = -0.142785687 + q * (0.110337641 + q * (-0.0865688043 + q * fit));
    var angle = kept_f32(s + s * q * (-0.333333317 + q * (0.199997393 + q * fit)));
    angle = kept_f32(select(angle, 1.57079633 - angle, rise > run));
    angle = select(angle, 3.14159265 - angle, has_minus(x));
    return unless_nan(unless_nan(with_sign(angle, y), x), y);
}

fn atan_f32(x: f32) -> f32 { return atan2_f32(x, 1.0); }

fn other_side(x: f32) -> f32 {
    return select(sqrt(kept_f32(1.0 - x) * kept_f32(1.0 + x)), not_a_number(), abs_f32(x) > 1.0);
}

fn asin_f32(x: f32) -> f32 { return atan2_f32(x, other_side(x)); }

fn acos_f32(x: f32) -> f32 { return atan2_f32(other_side(x), x); }

fn hypot_f32(x: f32, y: f32) -> f32 {
    let large = bitcast<f32>(max(size_bits(x), size_bits(y)));
    let ratio = bitcast<f32>(min(size_bits(x), size_bits(y))) / large;
    let result = select(large * sqrt(1.0 + ratio * ratio), large, size_bits(large) < 0x800000u);
    return select(result, infinity(), is_infinite(x) | is_infinite(y));
}
