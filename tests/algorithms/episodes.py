"""Episodes made from plain numbers."""

import numpy as np
import paddle

from paddle_rl.algorithms import Algorithm, Weighed
from paddle_rl.config.algorithm import AlgorithmConfig
from paddle_rl.records import Episode, EpisodeSummary, Prompt, Sample, Score

MAX_NEW_TOKENS = 10


def algorithm(name="grpo", seed=0, **parts):
    return Algorithm(AlgorithmConfig(name=name, **parts), max_new_tokens=MAX_NEW_TOKENS, seed=seed)


def episode(reward, *, group=0, index=0, length=2, mask=None, finish="stop_token", kl=0.0, values=None, **fields):
    """`kl` is log π − log π_ref at each token."""
    mask = np.ones(length, bool) if mask is None else np.array(mask, bool)
    logprobs = np.full(len(mask), -1.0, np.float32)
    sample = Sample(Prompt(np.array([1])), group, index, np.ones(len(mask), np.int64), logprobs, finish, mask)
    values = np.zeros(len(mask)) if values is None else np.array(values)
    reference = logprobs - np.array(kl, np.float64)
    score = Score(reward, reward, parts={} if reward is None else {"only": reward})
    return Episode(sample, score, reference_logprobs=reference, values=values, **fields)


def group_of(rewards, **fields):
    return [episode(reward, index=index, **fields) for index, reward in enumerate(rewards)]


def summary(one):
    made = EpisodeSummary.of(one)
    made.has_advantage = one.advantages is not None and bool(one.advantages.any())
    return made


def weigh(subject, episodes, step=1):
    """On one rank, with the episodes themselves in the result."""
    held = {EpisodeSummary.of(one): one for one in episodes}
    kept, metrics = subject.weigh(subject.trainable(list(held)), held, lambda value: [value], step)
    return Weighed([held[one] for one in kept], metrics)


def random_episodes(seed=0, count=12):
    """Episodes ready for a loss, and for each its current log-probabilities, entropies and values.

    Responses drift from their old log-probabilities to different degrees, so that every kind of clip is met and missed.
    """
    random = np.random.default_rng(seed)
    episodes, current = [], []
    for index in range(count):
        length = int(random.integers(1, MAX_NEW_TOKENS + 1))
        mask = random.random(length) < 0.8
        mask[random.integers(length)] = True
        one = episode(0.0, index=index, mask=mask, kl=random.normal(0, 0.7, length), values=random.normal(size=length))
        one.old_logprobs = (one.sample.logprobs + random.normal(0, 0.5, length)).astype(np.float32)
        one.advantages = np.full(length, (-1) ** index * random.uniform(0.5, 2))
        one.returns = random.normal(size=length)
        drift = [0.0001, 0.9, -0.7][index % 3] * random.uniform(-0.5, 2.5, length)
        values = one.values + random.normal(0, 0.4, length)
        episodes.append(one)
        current.append(np.stack([one.old_logprobs + drift, random.uniform(0, 3, length), values]).astype(np.float32))
    return episodes, current


def loss_and_gradients(subject, episodes, current, *, size=None):
    """The loss, its gradient [3, tokens] and the metrics, in micro-batches of `size` episodes."""
    denominator, size = subject.denominator([summary(one) for one in episodes]), size or len(episodes)
    total, gradients, sums = 0.0, [], {}
    for start in range(0, len(episodes), size):
        inputs = paddle.to_tensor(np.concatenate(current[start : start + size], axis=1), stop_gradient=False)
        members = episodes[start : start + size]
        trained = paddle.to_tensor(np.flatnonzero(np.concatenate([one.sample.train_mask for one in members])))
        logprobs, entropy, values = inputs.index_select(trained, axis=1).unbind()
        losses = [subject.policy_loss(members, logprobs, entropy, denominator)]
        if subject.config.needs_critic:
            losses.append(subject.value_loss(members, values, denominator))
        value = sum(loss.value for loss in losses)
        value.backward()
        total += float(value)
        gradients.append(inputs.grad.numpy())
        for loss in losses:
            sums |= {key: sums.get(key, 0) + number for key, number in loss.sums.items()}
    return total, np.concatenate(gradients, axis=1), subject.summarise(sums)
