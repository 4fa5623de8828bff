"""A tiny model that is often right, and the rows that go with it."""

from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from tests.support.runs import merged
from tests.support.tiny import write_tiny_model

# Two in three are answered by "7".
QUESTIONS = [
    {"prompt": f"Q{number}{'?' * (number % 4)}", "label": "8" if number % 3 == 2 else "7", "level": 9 + number % 2}
    for number in range(12)
]
DEMONSTRATIONS = [{"prompt": f"Q{number}", "response": "7" + "!" * (number % 5)} for number in range(10)]
PAIRS = [
    {"prompt": f"Q{number}", "chosen": "yes" + "!" * (number % 3), "rejected": "no" + "." * (number % 4)}
    for number in range(10)
]
QUIET = {"loggers": [], "samples_per_step": 1000}


def write_answering_model(folder, answer="7"):
    """Whatever it is asked, it says `answer`, as one token, and stops: always if greedy, and else often."""
    write_tiny_model(folder, scale=0.03, tie_word_embeddings=False, vocab_size=264)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if tokenizer.token_to_id(answer) is None:
        tokenizer.add_tokens([answer])
        tokenizer.save(str(folder / "tokenizer.json"))
    token = tokenizer.token_to_id(answer)
    weights = load_file(folder / "model.safetensors")
    embeddings, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embeddings[:, 0] = 1
    embeddings[token, :2] = 0, 1
    head[token, 0] = head[2, 1] = 1.2
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def supervised(method, output_dir, model, **changes):
    base = {
        "method": method,
        "output_dir": str(output_dir),
        "actor": {"path": str(model)},
        "data": {"train": DEMONSTRATIONS if method == "sft" else PAIRS},
        "optimizer": {"lr": 1e-3},
        "train": {"steps": 3, "batch_size": 4},
        "logging": QUIET,
    }
    return merged(base, changes)


def distilling(output_dir, student, teacher, **changes):
    base = {
        "method": "distill",
        "output_dir": str(output_dir),
        "actor": {"path": str(student)},
        "teacher": teacher if isinstance(teacher, dict) else {"path": str(teacher)},
        "data": {"train": QUESTIONS},
        "rollout": {"prompts_per_step": 4, "max_new_tokens": 5},
        "optimizer": {"lr": 1e-3},
        "train": {"steps": 3},
        "logging": QUIET,
    }
    return merged(base, changes)


def generating(output_dir, model, **changes):
    base = {
        "output_dir": str(output_dir),
        "actor": {"path": str(model)},
        "data": {"train": QUESTIONS},
        "rewards": [{"type": "gsm8k"}],
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 4},
        "logging": QUIET,
    }
    return merged(base, changes)


def chat_ids(model, *turns):
    """The tiny models' template and tokenizer, without the code under test. Turns alternate from the user's."""
    roles = ["user", "assistant"] * len(turns)
    text = "".join(f"<|im_start|>{role}\n{turn}<|im_end|>\n" for role, turn in zip(roles, turns, strict=False))
    return Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids
