"""TRL's and transformers' side. It runs in their environment, which has no Paddle."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
import trl
from datasets import Dataset

from speed_parts import shared

Work = dict[str, Any]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def load_model(work: Work) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(work["model"], dtype=torch.float32).to(DEVICE)


def lora(work: Work) -> Any:
    options = {"lora_alpha": 32, "target_modules": work["lora_modules"], "task_type": "CAUSAL_LM"}
    if work["lora_experts"]:
        options["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    return peft.LoraConfig(r=work["lora_rank"], **options) if work["lora_rank"] else None


def encode(tokenizer: Any, rows: list[dict[str, Any]]) -> Any:
    options = {"add_generation_prompt": True, "padding": True, "return_dict": True, "return_tensors": "pt"}
    return tokenizer.apply_chat_template([row["prompt"] for row in rows], **options).to(DEVICE)


def probe(channel: shared.Channel, tokenizer: Any) -> None:
    """Time the one part of a step that the micro-batch size affects: passes over sequences of the work's shape."""
    work, model = channel.work, load_model(channel.work)
    model = peft.get_peft_model(model, lora(work)) if work["lora_rank"] else model
    kept, length = work["new_tokens"], encode(tokenizer, work["rows"][: work["prompts"]])["input_ids"].shape[1]
    seconds = {}
    for size in [1, *work["peer_micro_batches"]]:  # the first warms up
        ids = torch.randint(model.config.vocab_size, (size, length + kept), device=DEVICE)
        started = now()
        logits = model(ids, logits_to_keep=kept, use_cache=False).logits
        trl.trainer.utils.selective_log_softmax(logits, ids[:, -kept:]).sum().backward()
        seconds[size] = round((now() - started) / size, 3)
    channel.report({size: seconds[size] for size in work["peer_micro_batches"]})


