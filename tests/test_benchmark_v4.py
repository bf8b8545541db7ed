"""The benchmark of a DeepSeek-V4 layer, at small sizes: our side passes its check, and wrong results do not."""

import pytest

from tests.v4 import SMALL_FLASH

torch = pytest.importorskip("torch")
pytest.importorskip("cupy")

from benchmarks.v4_layer import V4Layer  # noqa: E402


def step(case):
    torch.manual_seed(0)
    work = V4Layer(case, "cpu", **SMALL_FLASH)
    return work, work.ours(work.copies[0])


@pytest.mark.parametrize("sizes", ["3,1,1024", "70,1,512", "1,300,1024", "1,256,256"])
@pytest.mark.parametrize("ratio", [0, 4, 128])
def test_our_step_is_right_and_can_be_repeated(ratio, sizes):
    work, call = step(f"{ratio},{sizes}")
    work.check("cupymla", first := call())
    assert torch.equal(call().out, first.out)


@pytest.mark.parametrize("ratio", [0, 4, 128])
def test_another_history_is_noticed(ratio):
    work, call = step(f"{ratio},3,1,8192")
    outcome = call()
    for history in (work.window, *work.open_groups, *work.stored):
        history.neg_()
        with pytest.raises(ArithmeticError):
            work.check("peer", outcome)
        history.neg_()
    work.check("peer", outcome)


def test_wrong_results_are_noticed():
    work, call = step("4,3,1,1024")
    outcome = call()
    with_nan, repeated = outcome.out.clone(), outcome.chosen.clone()
    with_nan[1, 0], repeated[-1, 0] = torch.nan, repeated[-1, 1]
    for wrong in ({"out": with_nan}, {"out": 1.2 * outcome.out}, {"chosen": repeated}, {"chosen": outcome.chosen ^ 1}):
        with pytest.raises(ArithmeticError):
            work.check("peer", outcome._replace(**wrong))
    work.fill(outcome.caches)
    with pytest.raises(ArithmeticError, match="new compressed rows"):
        work.check("peer", outcome)
