"""Print how often `compare` calls each simulated change equivalent, at 600 responses.

Run it with `python -m tests.comparison.power [SEED_COUNT [GROUP_SIZE]]`.
"""

import sys
from collections import Counter

import numpy as np

from rubricd.batch.comparison.summary import compare_files
from tests.comparison.judges import JUDGES, Simulation, build_result_file

CHANGES = ("rerun", "shift", "flips")


def compare_runs(judge, change, samples, seed, response_count=600, group_size=8):
    """`samples` has a count for each file. The shift is a third of the spread; 5% are flipped."""
    simulation = Simulation(judge, seed, response_count // group_size, group_size)
    a = simulation.judge_input(samples[0])
    b = simulation.judge_input(samples[1], flip_rate=0.05 if change == "flips" else 0)
    if change == "shift":
        b = simulation.shift_scores(b, 1 / 3)
    return compare_files(build_result_file(a), build_result_file(b))


def count_outcomes(judge, change, samples, seeds, **sizes):
    return Counter(compare_runs(judge, change, samples, seed, **sizes).outcome for seed in seeds)


def compute_least_error_rate(trial_count=2000, group_count=75, group_size=8, rule_count=3):
    """How often the best test that accepts 95% of `uniform`'s reruns also accepts flipped rules.

    The flips are added to a judge with 2.57% noise, so both pairs of files disagree on 9.5%. By the
    Neyman-Pearson lemma, the best test is the likelihood ratio, given each item's true pass rate.
    """
    rng, shape = np.random.default_rng(0), (trial_count, group_count * rule_count)
    pass_rates = rng.uniform(0.3, 0.95, shape)[..., None]

    def compute_probabilities(noise_a, noise_b):
        """Of the four pairs of verdicts. Reversing them gives those of an item that is not met."""
        if_met = np.outer([1 - noise_a, noise_a], [1 - noise_b, noise_b]).ravel()
        return pass_rates * if_met + (1 - pass_rates) * if_met[::-1]

    rerun = compute_probabilities(0.05, 0.05)
    flipped = compute_probabilities(0.0257, 0.05 + 0.9 * 0.0257)
    rerun_ratios, flipped_ratios = (
        (rng.multinomial(group_size, probabilities) * np.log(flipped / rerun)).sum((1, 2))
        for probabilities in (rerun, flipped)
    )
    return np.mean(flipped_ratios <= np.quantile(rerun_ratios, 0.95))


def print_table(seed_count=200, group_size=8):
    print("judge, samples: equivalent/different for", *CHANGES)
    seeds = range(1000, 1000 + seed_count)
    for judge in JUDGES:
        for samples in ((1, 1), (2, 1)):
            cells = []
            for change in CHANGES[: 2 if judge == "principles" else 3]:
                counts = count_outcomes(judge, change, samples, seeds, group_size=group_size)
                shares = (counts[outcome] / seed_count for outcome in ("equivalent", "different"))
                cells.append("{:6.1%}/{:6.1%}".format(*shares))
            print(f"{judge:11}", samples, *cells, sep="  ", flush=True)


if __name__ == "__main__":
    print(f"uniform, 1 sample: any test accepts {compute_least_error_rate():.0%} of flips or more")
    print_table(*map(int, sys.argv[1:]))
