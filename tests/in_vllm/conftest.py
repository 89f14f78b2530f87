"""These tests run in vLLM's own environment, which `.ci/vllm` makes."""

import os
import sys
from importlib.util import find_spec

from tests.in_vllm.settings import ENVIRONMENT

if os.environ.get("DFLASH_ENGINE_TEST_VLLM") == "1":
    assert find_spec("vllm")
    os.environ.update(ENVIRONMENT)
    sys.path.append(ENVIRONMENT["PYTHONPATH"])
else:
    collect_ignore_glob = ["test_*.py"]
