"""Generated power curves."""

RANGES = [(125, 250), (100, 260), (100, 400), (200, 700), (150, 450), (60, 170)]


def random_curve(rng, step=25):
    """{limit: (time, power)} of a GPU with its own range, static power, scaling law and share of memory-bound work."""
    lowest, highest = rng.choice(RANGES)
    demand = rng.uniform(0.3, 1.1) * highest
    static = rng.uniform(0.15, 0.8) * min(lowest, demand)
    exponent, compute_share, sharpness = rng.uniform(1.5, 4), rng.uniform(0.4, 1), rng.uniform(4, 20)
    curve = {}
    for limit in range(highest, lowest - 1, -step):
        power = (demand**-sharpness + limit**-sharpness) ** (-1 / sharpness)
        compute_time = ((demand - static) / (power - static)) ** (1 / exponent)
        curve[limit] = 1 - compute_share + compute_share * compute_time, power
    return curve
