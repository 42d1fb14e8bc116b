// Functions of float64, of which a driver has only arithmetic. The fits are those of the CPU's kernels.

fn double_of(bits: u64) -> f64 { return bitcast<f64>(bits ^ u64(zero)); }

fn infinity_f64() -> f64 { return double_of(0x7ff0000000000000lu); }

fn not_a_number_f64() -> f64 { return double_of(0x7ff8000000000000lu); }

fn is_finite_f64(x: f64) -> bool { return bitcast<u64>(abs_f64(x)) < 0x7ff0000000000000lu; }

fn has_minus_f64(x: f64) -> bool { return bitcast<i64>(x) < 0li; }

fn with_sign_f64(size: f64, of_x: f64) -> f64 {
    return select(abs_f64(size), neg_f64(abs_f64(size)), has_minus_f64(of_x));
}

fn unless_nan_f64(result: f64, x: f64) -> f64 { return select(result, x, is_nan_f64(x)); }

// Mesa's software driver loses the sign of a zero in its own. From 2^52 on, all floats are whole.
fn round_f64(x: f64) -> f64 {
    let limit = double_of(0x4330000000000000lu);
    return select(x, with_sign_f64(kept_f64(abs_f64(x) + limit) - limit, x), abs_f64(x) < limit);
}

fn floor_f64(x: f64) -> f64 { return select(round_f64(x), round_f64(x) - 1.0lf, round_f64(x) > x); }

fn ceil_f64(x: f64) -> f64 { return neg_f64(floor_f64(neg_f64(x))); }

fn two_to_the(n: i32) -> f64 { return bitcast<f64>(u64(u32(n + 1023)) << 52u); }

// exp(x - n * ln(2)) - 1, where `n` is the nearest whole number of doublings.
fn expm1_reduced_f64(x: f64, n: f64) -> f64 {
    let r = kept_f64(kept_f64(x - n * 0.6931471803691238lf) - n * 1.9082149292705877e-10lf);
    var fit = 2.091477283224809e-09lf;
    fit = fit * r + 2.510533724466521e-08lf;
    fit = fit * r + 2.755727343657049e-07lf;
    fit = fit * r + 2.755725511097889e-06lf;
    fit = fit * r + 2.480158732571076e-05lf;
    fit = fit * r + 0.00019841269875048905lf;
    fit = fit * r + 0.0013888888888883703lf;
    fit = fit * r + 0.00833333333332607lf;
    fit = fit * r + 0.04166666666666667lf;
    fit = fit * r + 0.1666666666666667lf;
    fit = fit * r + 0.5lf;
    return kept_f64(r + r * r * fit);
}

// exp(x) * 2^doublings.
fn scaled_exp_f64(x: f64, doublings: i32) -> f64 {
    let bounded = min(max(x, -750.0lf), 711.0lf);
    let n = round(bounded * 1.4426950408889634lf);
    let first = i32(n) >> 1u;
    let part = kept_f64((1.0lf + expm1_reduced_f64(bounded, n)) * two_to_the(first));
    return unless_nan_f64(part * two_to_the(i32(n) - first + doublings), x);
}

fn exp_f64(x: f64) -> f64 { return scaled_exp_f64(x, 0); }

fn expm1_f64(x: f64) -> f64 {
    let bounded = min(max(x, -40.0lf), 710.0lf);
    let n = round(bounded * 1.4426950408889634lf);
    let power = two_to_the(i32(n) - 1);
    let halved = kept_f64(power * expm1_reduced_f64(bounded, n) + kept_f64(power - 0.5lf));
    return select(halved + halved, x, is_nan_f64(x) | (abs_f64(x) < 1e-18lf));
}

fn sinh_f64(x: f64) -> f64 {
    let size = abs_f64(x);
    let grown = expm1_f64(size);
    let near = 0.5lf * (grown + grown / (grown + 1.0lf));
    return with_sign_f64(select(near, scaled_exp_f64(size, -1), size > 20.0lf), x);
}

fn cosh_f64(x: f64) -> f64 {
    let halved = scaled_exp_f64(abs_f64(x), -1);
    return halved + 0.25lf / halved;
}

fn tanh_f64(x: f64) -> f64 {
    let grown = expm1_f64(2.0lf * min(abs_f64(x), 20.0lf));
    return unless_nan_f64(with_sign_f64(grown / (grown + 2.0lf), x), x);
}

