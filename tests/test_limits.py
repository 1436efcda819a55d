"""Input over a limit raises InputError before it exhausts memory, and an interrupted call stops cleanly."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sends signals")

SETUP_SCRIPT = """
import re, resource, numpy as np, pandas as pd, jaxsel
rng = np.random.default_rng(0)
def make_table(rows, columns):
    return pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x").assign(y=rng.normal(size=rows))
def make_factor_table(levels):
    labels = {name: [f"l{i}" for i in rng.integers(levels, size=20_000)] for name in "abc"}
    return make_table(20_000, 1).assign(**labels)
"""

EXPECTED_MESSAGES = {
    'select("y ~ .^4", make_table(9, 100))': "too many terms",
    'select("y ~ .:.:.", make_table(9, 300))': "too many terms",
    'select("y ~ " + "*".join(f"x{j}" for j in range(30)), make_table(9, 30))': "too many terms",
    'select("y ~ .", make_table(9, 5000), search="forward")': "5,000 columns",
    'select("y ~ .", make_table(3, 50_001))': "50,001 terms",
    'select("y ~ .", make_table(40, 3000), search="exhaustive", max_size=5)': "max_size=",
    'select("y ~ a:b:c", make_factor_table(300))': "at least 26,730,899 columns",
    'select("y ~ C(2 * x0)", make_factor_table(2))': "20,000 levels",
    'select("y ~ .", make_table(400, 300), search="exhaustive")': "at most 256 columns",
    'select("y ~ .", make_table(400, 200), search="exhaustive", coef_penalty=1, max_size=10)': "allows no pruning",
    'vote("y ~ .", make_table(400, 300), draws=10**6)': "at most 256 columns",
    'vote("y ~ .", make_table(400, 200), candidates="all", max_size=10)': "too many models",
    'vote("y ~ .", make_table(40, 12), draws=10**6, top=1024)': "Lower draws or top",
    'vote("y ~ .", make_table(40, 10), draws=10**6, rules="schulze")': "Lower draws or top",
    'vote("y ~ .", make_table(40, 12), rules="schulze")': "at most 1,024 candidates",
    'vote("y ~ .", make_table(40, 3), draws=10**9)': "draws must be",
    "elect(np.zeros((9, 10**6)))": "the limit is 10,000",
    'average("y ~ .", make_table(200, 33), method="exact")': "exact",
    'average("I(y > 0) ~ .", make_table(20, 1400), family="binomial")': "1,000",
    'average("y ~ .", make_table(40, 3), top=10**6)': "top must be",
    'select("y ~ .", make_table(40, 3)).stability(10**6)': "100,000",
    'simulate("y ~ .", make_table(99, 3), n=9, replicates=10**10)': "replicates must be",
    'tune("y ~ .", make_table(99, 3), n=9, replicates=10**10)': "replicates must be",
    'estimate("y ~ 1", make_table(10**5, 1), fpc=10**7, variance="jackknife")': "exceeds the limit",
}

LIMITS_SCRIPT = f"""
jaxsel.elect(np.eye(2), rules="plurality"), jaxsel.vote, jaxsel.tune, jaxsel.estimate
used_bytes = 1024 * int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + 2**30,) * 2)
for call in {list(EXPECTED_MESSAGES)!r}:
    try:
        print("accepted", eval("jaxsel." + call))
    except jaxsel.InputError as error:
        print(error)
"""

INTERRUPT_SCRIPT = """
import os, signal
from jaxsel.regression.search.branch_and_bound import driver
from jaxsel.voting.streaming import pass_runner
signal.signal(signal.SIGINT, signal.default_int_handler)
def run_with_interrupt(module, kernel, function):
    original, calls = getattr(module, kernel), iter(range(10**9))
    def wrapper(*args, **options):
        if next(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return original(*args, **options)
    setattr(module, kernel, wrapper)
    try:
        function()
    except KeyboardInterrupt:
        print("stopped")
    setattr(module, kernel, original)
hard, easy = make_table(70, 60), make_table(200, 60)
easy["y"] += 3 * easy.x7
run_with_interrupt(driver, "_resume_one_search", lambda: jaxsel.select("y ~ .", hard, criterion="aic"))
print(jaxsel.select("y ~ .", easy, criterion=20).terms)
noise = make_table(30, 20)
run_with_interrupt(pass_runner, "count_tiles", lambda: jaxsel.vote("y ~ .", noise, candidates="all", rules="plurality"))
print(jaxsel.select("y ~ .", easy, criterion=20).terms)
"""


def run_script(script):
    """Return the script's output lines. The timeout only guards against a hang."""
    process = subprocess.run([sys.executable, "-c", SETUP_SCRIPT + script], capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


def test_input_over_a_limit_raises_within_one_gibibyte():
    for (call, expected), message in zip(EXPECTED_MESSAGES.items(), run_script(LIMITS_SCRIPT), strict=True):
        assert expected in message, call


def test_interrupt_stops_computation_and_next_call_is_correct():
    assert run_script(INTERRUPT_SCRIPT) == ["stopped", "['x7']"] * 2
