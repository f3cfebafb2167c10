import json

import pytest
import torch

from tests.support.folding import foldable
from tests.support.forks import two_ranks
from tests.support.models import flux

# Case -> what the second rank is warned of.
WARNINGS = {
    "broadcast": "",
    "broadcast_to_a_misfit": "",
    "replica": "",
    "folded_replica": "",
    "another_plan": "different plans",
    "other_weights": "different weights",
    "silence": "loaded from disk",
    "cut_off": "loaded from disk",
    "nccl_silence": "loaded from disk",
    "nccl_with_one_fatal_watchdog": "TORCH_NCCL_ASYNC_ERROR_HANDLING=2",
    "nccl_with_harmless_watchdogs": "",
}


@pytest.fixture(scope="module")
def outcomes(flux_folder, tmp_path_factory):
    other, model = tmp_path_factory.mktemp("other"), flux().to(torch.bfloat16)
    model.load_state_dict({name: tensor * 0.9 for name, tensor in model.state_dict().items()})
    model.save_pretrained(other, max_shard_size="200KB")
    foldable("MiniMax-H3").save_pretrained(h3 := tmp_path_factory.mktemp("h3"))
    printed = "".join(two_ranks("-m", "tests.support.two_ranks", flux_folder, other, h3))
    return {(case, rank): rest for case, rank, *rest in map(json.loads, printed.splitlines())}


@pytest.mark.slow
@pytest.mark.parametrize("case", WARNINGS)
def test_both_ranks_end_with_the_right_weights(outcomes, case):
    (first_is_right, _), (second_is_right, warning) = outcomes[case, 0], outcomes[case, 1]
    assert first_is_right
    assert second_is_right
    assert WARNINGS[case] in warning
    assert bool(warning) == bool(WARNINGS[case])