fn log_f64(x: f64) -> f64 {
    let size = bitcast<u64>(abs_f64(x));
    let is_subnormal = size < (1lu << 52u);
    let bits = select(size, bitcast<u64>(f64(size)), is_subnormal) + 0x95f619980c433lu;
    let n = f64(i32(bits >> 52u) - select(1023, 2097, is_subnormal));
    let f = kept_f64(bitcast<f64>((bits & 0xffffffffffffflu) + 0x3fe6a09e667f3bcdlu) - 1.0lf);
    let s = f / (f + 2.0lf);
    let q = s * s;
    var fit = 0.14616576421644387lf;
    fit = fit * q + 0.15331711346672997lf;
    fit = fit * q + 0.18182889433757515lf;
    fit = fit * q + 0.22222211130560726lf;
    fit = fit * q + 0.28571428626001427lf;
    fit = fit * q + 0.3999999999989945lf;
    fit = fit * q + 0.666666666666667lf;
    let small = kept_f64(kept_f64(s * (fit * q - f) + n * 1.9082149292705877e-10lf) + f);
    let result = select(x, small + n * 0.6931471803691238lf, is_finite_f64(x));
    return select(select(result, not_a_number_f64(), has_minus_f64(x)), -infinity_f64(), size == 0lu);
}

fn log1p_f64(x: f64) -> f64 {
    let rounded = kept_f64(x + 1.0lf);
    let lost = (x - kept_f64(rounded - 1.0lf)) / rounded;
    let result = log_f64(rounded) + select(0.0lf, lost, is_finite_f64(lost));
    return select(result, x, is_nan_f64(x) | (abs_f64(x) < 1e-18lf));
}

// As `log_of_sum`.
fn log_of_sum_f64(x: f64, less_one: f64) -> f64 {
    let is_large = abs_f64(x) > 1e16lf;
    return log1p_f64(select(less_one, x, is_large)) + select(0.0lf, 0.6931471805599453lf, is_large);
}

fn asinh_f64(x: f64) -> f64 {
    let size = abs_f64(x);
    return with_sign_f64(log_of_sum_f64(size, size + x * x / (sqrt(x * x + 1.0lf) + 1.0lf)), x);
}

fn acosh_f64(x: f64) -> f64 {
    let above = kept_f64(x - 1.0lf);
    let result = log_of_sum_f64(x, above + sqrt(above * (x + 1.0lf)));
    return select(result, not_a_number_f64(), x < 1.0lf);
}

fn atanh_f64(x: f64) -> f64 {
    let size = abs_f64(x);
    let result = with_sign_f64(0.5lf * log1p_f64((size + size) / (1.0lf - size)), x);
    return select(result, not_a_number_f64(), size > 1.0lf);
}

fn mul_high_u64(a: u64, b: u64) -> u64 {
    let low = 0xfffffffflu;
    let first = (a >> 32u) * (b & low) + (((a & low) * (b & low)) >> 32u);
    let second = (a & low) * (b >> 32u) + (first & low);
    return (a >> 32u) * (b >> 32u) + (first >> 32u) + (second >> 32u);
}

fn funnel_u64(high: u64, low: u64, by: u32) -> u64 { return (high << by) | ((low >> 1u) >> (63u - by)); }

// As `reduce_angle`.
fn reduce_angle_f64(x: f64) -> vec2<f64> {
    var bits = array(
        0x0000000000000000lu, 0xa2f9836e4e441529lu, 0xfc2757d1f534ddc0lu, 0xdb6295993c439041lu,
        0xfe5163abdebbc561lu, 0xb7246e3a424dd2e0lu, 0x06492eea09d1921clu, 0xfe1deb1cb129a73elu,
        0xe88235f52ebb4484lu, 0xe99c7026b45f7e41lu, 0x3991d639835339f4lu, 0x9c845f8bbdf9283blu,
        0x1ff897ffde05980flu, 0xef2f118b5a0a6d1flu, 0x6d367ecf27cb09b7lu, 0x4f463f669e5fea2dlu,
        0x7527bac7ebe5f17blu, 0x3d0739f78a5292ealu, 0x6bfb5fb11f8d5d08lu,
        0lu,
    );
    let size = bitcast<u64>(abs_f64(x));
    let digits = (size & 0xffffffffffffflu) | (1lu << 52u);
    let start = max(u32(size >> 52u), 1013u) - 1013u;
    let word = start >> 6u;
    let first = funnel_u64(bits[word], bits[word + 1u], start & 63u);
    let second = funnel_u64(bits[word + 1u], bits[word + 2u], start & 63u);
    let third = funnel_u64(bits[word + 2u], bits[word + 3u], start & 63u);
    let low = digits * second + mul_high_u64(digits, third);
    let turns = digits * first + mul_high_u64(digits, second) + select(0lu, 1lu, low < digits * second);
    let quadrant = (turns + (1lu << 61u)) >> 62u;
    let high = bitcast<i64>(turns - (quadrant << 62u) + (low >> 63u));
    let rest = kept_f64(f64(high) + f64(bitcast<i64>(low)) * two_to_the(-64)) * two_to_the(-62);
    let reduced = vec2(rest * 1.5707963267948966lf, f64(u32(quadrant)));
    let result = select(reduced, vec2(abs_f64(x), 0.0lf), abs_f64(x) < 0.785lf);
    return select(vec2(not_a_number_f64(), 0.0lf), result, is_finite_f64(x));
}

