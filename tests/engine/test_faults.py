"""What goes wrong around the commands gets one line: damaged files, the hub, a full disk and sizes past the limits."""

import json
import os
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from dflash_engine.cli.main import main
from tests.support import run_python
from tests.support.targets import save_byte_tokenizer, save_drafter, save_target

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


@pytest.fixture
def folder(tmp_path):
    save_target(tmp_path / "target", vocab_size=256)
    save_byte_tokenizer(tmp_path / "target")
    save_drafter(tmp_path / "drafter", vocab_size=256)
    (tmp_path / "prompts.txt").write_text("One?\nTwo?\nThree?\n")
    return tmp_path


def generate(folder, *more):
    return ["generate", "--target", f"{folder}/target", "--drafter", f"{folder}/drafter", "--device", "cpu", *more]


def refusal(capsys, arguments):
    capsys.readouterr()
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("model", ["target", "drafter"])
@pytest.mark.parametrize("kept", [0, 100, -100, POINTER])
def test_damaged_weights(folder, capsys, model, kept):
    weights = folder / model / "model.safetensors"
    weights.write_bytes(kept if kept is POINTER else weights.read_bytes()[:kept])
    line = refusal(capsys, generate(folder))
    assert "cut short, or a Git LFS pointer" in line and str(weights.parent) in line


def test_half_of_a_character(folder, capsys):
    (folder / "cut.jsonl").write_text('"fine"\n"an emoji cut in two \\ud83d"')
    assert "line 2: it is not valid Unicode" in refusal(capsys, generate(folder, "--prompts", f"{folder}/cut.jsonl"))


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(("offline", "message"), [("0", "there is no such model"), ("1", "cannot be reached")])
def test_a_wrong_hub_id_and_no_network(tmp_path, offline, message):
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        variables |= {"HF_HUB_OFFLINE": offline, "HF_HUB_ETAG_TIMEOUT": "1500000000"}
        command = [sys.executable, "-m", "dflash_engine", "inspect", "nobody/nothing"]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
        hub.shutdown()
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "nobody/nothing" in line and message in line


FULL_DISK = """
import resource, signal, sys
from dflash_engine.cli.main import main
sys.stderr, arguments = sys.stdout, sys.argv[1:]
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
print(main(arguments))
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
print(main(arguments))
"""


def test_a_full_disk_stops_training_with_one_line_and_it_goes_on_once_there_is_room(folder):
    paths = "--target", folder / "target", "--prompts", folder / "prompts.txt", "--out", folder / "out"
    options = "--steps", "1", "--max-tokens", "9", "--device", "cpu"
    line, status, *_, later = run_python("-c", FULL_DISK, "train", *paths, *options).splitlines()
    assert "cannot write" in line and "File too large" in line
    assert (status, later) == ("1", "0")
    assert not list(folder.glob("out/**/.*"))
    assert len({(folder / "out" / name).stat().st_mode for name in ("model.safetensors", "config.json")}) == 1


UNDER_A_CAP = """
import json, resource, sys, torch
from dflash_engine import LLM, Capacity, UsageError
from dflash_engine.training.options import Training
folder = sys.argv[1]
def llm(target="target", drafter="drafter", **options):
    return LLM(f"{folder}/{target}", f"{folder}/{drafter}", **{"device": "cpu", "kv_cache_tokens": 512} | options)
small, text = llm(), "word " * 10**7
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.RLIM_INFINITY))
for case in json.loads(sys.argv[2]):
    try:
        print("accepted", eval(case))
    except UsageError as error:
        print(error)
"""


def test_past_a_limit_nothing_is_allocated(folder):
    cases = {
        "small.generate(text)": "50000000 characters",
        "small.chat([[{'role': 'user', 'content': text}]])": "the limit is 256 tokens",
        "small.generate([[1] * 10**6])": "1000000 tokens",
        "llm(max_num_seqs=10**9)": "max_num_seqs must be an integer from 1 to 4096",
        "llm(max_model_len=10**9)": "max_model_len must",
        "llm(kv_cache_tokens=10**9)": "kv_cache_tokens must",
        "llm(kv_cache_tokens=10**8)": "does not fit",
        "Capacity(max_requests=1, max_length=10**9, pool_tokens=1)": "max_length must",
        "Training(answers=10**9)": "answers must",
        "llm(drafter_overrides={'block_size': 10**6})": "block_size must",
    }
    for model in ("target", "drafter"):
        for key in ("num_hidden_layers", "hidden_size", "vocab_size"):
            path = shutil.copytree(folder / model, folder / f"{model}-{key}") / "config.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | {key: 10**9}))
            cases[f"llm({model}='{model}-{key}')"] = key
    lines = run_python("-c", UNDER_A_CAP, folder, json.dumps(list(cases)), CUDA_VISIBLE_DEVICES="").splitlines()
    assert [line for line, part in zip(lines, cases.values(), strict=True) if part not in line] == []
