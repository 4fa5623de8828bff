"""A row's label, written as the reply that its rewards ask for."""

from collections.abc import Sequence

from paddle_rl.config.rewards import FormatRewardConfig, Gsm8kRewardConfig, RewardConfig
from paddle_rl.rewards import reasoning
from paddle_rl.rewards.base import Attempt
from paddle_rl.rewards.math_extraction import final_answer
from paddle_rl.rewards.rows import applies

_REASONING = "I know this one."


def label_reply(row: Attempt, rewards: Sequence[RewardConfig]) -> str | None:
    """What would follow the prefill. None for a row without a label."""
    rewards = [one for one in rewards if applies(one, row)]
    types = {one.type for one in rewards}
    answer = row.label
    if types & {"countdown", "blocksworld"}:  # their labels hold the problem
        answer = next((cell for cell in map(row.cell, ("response", "plan")) if isinstance(cell, str)), answer)
    if not answer:
        return None
    if reasoning.TAG.search(answer):  # a whole reply already
        return answer.removeprefix(row.prefill.strip())
    if "multiple_choice" in types and len(answer) <= 3:
        answer = answer.upper()
    if "math" in types and final_answer(answer) is None:
        answer = f"\\boxed{{{answer}}}"
    for one in rewards:
        if isinstance(one, Gsm8kRewardConfig) and one.strict and one.marker not in answer:
            answer = f"{one.marker} {answer.rpartition('####')[2].strip()}"
    tags = [one.tag for one in rewards if isinstance(one, FormatRewardConfig)] + ["think"] * ("knights_knaves" in types)
    if tags and "<answer>" not in answer:
        answer = f"<answer>\n{answer}\n</answer>\n"
    opened = list(reasoning.TAG.finditer(row.prefill))
    if opened and not reasoning.closes(opened[-1]):
        opening = opened[-1][0]
        return "\n" * (not row.prefill.endswith("\n")) + f"{_REASONING}\n{opening[0]}/{opening[1:]}\n{answer}"
    return f"<{tags[0]}>\n{_REASONING}\n</{tags[0]}>\n{answer}" if tags and not opened else answer
