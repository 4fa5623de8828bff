"""Pieces, packing and reshard plans, as arithmetic."""

import numpy as np
import pytest

from paddle_rl.config.models import LoraConfig
from paddle_rl.models.architecture import Architecture
from paddle_rl.models.spec import ModelSpec
from paddle_rl.parallel.layout import Layout, Place
from paddle_rl.parallel.reshard_plan import plan_reshard

SMALL = {"model_type": "qwen2", "vocab_size": 37, "hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
LLAMA_70B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}


class Numbered:
    """Every element of every weight has a number of its own."""

    def __init__(self, spec):
        self.weights, start = {}, 1
        for name, weight in spec.whole_weights().items():
            self.weights[name], start = np.arange(start, start + weight.size).reshape(weight.whole), start + weight.size

    def read(self, name, rows, columns):
        return self.weights[name][np.ix_(rows, columns)]


def stored_layouts(spec, layout, rank):
    layouts = spec.layouts(layout.place(rank))
    for key, one in layouts.items():
        seat = layout.seat(rank, of_experts=one.of_experts)
        if seat.sharding_stage == 3:
            layouts[key] = one.flattened(seat.flat_range(one.size))
    return layouts


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=3, target_modules=["q_proj", "v_proj", "down_proj"])])
@pytest.mark.parametrize("rollout_tensor", [1, 2, 4])
@pytest.mark.parametrize(
    "layout",
    [
        Layout(4),
        Layout(1, 2, 1, 2),
        Layout(1, 3, 1, 4),
        Layout(2, 2, 2, 1, 2),
        Layout(1, 1, 4, 1, 3),
        Layout(1, 2, 3, 2, 3),
    ],
    ids=str,
)
def test_a_reshard_plan_delivers_each_trained_element_once_within_its_buckets(layout, rollout_tensor, lora):
    spec = ModelSpec(Architecture.from_settings(SMALL, ""), lora=lora)
    source, bucket, ranks = Numbered(spec), 200, range(layout.ranks)
    plan = plan_reshard(spec.layouts, layout, rollout_tensor, bucket)
    exchanges = [plan.exchanges(rank) for rank in ranks]
    held = [stored_layouts(spec, layout, rank) for rank in ranks]
    values = [{key: one.assemble(source, int) for key, one in layouts.items()} for layouts in held]
    for rank in ranks:
        wanted = {
            key: one for key, one in spec.layouts(Place(rollout_tensor, rank % rollout_tensor)).items() if one.trainable
        }
        filled = {key: np.zeros(one.shape, int) for key, one in wanted.items()}
        for number, exchange in enumerate(exchanges[rank]):
            messages = [*exchange.sends, *exchange.receives]
            assert sum(one.source.size for _, transfers in messages for one in transfers) <= bucket
            sent = [(other, some) for other in ranks for to, some in exchanges[other][number].sends if rank in to]
            assert sorted(sent, key=lambda one: one[0]) == sorted(exchange.receives, key=lambda one: one[0])
            for sender, transfers in [*exchange.receives, (rank, exchange.copies)]:
                for key, origin, target in transfers:
                    wanted[key].view(filled[key], target)[...] += held[sender][key].view(values[sender][key], origin)
        for key, one in wanted.items():
            np.testing.assert_array_equal(filled[key], one.assemble(source, int), err_msg=key)


def test_no_rank_of_256_receives_more_than_its_slice_of_a_70b_model():
    spec = ModelSpec(Architecture.from_settings(LLAMA_70B, ""))
    plan = plan_reshard(spec.layouts, Layout(1, 4, 8, 8, 1), 8, bucket_elements=2**27)
    for rank in 0, 77, 255:
        own = sum(one.size for one in spec.layouts(Place(8, rank % 8)).values())
        exchanges = plan.exchanges(rank)
        received = sum(one.target.size for step in exchanges for _, some in step.receives for one in some)
        assert received + sum(one.target.size for step in exchanges for one in step.copies) == own
        assert received < 0.8 * own  # its own stage is at hand