class Stopwatch(transformers.TrainerCallback):
    def __init__(self, channel: shared.Channel, trainer: Any) -> None:
        self._channel, self._trainer, self._spent = channel, trainer, Counter[str]()
        self._tokens, self._started = 0, 0.0
        generate = self._timed(trainer._generate, "rollout")

        def generate_and_count(*arguments: Any, **options: Any) -> Any:
            result = generate(*arguments, **options)
            self._tokens = sum(map(len, result[1]))
            return result

        trainer._generate = generate_and_count
        trainer._generate_and_score_completions = self._timed(trainer._generate_and_score_completions, "preparing")

    def _timed(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            started = now()
            result = function(*arguments, **options)
            self._spent[name] += now() - started
            return result

        return timed

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._spent.clear()
        self._started = now()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        seconds, rollout, preparing = now() - self._started, self._spent["rollout"], self._spent["preparing"]
        phases = {"rollout": rollout, "reference": preparing - rollout, "update": seconds - preparing}
        message, work = {"seconds": seconds, "tokens": self._tokens, "phases": phases}, self._channel.work
        if "eval_rows" in work and state.global_step % work["eval_every"] == 0:
            message["accuracy"] = self._accuracy(work["eval_rows"], work["new_tokens"])
        self._channel.report(message)

    def _accuracy(self, rows: list[dict[str, Any]], new_tokens: int) -> float:
        tokenizer = self._trainer.processing_class
        prompts = encode(tokenizer, rows)
        ids = self._trainer.model.generate(**prompts, do_sample=False, max_new_tokens=new_tokens, use_cache=True)
        texts = tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
        return sum(shared.right_result(texts, [row["label"] for row in rows])) / len(rows)


def common_settings(work: Work) -> dict[str, Any]:
    return {
        "output_dir": work["output_dir"],
        "use_cpu": DEVICE == "cpu",
        "bf16": False,
        "gradient_checkpointing": False,
        "model_init_kwargs": {"dtype": torch.float32},
        "per_device_train_batch_size": work["peer_micro_batch"],
        "learning_rate": work["lr"],
        "lr_scheduler_type": "constant",
        "max_steps": work["steps"],
        "save_strategy": "no",
        "report_to": "none",
    }


def train(channel: shared.Channel, tokenizer: Any) -> None:
    work = channel.work
    config = trl.GRPOConfig(
        **common_settings(work),
        gradient_accumulation_steps=work["prompts"] * work["samples"] // work["peer_micro_batch"],
        num_generations=work["samples"],
        max_completion_length=work["new_tokens"],
        generation_kwargs={"min_new_tokens": work["new_tokens"]} if work["fixed_length"] else None,
        beta=work["kl_coef"],
        scale_rewards="group" if work["estimator"] is None else "none",
    )
    trainer = trl.GRPOTrainer(
        model=work["model"],
        reward_funcs=getattr(shared, work["reward"]),
        args=config,
        train_dataset=Dataset.from_list(work["rows"]),
        processing_class=tokenizer,
        peft_config=lora(work),
    )
    trainer.add_callback(Stopwatch(channel, trainer))
    channel.report({"software": software(), "micro_batch": f"{work['peer_micro_batch']} sequences"})
    trainer.train()


class PairStopwatch(transformers.TrainerCallback):
    """The reference runs inside each of TRL's passes, so there is one phase."""

    def __init__(self, channel: shared.Channel) -> None:
        self._channel, self._started, self._seconds, self._tokens = channel, 0.0, 0.0, 0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._seconds = now() - self._started

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            tokens, self._tokens = logs["num_tokens"] - self._tokens, int(logs["num_tokens"])
            figures = {"seconds": self._seconds, "tokens": tokens, "loss": logs["loss"]}
            self._channel.report({**figures, "phases": {"update": self._seconds}})


def prefer(channel: shared.Channel, tokenizer: Any) -> None:
    work = channel.work
    config = trl.DPOConfig(
        **common_settings(work),
        gradient_accumulation_steps=work["prompts"] // work["peer_micro_batch"],
        max_length=2048,
        logging_steps=1,
    )
    rows, watch = Dataset.from_list(work["rows"]), PairStopwatch(channel)
    trainer = trl.DPOTrainer(
        work["model"], args=config, train_dataset=rows, processing_class=tokenizer, callbacks=[watch]
    )
    channel.report({"software": software(), "micro_batch": f"{2 * work['peer_micro_batch']} sequences"})
    trainer.train()


def generate(channel: shared.Channel, tokenizer: Any) -> None:
    work, model = channel.work, load_model(channel.work)
    stops = shared.stop_tokens(model.config.vocab_size, work["stop_one_in"])
    rows = [row for row in work["rows"] for _ in range(work["samples"])]
    options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "eos_token_id": stops}
    torch.manual_seed(0)
    channel.report({"software": software()})
    for _ in range(work["steps"]):
        started, lengths = now(), []
        for first in range(0, len(rows), work["at_once"]):
            prompts = encode(tokenizer, rows[first : first + work["at_once"]])
            ids = model.generate(**prompts, max_new_tokens=work["new_tokens"], **options)
            ended = torch.isin(ids[:, prompts["input_ids"].shape[1] :].cpu(), torch.tensor(stops))
            lengths += torch.where(ended.any(1), ended.int().argmax(1) + 1, ended.shape[1]).tolist()
        seconds = now() - started
        lengths.sort()
        spread = [lengths[0], lengths[len(lengths) // 2], lengths[-1]]
        channel.report({"seconds": seconds, "tokens": sum(lengths), "phases": {"rollout": seconds}, "lengths": spread})


def software() -> str:
    versions = (f"{module.__name__} {module.__version__}" for module in (trl, transformers, peft, torch))
    return f"{', '.join(versions)} on {DEVICE}"


def main() -> None:
    channel = shared.Channel()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(channel.work["model"], padding_side="left")
    {"probe": probe, "train": train, "dpo": prefer, "generate": generate}[channel.work["kind"]](channel, tokenizer)


if __name__ == "__main__":
    main()