fn sine_near_zero_f64(r: f64) -> f64 {
    let q = r * r;
    var fit = 1.5918095236696272e-10lf;
    fit = fit * q - 2.5051131372218632e-08lf;
    fit = fit * q + 2.7557316100283695e-06lf;
    fit = fit * q - 0.000198412698367542lf;
    fit = fit * q + 0.008333333333330946lf;
    fit = fit * q - 0.16666666666666666lf;
    return r + r * q * fit;
}

fn sine_in_quadrant_f64(r: f64, quadrant: u32) -> f64 {
    let q = r * r;
    var fit = -1.1382611119025631e-11lf;
    fit = fit * q + 2.087614597263508e-09lf;
    fit = fit * q - 2.755731727031051e-07lf;
    fit = fit * q + 2.480158729876295e-05lf;
    fit = fit * q - 0.0013888888888887395lf;
    fit = fit * q + 0.041666666666666664lf;
    fit = fit * q - 0.5lf;
    fit = fit * q + 1.0lf;
    let result = select(sine_near_zero_f64(r), fit, (quadrant & 1u) != 0u);
    return select(result, neg_f64(result), (quadrant & 2u) != 0u);
}

fn sin_f64(x: f64) -> f64 {
    let angle = reduce_angle_f64(x);
    return sine_in_quadrant_f64(angle.x, u32(angle.y) + select(0u, 2u, has_minus_f64(x)));
}

fn cos_f64(x: f64) -> f64 {
    let angle = reduce_angle_f64(x);
    return sine_in_quadrant_f64(angle.x, u32(angle.y) + 1u);
}

fn tan_f64(x: f64) -> f64 { return sin_f64(x) / cos_f64(x); }

fn atan2_f64(y: f64, x: f64) -> f64 {
    let rise = abs_f64(y);
    let run = abs_f64(x);
    let s = select(min(rise, run) / max(rise, run), select(0.0lf, 1.0lf, rise > 0.0lf), rise == run);
    let q = s * s;
    var fit = -1.1832505417555692e-05lf;
    fit = fit * q + 0.0001368724853148122lf;
    fit = fit * q - 0.0007518472526973822lf;
    fit = fit * q + 0.002622977891906089lf;
    fit = fit * q - 0.006575683344151699lf;
    fit = fit * q + 0.012756172907694298lf;
    fit = fit * q - 0.020238706986393514lf;
    fit = fit * q + 0.027567942297344678lf;
    fit = fit * q - 0.033750132001619734lf;
    fit = fit * q + 0.03872640214042632lf;
    fit = fit * q - 0.04308119655330471lf;
    fit = fit * q + 0.04752086773576656lf;
    fit = fit * q - 0.05261265735709454lf;
    fit = fit * q + 0.05882074956371294lf;
    fit = fit * q - 0.06666636435777692lf;
    fit = fit * q + 0.07692305354678655lf;
    fit = fit * q - 0.09090908969557403lf;
    fit = fit * q + 0.11111111107234799lf;
    fit = fit * q - 0.14285714285648404lf;
    fit = fit * q + 0.19999999999999554lf;
    fit = fit * q - 0.3333333333333333lf;
    var angle = kept_f64(s + s * q * fit);
    angle = kept_f64(select(angle, 1.5707963267948966lf - angle, rise > run));
    angle = select(angle, 3.141592653589793lf - angle, has_minus_f64(x));
    return unless_nan_f64(unless_nan_f64(with_sign_f64(angle, y), x), y);
}

fn atan_f64(x: f64) -> f64 { return atan2_f64(x, 1.0lf); }

fn other_side_f64(x: f64) -> f64 {
    let side = sqrt(kept_f64(1.0lf - x) * kept_f64(1.0lf + x));
    return select(side, not_a_number_f64(), abs_f64(x) > 1.0lf);
}

fn asin_f64(x: f64) -> f64 { return atan2_f64(x, other_side_f64(x)); }

fn acos_f64(x: f64) -> f64 { return atan2_f64(other_side_f64(x), x); }
