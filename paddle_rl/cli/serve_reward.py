"""Serve rewards over HTTP, in PaddleNLP's and OpenRLHF's protocols."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from paddle_rl.cli import listening
from paddle_rl.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from fastapi import FastAPI

    from paddle_rl.config.rewards import ModelRewardConfig, RewardConfig
    from paddle_rl.rewards.server import TextScorer

_SETTINGS_VARIABLE = "PADDLE_RL_SERVER_SETTINGS"  # how worker processes get theirs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reward",
        action="append",
        required=True,
        help="a type (math), a function (file.py:name) or a reward as in a config ('{type: gsm8k, strict: true}'); "
        "repeat it for a weighted sum",
    )
    listening.add_arguments(parser, 8731)
    parser.add_argument("--workers", type=int, default=1, help="processes that answer requests (default: %(default)s)")
    parser.add_argument("--max-body-mb", type=float, default=64, help="largest request (default: %(default)s)")
    parser.add_argument("--max-batch", type=int, default=8192, help="most responses in one (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    listening.require_positive(args, "workers", "max_body_mb", "max_batch")
    rewards = _read_rewards(args.reward)
    listener, url = listening.listen(args)  # first, so that early requests wait for the rewards to load

    import uvicorn

    from paddle_rl.rewards import server

    settings = server.ServerSettings(
        rewards=rewards, token_env=args.token_env, max_body_mb=args.max_body_mb, max_batch=args.max_batch
    )
    # Built here too, so that a mistake is one message and not a crash in every worker.
    app: Any = server.create_app(settings, _load_model)
    if args.workers > 1:
        os.environ[_SETTINGS_VARIABLE] = settings.model_dump_json()
        app = f"{__name__}:create_worker_app"
    print(f"Serving at {url} (PaddleNLP's protocol) and {url}/get_reward (OpenRLHF's)", flush=True)
    uvicorn.run(
        app,
        factory=args.workers > 1,
        fd=listener.fileno(),
        workers=args.workers,
        log_level="warning",
        timeout_keep_alive=75,  # longer than our client keeps a connection
        timeout_graceful_shutdown=5,
    )
    return 0


def create_worker_app() -> "FastAPI":
    """Builds the server in one of uvicorn's worker processes."""
    from paddle_rl.rewards import server

    return server.create_app(server.ServerSettings.model_validate_json(os.environ[_SETTINGS_VARIABLE]), _load_model)


def _load_model(config: "ModelRewardConfig") -> "TextScorer":
    from paddle_rl.training.reward_model import load_text_scorer  # only now, so that other servers need no Paddle

    return load_text_scorer(config)


def _read_rewards(texts: list[str]) -> "list[RewardConfig]":
    import yaml
    from pydantic import TypeAdapter, ValidationError

    from paddle_rl.config.rewards import REWARD_TYPES, RewardConfig, reward_names
    from paddle_rl.config.yaml_text import parse_yaml

    rewards: list[RewardConfig] = []
    for text in texts:
        try:
            if text.lstrip().startswith("{"):
                fields, _ = parse_yaml(text)
            elif ":" in text or text.endswith(".py"):
                fields = {"type": "python", "function": text}
            elif text in REWARD_TYPES:
                fields = {"type": text}
            else:
                hint = did_you_mean(text, REWARD_TYPES)
                raise UserError(f"--reward: there is no '{text}'.{hint} The types are {', '.join(REWARD_TYPES)}.")
            rewards.append(TypeAdapter(RewardConfig).validate_python(fields))
            reward_names(rewards)
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"{key}: " for key in first["loc"][1:2])
            example = "'{type: length, target: 200}'"
            raise UserError(f"--reward {text}: {where}{first['msg']}. Settings are written like {example}.") from None
        except (yaml.YAMLError, ValueError) as error:
            raise UserError(f"--reward {text}: {' '.join(str(error).split())}") from None
    return rewards
