from benchmarks import engines

from tests.vllm import engine, on_cpu

TINY = {"num_hidden_layers": 1, "hidden_size": 128, "q_lora_rank": 32, "intermediate_size": 64, "vocab_size": 64}


def test_engines_are_timed_and_a_peer_that_cannot_start_is_named(monkeypatch):
    for name, value in engine.OFFLINE.items():
        monkeypatch.setenv(name, value)
    options = on_cpu.OPTIONS | {"max_model_len": 256, "max_num_seqs": 2, "kv_cache_memory_bytes": 2**20}
    model = engines.Model(engines.MODELS["V3"].config | TINY, ("NO_SUCH",), 2, options)
    cases = "V3,decode,2,~9", "V3,first token,1,20", "V3,decode,1,5"
    measured = engines.measure(model, cases, on_cpu.install)
    assert [list(measured.times[case]) for case in cases] == [["CUPYMLA"]] * 3
    attention = 128 * (32 + 576) + 16 * (32 * 192 + 512 * 256 + 128 * 128)
    assert measured.weights == attention + 3 * 128 * 64 + 128 * 64
    assert [each.partition(":")[0] for each in measured.failures] == ["NO_SUCH did not start"]


def test_every_case_fits_its_engine():
    for case in engines.CASES:
        work = engines.Workload.of(case)
        config, _, _, options = engines.MODELS[work.model]
        row_bytes = config["num_hidden_layers"] * (1152 + 132 * ("index_topk" in config))
        assert sum(length + 500 for length in work.lengths) * row_bytes < options["kv_cache_memory_bytes"], case
        assert max(work.lengths) + 500 < options["max_model_len"] and len(work.lengths) <= options["max_num_seqs"]
