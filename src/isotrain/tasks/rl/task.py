"""Each rollout samples a group of replies to every prompt of a batch, scores them, and trains on them."""

import json
import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from rich.console import RenderableType
from rich.text import Text
from torch import Tensor

from isotrain.config.sections import Split
from isotrain.data.examples import Draw, Examples
from isotrain.data.order import validation_draws
from isotrain.data.reading import Reading
from isotrain.errors import UserError
from isotrain.inference import current_inference
from isotrain.lm import CausalLM, LanguageTask
from isotrain.lm.generation import Prompt, Reply, Sampling, generate_replies, generation_bytes
from isotrain.lm.preview import length_bars
from isotrain.lm.token_cache import detect_schemas
from isotrain.randomness.keys import derive
from isotrain.task import Sample
from isotrain.tasks.rl import schemas
from isotrain.tasks.rl.advantages import advantages, loss_weights
from isotrain.tasks.rl.config import RLConfig, RLMethod
from isotrain.tasks.rl.groups import Group
from isotrain.tasks.rl.module import Policy
from isotrain.tasks.rl.prompts import PromptExamples, Question
from isotrain.tasks.rl.rewards import Rewards, Scores, are_equal, statistics
from isotrain.tasks.rl.rollout import LargestExamples, Rollout, RolloutBatch, RolloutExamples
from isotrain.tasks.user_code import source_digest
from isotrain.tasks.user_functions import TrainerState
from isotrain.terminal import log, printable
from isotrain.weights.submodel import call_in_root

_DEFAULT_PROMPT_TOKENS = 1024


class _Decoding(NamedTuple):
    sampling: Sampling
    group: int
    max_new_tokens: int


class _Sampled(NamedTuple):
    groups: list[Group]
    rewards: NDArray[np.float64]
    metrics: dict[str, float]


