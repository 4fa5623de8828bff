"""Stop strings, with a model that says a fixed text and a real byte-level tokenizer."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_rl.config.rollout import RolloutConfig
from paddle_rl.engine import Engine, Request
from paddle_rl.kernels import CacheShape
from paddle_rl.rollout.generator import sampling_of
from paddle_rl.text.tokenizer import Tokenizer


def recite(tokenizer, script, **settings):
    model = SimpleNamespace(
        cache_shape=CacheShape(1, 1, 2, "float32", 16),
        state_shapes=[],
        architecture=SimpleNamespace(mixture=None, vocab_size=260),
        tensor_group=None,
        hidden_states=lambda ids, positions, *caches: paddle.to_tensor(positions[:, None]),
        logits=lambda positions: paddle.to_tensor(100 * np.eye(260, dtype="f")[script[positions.numpy()[:, 0]]]),
    )
    config = RolloutConfig(**{"max_new_tokens": len(script), **settings})
    engine, ended = Engine(model, tokenizer, max_sequences=1), {}
    engine.add(Request(np.array([9]), sampling_of(config), (0,)))
    while not engine.idle:
        ended |= engine.step()
    (sample,) = ended.values()
    np.testing.assert_array_equal(sample.token_ids, script[: len(sample.token_ids)])
    return sample


@pytest.mark.parametrize(
    ("script", "settings", "spoken", "text", "finish"),
    [
        ("a</x>b", {"stop": ["</x>"]}, "a</x>", "a</x>", "stop_string"),
        ("a</x>b", {"stop": ["</x>"], "keep_stop_string": False}, "a</x>", "a", "stop_string"),
        ("a</x>", {"stop": ["</x>"]}, "a</x>", "a</x>", "stop_string"),
        ("a</y>b", {"stop": ["</x>"]}, "a</y>b", "a</y>b", "length"),
        ("xaby", {"stop": ["y", "ab"]}, "xab", "xab", "stop_string"),
        (
            "你好呀世界你好。再见",
            {"stop": ["好。"], "keep_stop_string": False},
            "你好呀世界你好。",
            "你好呀世界你",
            "stop_string",
        ),
        (
            "a.b.cd.e",
            {"stop": ["."], "min_new_tokens": 5, "keep_stop_string": False},
            "a.b.cd.",
            "a.b.cd",
            "stop_string",
        ),
        ("a<|im_start|>b", {"stop": ["<|im_start|>"]}, "a<|im_start|>", "a", "stop_string"),
        ("ab<|im_end|>c.", {"stop": ["."]}, "ab<|im_end|>", "ab", "stop_token"),
        ("ab<|im_end|>", {}, "ab<|im_end|>", "ab", "stop_token"),
    ],
)
def test_where_a_response_ends(tiny_model, script, settings, spoken, text, finish):
    tokenizer = Tokenizer.load(tiny_model)
    sample = recite(tokenizer, tokenizer.encode(script, add_special_tokens=False), **settings)
    assert (sample.raw_text, sample.text, sample.finish) == (spoken, text, finish)


def test_a_stop_string_inside_a_token_cuts_the_text_and_keeps_the_token():
    pieces = ["4", "</", "x>\n\n", "more"]
    tokenizer = SimpleNamespace(
        stop_token_ids=frozenset(), decode=lambda ids, keep_special=False: "".join(pieces[i] for i in ids)
    )
    sample = recite(tokenizer, np.arange(4), stop=["</x>"])
    assert (len(sample.token_ids), sample.text, sample.raw_text) == (3, "4</x>", "4</x>\n\n")
