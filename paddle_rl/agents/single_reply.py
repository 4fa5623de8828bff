"""The simplest agent: one reply to the prompt."""

import numpy as np

from paddle_rl.agents.base import Agent, Policy
from paddle_rl.records import Prompt, Sample


class SingleReply(Agent):
    async def run(self, prompt: Prompt, policy: Policy) -> Sample:
        reply = await policy.generate(prompt.token_ids, is_last=True)
        return Sample(
            prompt=prompt,
            group=policy.group,
            index=policy.index,
            token_ids=reply.token_ids,
            logprobs=reply.logprobs,
            finish=reply.finish,
            train_mask=np.ones(len(reply.token_ids), bool),
            text=reply.text,
            raw_text=reply.raw_text,
            versions=reply.versions,
            routes=reply.routes,
        )