class RLTask(LanguageTask[RLConfig, Policy]):
    config_class = RLConfig
    shares_prompts = True
    best_by = "val_reward"
    evaluates_without_validation = True
    exports_state = False  # it holds training prompts

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        method, settings = self.config.method, self.config.eval
        self.steps_per_batch = method.updates
        if method.updates == 1 and {method.clip, method.clip_high} != {RLMethod().clip}:
            log.warning("method.clip and method.clip_high have an effect only with method.updates above 1.")
        sampling = Sampling(method.temperature, method.top_k, method.top_p)
        self._training = _Decoding(sampling, method.group, method.max_new_tokens)
        if settings.temperature is not None:
            sampling = Sampling(settings.temperature, method.top_k, method.top_p)
        self._validation = _Decoding(sampling, settings.group or method.group, self._limit("validation"))
        self._splits: dict[Split, PromptExamples] = {}
        #: The rollout that further steps will train on, and the latest one's metrics.
        self._rollout: Rollout | None = None
        self._metrics: dict[str, float] = {}
        self._counted_tokens = 1
        self._has_checked_rewards = False

    @classmethod
    def describe(cls) -> str:
        return "task rl"

    def with_defaults(self, config: RLConfig) -> RLConfig:
        return config.with_defaults()

    def _limit(self, split: Split) -> int:
        own = self.config.eval.max_new_tokens if split == "validation" else None
        return own or self.config.method.max_new_tokens

    def _checked_max_length(self) -> int:
        """Of a prompt. The longest reply has to fit after it."""
        asked, reply = self.config.data.max_length, max(self._limit("train"), self._limit("validation"))
        positions = self.spec.position_limit or math.inf
        if (asked or 2) + reply > positions:
            key = "method.max_new_tokens" if reply == self._limit("train") else "eval.max_new_tokens"
            prompt = f"a prompt of data.max_length, {asked}," if asked else "a prompt"
            raise UserError(f"{key}: {prompt} and {reply} new tokens are more than the model's {positions} positions")
        return asked or int(min(_DEFAULT_PROMPT_TOKENS, positions - reply))

    # Data

    @cached_property
    def _rewards(self) -> Rewards:
        return Rewards(self.config.method.reward_settings, self.hub, self.config.model.trust_remote_code)

    def examples(self, split: Split) -> PromptExamples | None:
        if self.config.data.source(split) is None:
            return None
        if self.trained_config is not None and self._rewards.files and "method.rewards" not in self.overridden_keys:
            given = self.config.model_dump_json(include={"method": {"rewards"}}, exclude_defaults=True)
            raise UserError(
                "method.rewards: the run's rewards are code of your own, which is run only if you name it. "
                f"Add {shlex.quote('method.rewards=' + json.dumps(json.loads(given)['method']['rewards']))}"
            )
        settings = self.config.data
        reading = Reading(settings, self.config.seed, split, schemas.FIELDS, schemas.SCHEMA_NEEDS, all_columns=True)
        sources = detect_schemas(reading, schemas.detect)
        kinds = [schema.kind for each in sources for schema in each.values()]
        self._prepare_for_kinds(kinds, split)
        reply_tokens = self._training.group * self._training.max_new_tokens // 2
        examples = PromptExamples(reading, sources, self.row_tokenizer, reply_tokens)
        # Of several validation sets, the forecast takes the one that needs the most memory.
        self._splits[split] = max(examples, self._splits.get(split, examples), key=lambda each: each.lengths.max())
        self._rewards.prepare(examples.column_names, "chat" in kinds, split)
        self._note_longest(split, int(examples.lengths.max()) + self._limit(split))
        return examples

    def preview(self, examples: Any, split: Split, count: int) -> Iterator[RenderableType]:
        for index in range(min(count, len(examples))):
            question = examples.question(index)
            yield Text(f"\nPrompt {index + 1}: {len(question.ids)} tokens", style="bold")
            yield Text(printable(self.tokenizer.decode(question.ids.tolist(), clean_up_tokenization_spaces=False)))
            yield Text("The rewards also get:", style="bold")
            yield Text(printable(json.dumps(question.columns, ensure_ascii=False)))
        yield Text(f"\nLengths of {len(examples):,} prompts, median {np.median(examples.lengths):g}", style="bold")
        yield from length_bars(examples.lengths)

    def notes(self) -> dict[str, Any]:
        return super().notes() | {"reward_files": [source_digest(source) for source in self._rewards.files]}

    def resume_notes(self, notes: Mapping[str, Any]) -> None:
        super().resume_notes(notes)
        for source, digest in zip(self._rewards.files, notes.get("reward_files", []), strict=False):
            if self._splits and digest and digest != source_digest(source):
                log.warning(f"method.rewards: the file of {source} has changed since the checkpoint was saved.")

    # The model

    def build(self) -> Policy:
        method, policy = self.config.method, self.build_language_model(Policy)
        policy.method, policy.has_dropout = method, bool(method.dropout)
        only_infers = self.trained_config is not None
        policy.reference = self._build_reference(policy) if method.beta and not only_infers else None
        if self._splits or not only_infers:
            for number, judge in enumerate(self._rewards.judges.values()):
                policy.add_module(f"reward_{number}", judge.build())
        return policy

    def _build_reference(self, policy: Policy) -> CausalLM | None:
        model, named = self.config.model, self.config.method.reference
        if named is not None:
            return self.build_frozen_model(named, "method.reference")
        trained = [name for name, parameter in policy.named_parameters() if parameter.requires_grad]
        has_new_adapter = model.lora is not None and model.lora.adapter is None
        # DoRA's magnitudes would still apply with the adapter off.
        can_be_turned_off = all(".lora_" in name and ".lora_magnitude" not in name for name in trained)
        if model.start_from is None and has_new_adapter and can_be_turned_off:
            return None
        if model.start_from is not None or not model.pretrained:
            raise UserError(
                "method.reference: required for the KL penalty, since model.name doesn't hold the weights that the run "
                "starts from. Name an export of them, or set method.beta=0"
            )
        reference = self.build_language_model()
        reference.inference_only = True
        return reference.requires_grad_(False).eval()

    def flops(self, model: Policy, sizes: Sequence[int], weight: float) -> float:
        """Of the training pass alone."""
        return model.flops(sizes, weight)

    def largest_step_examples(self, examples: Examples) -> Examples:
        longest, config = int(self._splits["train"].lengths.max()), self.config
        return LargestExamples(longest, config.train.batch_size, config.method, one_by_one=not self.wants_fast_path)

    def generation_bytes(self, model: Policy, micro_batch_tokens: int, ranks: int, dtype: torch.dtype) -> int:
        needs = []
        for split, examples in self._splits.items():
            _, group, limit = self._training if split == "train" else self._validation
            count = self.config.train.batch_size if split == "train" else len(examples)
            prompt = Prompt(range(int(examples.lengths.max())), range(group), [limit] * group)
            needs.append(generation_bytes(model, [prompt] * math.ceil(count / ranks), micro_batch_tokens, dtype))
        return max(needs)

    # Sampling and scoring

    def write_replies(
        self, model: Policy, questions: Sequence[Question], prompts: Sequence[Prompt], sampling: Sampling
    ) -> list[list[Reply]]:
        """A subclass may go by the questions' columns here."""
        return generate_replies(model, prompts, sampling)

    def _sample_and_score(
        self, model: Policy, examples: PromptExamples, draws: Sequence[Draw], decoding: _Decoding
    ) -> tuple[list[Group], Scores]:
        questions, prompts = examples.batch(draws), []
        for question, draw in zip(questions, draws, strict=True):
            keys = [derive(draw.key, "reply", number) for number in range(decoding.group)]
            prompts.append(Prompt(question.ids, keys, [decoding.max_new_tokens] * decoding.group))
        written = self.write_replies(model, questions, prompts, decoding.sampling)
        groups = list(map(self._decoded, questions, written))
        state = TrainerState(*current_inference().progress)
        models = {name: model.reward_model(number) for number, name in enumerate(self._rewards.judges)}
        return groups, self._rewards.score(groups, state, self.world, model, models, self._one_by_one(model))

    def _decoded(self, question: Question, replies: list[Reply]) -> Group:
        ids, decode = [reply.without_stop for reply in replies], self.spec.decode
        needs_whole = bool(self._rewards.judges) and isinstance(question.prompt, str)
        whole_texts = [decode(question.ids.tolist() + each) for each in ids] if needs_whole else []
        return Group(question, replies, list(map(decode, ids)), whole_texts)

    def _one_by_one(self, model: Policy) -> bool:
        return self.samples_per_pass(model) == 1

    def _sample_for_training(self, model: Policy, examples: PromptExamples, draws: Sequence[Draw]) -> _Sampled:
        """The metrics are those of the first draw, since redrawing favours prompts of middling difficulty."""
        groups, scores = self._sample_and_score(model, examples, draws, self._training)
        rewards, metrics, redrawn = scores.total, statistics(groups, scores), 0
        for attempt in range(self.config.method.redraws):
            equal = np.flatnonzero(are_equal(rewards)).tolist()
            if not equal:
                break
            keys = {number: derive(draws[number].key, "redraw", attempt) for number in equal}
            others = [Draw(examples.other_of_same_source(draws[n].index, key), key) for n, key in keys.items()]
            new_groups, scores = self._sample_and_score(model, examples, others, self._training)
            rewards[equal], redrawn = scores.total, redrawn + len(equal)
            for number, group in zip(equal, new_groups, strict=True):
                groups[number] = group
        self._warn_if_nothing_differs(rewards)
        return _Sampled(groups, rewards, metrics | ({"redrawn": redrawn} if self.config.method.redraws else {}))

    def _warn_if_nothing_differs(self, rewards: NDArray[np.float64]) -> None:
        if are_equal(rewards).all() and not self._has_checked_rewards:
            log.warning(
                "In the first rollout, all replies to a prompt have the same reward, so they teach nothing. If that "
                "stays so (equal_groups in the metrics), try easier prompts, partial rewards or a larger method.group."
            )
        self._has_checked_rewards = True

    # Training

    def step_examples(self, model: Policy, examples: Any, draws: Sequence[Draw], step: int) -> Examples:
        method, rollout = self.config.method, self._rollout
        if (step - 1) % method.updates == 0:
            sampled = self.sample_once(step, partial(self._sample_for_training, model, examples, draws))
            rollout, self._metrics = self._make_rollout(model, sampled), sampled.metrics
        assert rollout is not None
        self._rollout = rollout if step % method.updates else None
        counts = rollout.loss_weights > 0
        self._counted_tokens = max(1, int(rollout.lengths[counts].sum()))
        # Without a KL penalty, a reply whose advantage is 0 has no gradient, so it isn't computed.
        wanted = (counts if method.beta else counts & (rollout.advantages != 0)).numpy()
        if not wanted.any():
            wanted.flat[rollout.lengths.argmin()] = True
        return RolloutExamples(rollout, wanted, self._one_by_one(model), derive(self.config.seed, "dropout", step))

    def _make_rollout(self, model: Policy, sampled: _Sampled) -> Rollout:
        method, rollout, rewards = self.config.method, Rollout.of(sampled.groups), sampled.rewards
        counts = ~rollout.truncated.numpy() | (not method.mask_truncated)
        penalises_rewards = method.name == "rloo" and bool(method.beta)
        if method.beta:
            rollout.reference_logprobs = self._logprobs(model, model.reference_logprobs, rollout)
        if method.updates > 1 or penalises_rewards:
            old_logprobs = self._logprobs(model, model.reply_logprobs, rollout)
            # With one update the ratio is 1, also where dropout or the batch makes the passes differ.
            rollout.old_logprobs = old_logprobs if method.updates > 1 else None
        if penalises_rewards:
            assert rollout.reference_logprobs is not None and method.beta
            rewards = (
                rewards
                - method.beta * counts * rollout.sum_per_reply(old_logprobs - rollout.reference_logprobs).numpy()
            )
        rollout.advantages = torch.from_numpy(advantages(rewards, method))
        rollout.loss_weights = torch.from_numpy(loss_weights(rollout.lengths.numpy(), counts, method))
        return rollout

    def _logprobs(self, model: Policy, logprobs_of: Callable[[RolloutBatch], Tensor], rollout: Rollout) -> Tensor:
        """For all of the rollout's tokens, by the code that trains. The ranks share the work."""
        examples = RolloutExamples(rollout, np.ones(rollout.lengths.shape, bool), self._one_by_one(model), 0)
        draws = [Draw(index, 0) for index in range(len(examples))]
        counts = [int(examples.weight(draw)) for draw in draws]

        def by_example(batch: RolloutBatch) -> Tensor:
            values = logprobs_of(batch).float().split(batch.target_counts)
            return torch.stack([F.pad(each, (0, max(counts) - len(each))) for each in values])

        measure = current_inference().measure
        assert measure is not None
        padded = measure(partial(call_in_root, model, by_example), examples, draws)
        return torch.cat([row[:count] for row, count in zip(padded, counts, strict=True)])

    def step_metrics(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        of_counted = {name: sums[name] / self._counted_tokens for name in ("kl", "clipped") if name in sums}
        return self._metrics | of_counted | {"sampling_error": sums["sampling_error"] / weight}

    def state_dict(self) -> dict[str, Any]:
        return {} if self._rollout is None else self._rollout.state_dict() | {"metrics": self._metrics}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rollout, self._metrics = Rollout.from_state(state), state["metrics"]

    # Evaluation

    def evaluate_whole_set(self, model: Policy, examples: Any, draws: Sequence[Draw]) -> dict[str, float]:
        found = statistics(*self._sample_and_score(model, examples, draws, self._validation))
        return {f"val_{name}": value for name, value in found.items()}

    def samples(self, model: Policy, examples: Any) -> Sequence[Sample]:
        """For each of the first prompts, the best and the worst reply of a group."""
        draws = validation_draws(range(min(self.config.eval.samples or 0, len(examples))), self.config.seed)
        if not draws:
            return []
        groups, scores = self._sample_and_score(model, examples, draws, self._training)
        shown = []
        for number, (group, rewards) in enumerate(zip(groups, scores.total, strict=True)):
            sample = {"prompt": self.shown_prompt(group.question.ids.tolist())}
            ranking = np.argsort(np.nan_to_num(rewards, nan=-np.inf), kind="stable")
            for label, reply in [("best", ranking[-1]), ("worst", ranking[0])]:
                sample |= {label: group.texts[reply], f"{label} reward": f"{rewards[reply]:.4g}"}
                place = number * len(rewards) + reply
                sample |= {f"{label} {column}": values[place] for column, values in scores.logged.extras.items()}
            shown.append(sample)
        return shown
