import importlib.util

if not importlib.util.find_spec("vllm"):  # .ci/vllm installs it, and runs these tests
    collect_ignore_glob = ["test_*.py"]
