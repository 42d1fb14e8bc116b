// 64-bit integers. Where the adapter has none, one is a pair of words, with the low word first.

fn join_words(x: vec2u) -> u64 { return u64(x.x ^ zero) | (u64(x.y) << 32u); }

fn split_words(x: u64) -> vec2u { return vec2u(u32(x), u32(x >> 32u)); }

fn clamp_i64(x: i64, high: i32) -> i32 { return i32(min(max(x, 0li), i64(high))); }

fn clamp_pair(x: vec2u, high: i32) -> i32 {
    return select(select(high, i32(min(x.x, u32(high))), x.y == 0u), 0, i32(x.y) < 0);
}

fn pair_of_int(x: i32) -> vec2u { return vec2u(u32(x), u32(x >> 31u)); }

fn is_negative_pair(x: vec2u, is_signed: bool) -> bool { return is_signed & (i32(x.y) < 0); }

fn add_pair(a: vec2u, b: vec2u) -> vec2u {
    return vec2u(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x));
}

fn neg_pair(x: vec2u) -> vec2u { return vec2u(0u - x.x, ~x.y + u32(x.x == 0u)); }

fn abs_pair(x: vec2u, is_signed: bool) -> vec2u {
    return select(x, neg_pair(x), is_negative_pair(x, is_signed));
}

fn less_pair(a: vec2u, b: vec2u, is_signed: bool) -> bool {
    let flip = u32(is_signed) << 31u;
    return select((a.y ^ flip) < (b.y ^ flip), a.x < b.x, a.y == b.y);
}

// The high word of a product of two words.
fn mul_high(a: u32, b: u32) -> u32 {
    let first = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u);
}

fn mul_pair(a: vec2u, b: vec2u) -> vec2u {
    return vec2u(a.x * b.x, mul_high(a.x, b.x) + a.x * b.y + a.y * b.x);
}

// The high word of `high` and `low` once they are shifted left by less than 32.
fn funnel(high: u32, low: u32, by: u32) -> u32 { return (high << by) | ((low >> 1u) >> (31u - by)); }

fn shift_left_pair(x: vec2u, by: vec2u) -> vec2u {
    let n = by.x & 31u;
    let moved = select(vec2u(x.x << n, funnel(x.y, x.x, n)), vec2u(0u, x.x << n), by.x >= 32u);
    return select(moved, vec2u(), (by.y != 0u) | (by.x >= 64u));
}

fn shift_right_pair(x: vec2u, by: vec2u, is_signed: bool) -> vec2u {
    let n = by.x & 31u;
    let fill = vec2u(0u - u32(is_negative_pair(x, is_signed)));
    let y = x ^ fill;
    let near = vec2u((y.x >> n) | ((y.y << 1u) << (31u - n)), y.y >> n);
    let moved = select(near, vec2u(y.y >> n, 0u), by.x >= 32u);
    return select(moved, vec2u(), (by.y != 0u) | (by.x >= 64u)) ^ fill;
}

// The quotient and the remainder of unsigned numbers. Both are zero if `b` is.
fn divide_pair(a: vec2u, b: vec2u) -> vec4u {
    if all(b == vec2u()) { return vec4u(); }
    if (a.y | b.y) == 0u { return vec4u(a.x / b.x, 0u, a.x % b.x, 0u); }
    var quotient = a;
    var rest = vec2u();
    for (var left = 64u + zero; left > 0u; left--) {
        rest = vec2u(funnel(rest.x, quotient.y, 1u), funnel(rest.y, rest.x, 1u));
        let fits = !less_pair(rest, b, false);
        rest = select(rest, add_pair(rest, neg_pair(b)), fits);
        quotient = vec2u((quotient.x << 1u) | u32(fits), funnel(quotient.y, quotient.x, 1u));
    }
    return vec4u(quotient, rest);
}

fn div_pair(a: vec2u, b: vec2u, is_signed: bool) -> vec2u {
    let size = divide_pair(abs_pair(a, is_signed), abs_pair(b, is_signed)).xy;
    return select(size, neg_pair(size), is_negative_pair(a ^ b, is_signed));
}

fn rem_pair(a: vec2u, b: vec2u, is_signed: bool) -> vec2u {
    let size = divide_pair(abs_pair(a, is_signed), abs_pair(b, is_signed)).zw;
    return select(size, neg_pair(size), is_negative_pair(a, is_signed));
}

// Rounds once: the lowest of the leading 32 bits stands for all that follow them.
fn float_of_pair(x: vec2u, is_signed: bool) -> f32 {
    let size = abs_pair(x, is_signed);
    let spare = countLeadingZeros(size.y) & 31u;
    let digits = funnel(size.y, size.x, spare) | u32((size.x << spare) != 0u);
    let result = select(scaled(f32(digits), 32 - i32(spare)), f32(size.x), size.y == 0u);
    return select(result, -result, is_negative_pair(x, is_signed));
}

fn pair_of_float(x: f32) -> vec2u {
    let parts = digits_and_exponent(x);
    let up = shift_left_pair(vec2u(parts.x, 0u), vec2u(parts.y - 150u, 0u));
    let size = select(up, vec2u(parts.x >> min(150u - parts.y, 31u), 0u), parts.y < 150u);
    let whole = select(size, neg_pair(size), has_minus(x));
    return select(whole, vec2u(0u, 0x80000000u), parts.y > 190u);
}
