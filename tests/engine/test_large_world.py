"""One rank of a simulated world of 512, as the benchmark runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
_SCRIPT = "import cluster, json, pathlib; print(json.dumps(cluster.measure(512, 8192, 2000, pathlib.Path('model'))))"


def test_a_rank_decodes_only_its_own_group_and_receives_each_token_once(tmp_path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(BENCHMARKS), os.environ.get("PYTHONPATH", "")])}
    found = json.loads(subprocess.check_output([sys.executable, "-c", _SCRIPT], cwd=tmp_path, env=env).splitlines()[-1])
    assert found["decoded"] == 16
    assert found["payload"] <= found["received"] < 1.05 * found["payload"]
