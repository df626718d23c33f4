"""A seeded sample of ONNX's own operator tests. benchmarks.conformance.onnx_nodes runs them all."""

import random

from testbed.onnx_conformance import Outcome, all_cases, is_ordinary, judge


def test_a_sample_passes_or_is_refused():
    cases = random.Random(0).sample([case for case in all_cases() if is_ordinary(case)], 40)
    verdicts = {case.name: judge(case) for case in cases}
    failed = {name: v for name, v in verdicts.items() if v[0] is not Outcome.PASSED}
    assert all(outcome is Outcome.REFUSED for outcome, _ in failed.values()), failed
    assert len(failed) <= 0.2 * len(cases), failed
