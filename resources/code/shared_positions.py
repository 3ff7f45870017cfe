"""Position tables. Scripts of both frameworks copy these, and ONNX lowering calls them."""

import math


def compute_rotary_frequencies(
    dim,
    base=10_000.0,
    scaling=None,
    factor=1.0,
    original_length=8192,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    beta_fast=32.0,
    beta_slow=1.0,
    attention_factor=None,
    truncate=True,
):
    """Return each feature pair's angle per position, and the rotation's amplitude."""
    frequencies = [base ** (-2 * pair / dim) for pair in range(dim // 2)]
    # A frequency is unchanged where its ramp is 0, and divided by `factor` where it is 1.
    ramps, amplitude = [float(scaling == "linear")] * len(frequencies), 1.0
    turns = original_length / math.tau
    if scaling == "llama3":
        span = high_freq_factor - low_freq_factor
        ramps = [(high_freq_factor - turns * f) / span for f in frequencies]
    elif scaling == "yarn":
        low, high = (
            dim / 2 * math.log(turns / b, base) for b in (beta_fast, beta_slow)
        )
        if truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        ramps = [(pair - low) / (high - low or 0.001) for pair in range(dim // 2)]
        amplitude = attention_factor or 0.1 * math.log(max(factor, 1)) + 1
    scales = [1 + min(max(ramp, 0), 1) * (1 / factor - 1) for ramp in ramps]
    return [f * scale for f, scale in zip(frequencies, scales, strict=True)], amplitude


def compute_position_buckets(num_buckets, max_distance, bidirectional):
    """Return T5's bucket for each key offset from -max_distance to max_distance."""
    count = num_buckets // 2 if bidirectional else num_buckets
    exact = count // 2

    def to_float32(x):
        """Round as T5 does, which decides the boundaries between buckets."""
        mantissa, exponent = math.frexp(x)
        return math.ldexp(round(mantissa * 2**24), exponent - 24)

    buckets = list(range(exact))
    for distance in range(exact, max_distance + 1):
        level = to_float32(math.log(to_float32(distance / exact)))
        level = to_float32(level / to_float32(math.log(max_distance / exact)))
        buckets.append(min(exact + int(to_float32(level * (count - exact))), count - 1))
    later = [count + bucket if bidirectional else 0 for bucket in buckets[1:]]
    return buckets[::-1] + later
