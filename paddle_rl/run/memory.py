"""An estimate of a rank's memory in each phase, from the models' shapes alone. docs/distributed.md explains it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from paddle_rl.config.parallel import ParallelConfig
from paddle_rl.config.schema import Config
from paddle_rl.errors import UserError
from paddle_rl.models.parts.delta_net import DeltaNet, state_slots
from paddle_rl.models.spec import ModelSpec
from paddle_rl.parallel.buckets import bucket_capacity
from paddle_rl.parallel.layout import Layout, Place
from paddle_rl.run.layout import choose_layout, expert_degrees, fitting_degrees, generating_layout
from paddle_rl.training.plan import ModelPlan, RolePlan
from paddle_rl.weights.rounding import BYTES_PER_ELEMENT

GIB = 2**30
PROCESS_BYTES = {"cpu": 0.4 * GIB, "accelerator": 1.5 * GIB}  # libraries, or a context and communication buffers
HEAD_CHUNK_BYTES = {"cpu": 2**25, "accelerator": 2**30}
KEPT_LOGIT_BYTES = {"cpu": 2**28, "accelerator": 0}  # at most, for the backward pass
DIVERGENCE_CHUNK_BYTES = {"cpu": 2**27, "accelerator": 2**31}
GATHERED_BYTES = 2 * GIB  # the most of one layer's keys and values that an accelerator copies for a decoding step
OFFLOAD_ORDER = ("frozen", "optimizer", "trained")  # from what costs the least time
STAGE_COSTS = {1: 0.0, 2: 0.08, 3: 0.3}
NODE_RANKS = 8  # a tensor group belongs on one node


@dataclass(frozen=True)
class Workload:
    """What is run, and on what. Every response is taken to have its full length."""

    prompt_tokens: int
    device: str
    dtype: str

    @property
    def device_class(self) -> str:
        return "cpu" if self.device == "cpu" else "accelerator"

    @property
    def element(self) -> int:
        return 4 if self.dtype == "float32" else 2


@dataclass(frozen=True)
class Footprint:
    """Bytes of one role on one rank."""

    weights: float
    gradients: float = 0.0
    optimizer: float = 0.0
    largest_state: float = 0.0  # of one parameter: all that an offloaded optimiser brings in at a time


def estimate_memory(
    config: Config, plan: ModelPlan, layout: Layout, rollout_tensor: int, work: Workload
) -> dict[str, float]:
    """GiB by phase, on the fullest rank."""
    places = [layout.place(layout.rank_at(0, stage, 0, 0)) for stage in {0, layout.pipeline - 1}]
    stages = [_PipelineStage(config, plan, layout, rollout_tensor, place, work).phases() for place in places]
    peaks = {phase: max(one[phase] for one in stages) for phase in stages[0]}
    if config.parallel.rollout_ranks:
        own_layout = generating_layout(config.parallel)
        peaks |= _PipelineStage(config, plan, own_layout, rollout_tensor, Place(rollout_tensor), work).only_generating()
    return {phase: (size + PROCESS_BYTES[work.device_class]) / GIB for phase, size in peaks.items()}


class _PipelineStage:
    """The estimate for the first rank of one pipeline stage. Sizes are in bytes."""

    def __init__(
        self, config: Config, plan: ModelPlan, layout: Layout, rollout_tensor: int, place: Place, work: Workload
    ) -> None:
        self.config, self.plan, self.layout, self.place, self.work = config, plan, layout, place, work
        self.rollout_tensor = rollout_tensor

    def phases(self) -> dict[str, float]:
        config, plan, offload = self.config, self.plan, self.config.parallel.offload
        trained = [role for role in (plan.actor, plan.critic) if role and config.trains]
        footprints, offloaded_weights, always = {}, {}, 0.0
        for role in plan.on_trainers(config.parallel):
            is_trained = any(role is other for other in trained)
            footprints[id(role)] = footprint = self._footprint(role, is_trained)
            kind = "trained" if is_trained else "frozen"
            if kind in offload:
                offloaded_weights[id(role)] = footprint.weights
            else:
                always += footprint.weights
            if "optimizer" not in offload:
                always += footprint.optimizer

        def with_role(role: RolePlan) -> float:
            return always + offloaded_weights.get(id(role), 0.0)

        phases = {}
        if config.parallel.rollout_ranks or config.rollout.server:
            sent = min(footprints[id(plan.actor)].weights, config.parallel.bucket_mb * 2**20)
            phases["reshard"] = with_role(plan.actor) + sent
        elif config.generates and self.layout.serves_rollout(self.rollout_tensor):
            phases["rollout"] = with_role(plan.actor) + self._generation()
        elif config.generates:
            copy = sum(self._weight_bytes(plan.actor.spec, Place(self.rollout_tensor)).values())
            phases["reshard"] = with_role(plan.actor) + copy + min(copy, config.parallel.bucket_mb * 2**20)
            phases["rollout"] = always + copy + self._generation()
        scoring: dict[str, list[RolePlan | None]] = {
            "reward": [] if config.parallel.rollout_ranks else list(plan.reward_models.values()),
            "reference": [plan.reference],
            "values": [plan.critic],
            "teacher": [plan.teacher],
        }
        for phase, roles in scoring.items():
            needs = [with_role(role) + self._activations(role, backward=False) for role in roles if role]
            if needs:
                phases[phase] = max(needs)
        for role in trained:
            footprint, passing = footprints[id(role)], self._activations(role, backward=True)
            if "optimizer" in offload:
                passing = max(passing, footprint.largest_state)
            phases["update"] = max(phases.get("update", 0.0), with_role(role) + footprint.gradients + passing)
        if config.uses("distill") and config.distill.form != "sampled" and self.place.is_last_stage:
            phases["update"] += self._divergence()
        return phases

    def _divergence(self) -> float:
        """Its chunks, the float32 gradient of the student's head, and what it needs of the teacher."""
        student, teacher, work = self.plan.actor.spec.architecture, self.plan.teacher, self.work
        own_tokens = student.vocab_size / self.place.tensor
        size = DIVERGENCE_CHUNK_BYTES[work.device_class] + 4 * own_tokens * student.hidden_size
        if teacher is None or self.config.distill.form != "full":
            return size
        rows = self._rows() + (own_tokens if "frozen" in self.config.parallel.offload else 0)
        if work.device_class == "cpu":  # whose memory also holds the hidden states of the rank's other episodes
            rollout = self.config.rollout
            responses = rollout.prompts_per_step * rollout.samples_per_prompt
            rows += responses * self.config.max_sampled_tokens / self.layout.replicas
        return size + rows * teacher.spec.architecture.hidden_size * work.element

    def only_generating(self) -> dict[str, float]:
        """The phases of a rank that holds the actor's weights and the reward models, and nothing else."""
        actor = sum(self._weight_bytes(self.plan.actor.spec, self.place).values())
        roles = list(self.plan.reward_models.values())
        weights = [sum(self._weight_bytes(role.spec, self._place_of(role)).values()) for role in roles]
        is_offloaded = "frozen" in self.config.parallel.offload
        phases = {"rollout": actor + (0 if is_offloaded else sum(weights)) + self._generation()}
        if roles:
            activations = max(self._activations(role, backward=False) for role in roles)
            phases["reward"] = actor + (max(weights) if is_offloaded else sum(weights)) + activations
        return phases

    def _place_of(self, role: RolePlan) -> Place:
        return self.place if role.split else Place()

    def _weight_bytes(self, spec: ModelSpec, place: Place) -> dict[str, float]:
        sizes = {}
        for key, layout in spec.layouts(place).items():
            if spec.quantization and spec.is_quantized(key):
                sizes[key] = layout.size * BYTES_PER_ELEMENT[spec.quantization]
            else:
                sizes[key] = layout.size * self.work.element
        return sizes

    def _borrowed(self, role: RolePlan) -> set[str]:
        """The tensors that a role takes from the actor. Under unlike quantisations, the few there are do not count."""
        actor = self.plan.actor
        same_weights = role.folder.path == actor.folder.path and role.spec.quantization == actor.spec.quantization
        if role is actor or not role.split or not same_weights:
            return set()
        return set(actor.spec.shared_tensors(role.spec, self.place))

    def _footprint(self, role: RolePlan, trained: bool) -> Footprint:
        place, borrowed = self._place_of(role), self._borrowed(role)
        layouts, seats = role.spec.layouts(place), {one: self.layout.seat(0, of_experts=one) for one in (False, True)}
        weights = 0.0
        for key, size in self._weight_bytes(role.spec, place).items():
            seat = seats[layouts[key].of_experts]
            is_cut = role.split and seat.sharding_stage == 3 and not role.spec.quantization
            weights += 0 if key in borrowed else size / (seat.sharding if is_cut else 1)
        seated = [(layout.size, seats[layout.of_experts]) for layout in layouts.values() if layout.trainable]
        if not trained or not seated:
            return Footprint(weights)
        sizes, stage = [size for size, _ in seated], self.layout.sharding_stage
        kept_gradients = sum(size / (seat.sharding if stage >= 2 else 1) for size, seat in seated)
        # A parameter's gradient is made whole before it is added to the others, or sent away.
        passing_gradients = max(sizes)
        if stage == 2:
            passing_gradients = max(max(sizes), 2 * bucket_capacity(sizes))
        elif stage == 3:
            passing_gradients = 2 * max(sizes)
        state = self._state_bytes(role)
        return Footprint(
            weights=weights,
            gradients=4 * (kept_gradients + passing_gradients),
            optimizer=state * sum(size / seat.sharding for size, seat in seated),
            largest_state=state * max(sizes),
        )

    def _state_bytes(self, role: RolePlan) -> int:
        """The optimiser's bytes for each trained element."""
        optimizer = self.config.optimizer if role is self.plan.actor else self.config.critic_optimizer
        moments = 8 if optimizer.name == "adamw" else 0
        master_copy = 0 if self.work.dtype == "float32" else 4
        return moments + master_copy

    def _rows(self) -> int:
        """The rows of the fullest micro-batch."""
        config, prompt = self.config, self.work.prompt_tokens
        if config.generates:
            groups = config.train.mini_batch_prompts or config.rollout.prompts_per_step
            sample = prompt + config.max_episode_tokens
            group = prompt + config.rollout.samples_per_prompt * config.max_episode_tokens
        else:
            groups, sample, group = config.train.batch_size, prompt, prompt
        budget = config.train.micro_batch_tokens
        fitting = budget // group * group if group <= budget else max(sample, budget)
        return min(fitting, math.ceil(groups / self.layout.replicas) * group)

    def _activations(self, role: RolePlan, *, backward: bool) -> float:
        model, place = role.spec.architecture, self._place_of(role)
        by_block = [model.blocks[layer].activations(place) for layer in role.spec.layers(place)]
        per_row = 2 * max(by_block)  # of the block that is running
        if backward:
            kept = sum(by_block)
            if role.recompute:  # only each block's input
                shares = place.tensor if place.sequence_parallel else 1
                kept = len(by_block) * model.hidden_size / shares
            per_row += kept * (place.stages - place.stage)  # the micro-batches that a stage has in flight
        head = HEAD_CHUNK_BYTES[self.work.device_class] if place.is_last_stage else 0
        if backward and place.is_last_stage and role.spec.lm_head:
            head += min(KEPT_LOGIT_BYTES[self.work.device_class], self._rows() * model.vocab_size * 4 // place.tensor)
        delta_net = model.find(DeltaNet)
        scan = delta_net.scratch_bytes(place) if delta_net else 0
        return self._rows() * (per_row * self.work.element + scan) + head

    def _generation(self) -> float:
        rollout, model = self.config.rollout, self.plan.actor.spec.architecture
        prompts = math.ceil(rollout.prompts_per_step * self.rollout_tensor / self.layout.ranks)
        if rollout.partial_tokens:  # those of several rounds are open
            prompts *= math.ceil(self.config.max_sampled_tokens / rollout.partial_tokens)
        sequences = min(rollout.usual_sequences, prompts * rollout.samples_per_prompt)
        open_prompts = math.ceil(sequences / rollout.samples_per_prompt)
        tokens = open_prompts * self.work.prompt_tokens + sequences * self.config.max_episode_tokens
        token_by_layer = [cache.elements * self.work.element for cache in model.caches(self.rollout_tensor)]
        gathered = 0.0
        if self.work.device_class == "accelerator":  # where each sequence has its own copy of a shared prompt
            contexts = sequences * (self.work.prompt_tokens + self.config.max_episode_tokens)
            gathered = min(GATHERED_BYTES, contexts * max(token_by_layer, default=0))
        logits = 3 * sequences * model.vocab_size * 4  # three float32 copies while sampling
        state_by_layer = [state.bytes for state in model.states(self.rollout_tensor)]
        slots = state_slots(sequences, sequences if self.config.all_agents else 0)
        states = slots * sum(state_by_layer) + 4 * sequences * max(state_by_layer, default=0)  # a step's copies of one
        return (rollout.kv_cache_tokens or tokens) * sum(token_by_layer) + gathered + logits + states


def suggest_layout(
    config: Config, plan: ModelPlan, ranks: int, work: Workload, limit: float
) -> tuple[list[str], float] | None:
    """The overrides of the fastest arrangement whose peak is within `limit` GiB, and that peak."""
    for parallel, recompute in sorted(_arrangements(config, plan, ranks), key=_cost):
        try:
            layout, rollout_tensor = choose_layout(parallel, ranks, plan)
        except UserError:
            continue
        roles = {"actor": plan.actor, "critic": plan.critic}
        changed = {name: replace(role, recompute=recompute) for name, role in roles.items() if role}
        trial = config.model_copy(update={"parallel": parallel})
        peak = max(estimate_memory(trial, replace(plan, **changed), layout, rollout_tensor, work).values())  # type: ignore[arg-type]
        if peak <= limit:
            before = config.parallel.model_dump()
            changes = {f"parallel.{key}": value for key, value in parallel.model_dump().items() if value != before[key]}
            if recompute:
                changes |= {f"{name}.recompute": True for name in changed if not getattr(config, name).recompute}
            return [f"{key}={_as_yaml(value)}" for key, value in changes.items()], peak
    return None


def _arrangements(config: Config, plan: ModelPlan, ranks: int) -> Iterator[tuple[ParallelConfig, bool]]:
    models = [role.spec.architecture for role in plan.roles if role.split]
    generating = fitting_degrees(models, config.parallel.rollout_ranks or ranks)
    ranks -= config.parallel.rollout_ranks
    degrees = fitting_degrees(models, ranks)
    rollout_degrees: list[int | None] = [None]
    if config.generates and not config.rollout.server:
        rollout_degrees = [tensor for tensor, pipeline in generating if pipeline == 1 and tensor <= NODE_RANKS]
    offloads = [list(OFFLOAD_ORDER[:count]) for count in range(len(OFFLOAD_ORDER) + 1)]
    for (tensor, pipeline), offload, rollout in product(degrees, offloads, rollout_degrees):
        if tensor > NODE_RANKS:
            continue
        sharding = ranks // (tensor * pipeline) if config.trains else 1
        experts = expert_degrees(models, ranks // (tensor * pipeline))
        for stage, expert in product(_sharding_stages(config, sharding), experts):
            own = {
                "tensor": tensor,
                "sequence": tensor > 1,
                "pipeline": pipeline,
                "sharding": sharding,
                "sharding_stage": stage,
                "expert": expert,
                "rollout_tensor": None if rollout == tensor else rollout,
                "offload": offload,
            }
            parallel = config.parallel.model_copy(update=own)
            yield from ((parallel, recompute) for recompute in {config.actor.recompute, config.trains})


def _sharding_stages(config: Config, sharding: int) -> list[int]:
    if sharding == 1:
        return [1]
    return [1, 2, 3] if config.stage_3_obstacle is None else [1, 2]


def _cost(arrangement: tuple[ParallelConfig, bool]) -> float:
    """A rough order of what each measure takes from speed."""
    parallel, recompute = arrangement
    splitting = 0.1 * math.log2(parallel.tensor) + 0.2 * math.log2(parallel.pipeline)
    splitting += 0.03 * math.log2(parallel.expert)
    resharding = 0.0 if parallel.rollout_tensor is None else 0.03 + 0.1 * math.log2(parallel.rollout_tensor)
    recomputing = 0.25 if recompute else 0.0
    return splitting + resharding + STAGE_COSTS[parallel.sharding_stage] + 0.06 * len(parallel.offload) + recomputing


def _as_yaml(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(value)}]"
    return "null" if value is None else str(value).lower()
