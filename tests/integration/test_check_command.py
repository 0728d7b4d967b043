"""`mechdx check` in a process of its own, where nothing else has imported the analyzers."""

import subprocess
import sys

from tests.support import tiny_stacks


def test_check_lists_each_stack_of_a_saved_model(tmp_path):
    for part in tiny_stacks.t5():
        part.save_pretrained(tmp_path)
    done = subprocess.run([sys.executable, "-m", "mechdx", "check", str(tmp_path)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    decoder, encoder = done.stdout.split("The stack 'encoder'")
    assert "cross_heads" in decoder and "cross_heads" not in encoder
    assert "causal_trace" in encoder.split("will run with stack='encoder':")[1]
