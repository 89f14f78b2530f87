import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import openai

from tests.in_vllm.settings import ENGINE
from tests.support import STARTER

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_plain_output_and_the_acceptance_of_vllms_dflash():
    options = "--host vllm --speculation published --num-prompts 2 --concurrency 2 --max-tokens 24 --json"
    command = [sys.executable, "-m", "benchmarks.acceptance", *options.split(), "--vllm", json.dumps(ENGINE)]
    results = json.loads(subprocess.check_output([*command, "--drafter", STARTER]))["results"]
    assert results["dflash-engine"]["same_answers"] == "2 of 2"
    assert results["dflash-engine"]["tau"] >= results["vLLM, dflash"]["tau"] > 1.3


def test_an_openai_client_streams_and_the_metrics_are_served():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = ENGINE | {"speculative_config": {"method": "dflash_engine", "model": "auto"}, "max_num_seqs": 2}
    command = [Path(sys.executable).with_name("vllm"), "serve", NAME, "--host", "127.0.0.1", "--port", str(port)]
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        command += [flag] if value is True else [flag, value if isinstance(value, str) else json.dumps(value)]
    address, opener = f"http://127.0.0.1:{port}", build_opener(ProxyHandler({}))
    with subprocess.Popen(command) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                with suppress(OSError):
                    opener.open(f"{address}/health")
                    break
                time.sleep(1)
            direct = openai.DefaultHttpxClient(trust_env=False)
            chunks = openai.OpenAI(
                base_url=f"{address}/v1", api_key="none", http_client=direct
            ).chat.completions.create(
                model=NAME,
                messages=[{"role": "user", "content": "What is the capital of France?"}],
                temperature=0,
                max_tokens=8,
                stream=True,
            )
            pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
            metrics = opener.open(f"{address}/metrics").read().decode()
        finally:
            server.terminate()
    assert len(pieces) > 2
    assert "".join(pieces).startswith("The capital of France is Paris")
    assert 'dflash_engine:info{attention_backend="TORCH"' in metrics
    assert 'dflash_engine:fallbacks{backends="",engine="0"} 0.0' in metrics
    for name in ("dflash_engine:pool_bytes{", "vllm:kv_cache_usage_perc{", "num_accepted_tokens_per_pos_total{"):
        assert name in metrics
