"""DPO and GRPO against TRL's trainers, and distillation against a plain loop, from a config and a file.

Both sides train by SGD without clipping, so our gradients are read from the change of the weights.
"""

import datasets
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from adapters import save_adapter
from bases import in_transformers
from distilling import assert_distils_as_a_plain_loop
from documents import write_jsonl
from toy_tokenizer import byte_pairs
from unified_trainer import load_weights
from unified_trainer.jobs.export.export import export

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:You are using `rollout_func`")]
TOLERANCE = 1e-4
"""Relative to the largest entry of a gradient, and to a logged value. Only fp32's rounding differs."""


@pytest.fixture(scope="module")
def reference(bases, tmp_path_factory):
    """The folder of a model that is near the Llama that trains."""
    folder, model = tmp_path_factory.mktemp("reference"), in_transformers(bases["llama"])
    generator = torch.Generator().manual_seed(5)
    for parameter in model.parameters():
        parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    byte_pairs().save_pretrained(folder)
    return folder


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, *_, model, **__):
        trained = ((name, one) for name, one in model.named_parameters() if one.grad is not None)
        self.steps.append({name.replace(".default", ""): one.grad.numpy().copy() for name, one in trained})


class Comparison:
    """The same steps on the same records, by us and by TRL."""

    def __init__(self, tunes, backend, base, records, *, lora, steps=1, rate=1.0):
        self.tunes, self.lora, self.steps, self.rate = tunes, lora, steps, rate
        self.start = tunes.folder / "adapter" if lora else base
        self.model = save_adapter(base, self.start) if lora else in_transformers(base)
        self.gradients = Gradients()
        self.settings = [f"backend={backend}", f"model.pretrained={self.start}", "data.seq_len=64"]
        self.settings += [f"data.train={write_jsonl(tunes.folder / 'records.jsonl', records)}"]
        self.settings += ["data.chat_template=none"] * isinstance(records[0]["prompt"], str)
        self.settings += [
            "optimizer.name=sgd",
            f"optimizer.learning_rate={rate}",
            "optimizer.max_grad_norm=null",
        ]
        self.settings += [f"training.max_steps={steps}", f"training.batch_size={len(records)}"]
        self.trl_settings = {"output_dir": tunes.folder / "trl", "use_cpu": True, "bf16": False}
        self.trl_settings |= {"optim": "sgd", "learning_rate": rate, "lr_scheduler_type": "constant"}
        self.trl_settings |= {"max_grad_norm": 0, "max_steps": steps, "gradient_checkpointing": False}
        self.trl_settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": []}
        self.trl_arguments = {
            "train_dataset": datasets.Dataset.from_list(records),
            "processing_class": AutoTokenizer.from_pretrained(base),
            "callbacks": [self.gradients],
        }

    def train_ours(self, *overrides):
        self.tunes.train("run", *self.settings, "checkpoint.save_steps=1", *overrides)
        return self.tunes.rows("run")

    def assert_equal_to(self, trainer, logged):
        """Train TRL's side and compare each step. `logged` has TRL's name for each of our metrics."""
        trainer.train()
        assert len(self.gradients.steps) == self.steps
        for step, expected in enumerate(self.gradients.steps):
            before, after = self._weights(step), self._weights(step + 1)
            assert after.keys() == expected.keys()
            largest = max(abs(gradient).max() for gradient in expected.values())
            errors = [abs((before[key] - after[key]) / self.rate - expected[key]).max() for key in expected]
            ours, theirs = self.tunes.rows("run")[step], trainer.state.log_history[step]
            assert largest > 0.01 and max(errors) < TOLERANCE * largest
            wanted = {key: theirs[their_key] for key, their_key in logged.items()}
            assert {key: ours[key] for key in logged} == pytest.approx(wanted, rel=TOLERANCE, abs=1e-5)

    def _weights(self, step):
        folder = self.tunes.folder / "run" / f"checkpoint-{step}" if step else self.start
        if not self.lora:
            return load_weights(folder)
        if step:
            exported = self.tunes.folder / f"peft-{step}"
            if not exported.exists():
                export(folder, exported, format="peft")
            folder = exported
        return load_file(folder / "adapter_model.safetensors")


PAIRS = [
    {"prompt": "the loom?", "chosen": " weaves a long red thread", "rejected": " no"},
    {"prompt": "at dawn, what?", "chosen": " red", "rejected": " a LONG thread."},
    {"prompt": "a", "chosen": " the loom weaves", "rejected": " the loom at dawn"},
    {"prompt": "red thread:", "chosen": " long", "rejected": " loom"},
    {"prompt": "who weaves?", "chosen": " user", "rejected": " the assistant weaves"},
    {"prompt": "when?", "chosen": " at dawn.", "rejected": " at six"},
]
ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
CHATS = [{key: [{"role": ROLES[key], "content": text}] for key, text in pair.items()} for pair in PAIRS]


@pytest.mark.parametrize(
    ("loss", "lora", "records"),
    [
        *(
            pytest.param(loss, lora, PAIRS, id=f"{loss}-{'lora' if lora else 'full'}")
            for loss in ("sigmoid", "ipo", "sigmoid_norm")
            for lora in (False, True)
        ),
        pytest.param("sigmoid", False, CHATS, id="chats"),
    ],
)
def test_dpo_has_the_loss_and_gradients_of_trl(bases, tunes, reference, backend, loss, lora, records):
    both = Comparison(tunes, backend, bases["llama"], records, lora=lora)
    objective = f"objective={{type: dpo, loss: {loss}, beta: 0.3, reference: {reference}}}"
    [row] = both.train_ours(objective, "training.micro_batch_size=4")
    assert 0 < row["accuracy"] < 1
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    config = DPOConfig(loss_type=[loss], beta=0.3, **sizes, **both.trl_settings)
    trainer = DPOTrainer(both.model, in_transformers(reference), config, **both.trl_arguments)
    logged = {"loss": "loss", "accuracy": "rewards/accuracies", "margin": "rewards/margins"}
    logged |= {"reward_chosen": "rewards/chosen", "reward_rejected": "rewards/rejected"}
    both.assert_equal_to(trainer, logged)


PROMPTS = [
    {"prompt": "the loom?", "case": "no signal"},
    {"prompt": "a long red thread at dawn:", "case": "both apply"},
    {"prompt": "who weaves?", "case": "one applies"},
    {"prompt": "when", "case": "to some, none applies"},
]
GROUP, MAX_TOKENS = 6, 10
SAMPLED = {}
"""The completions of each prompt, as a reward last saw them."""


def low_ids(prompts, completion_ids, case, **_):
    SAMPLED[prompts[0]] = completion_ids

    def score(at):
        if case[at] == "to some, none applies" and at % GROUP < 2:
            return None
        return 1.0 if case[at] == "no signal" else min(completion_ids[at]) / 100

    return list(map(score, range(len(case))))


def length(completion_ids, case, **_):
    return [
        float(len(ids)) if kind == "both apply" else None
        for ids, kind in zip(completion_ids, case, strict=True)
    ]


def replay(groups):
    """Return a `rollout_func` that hands TRL these completions. It tokenizes the prompts itself."""

    def rollout(prompts, trainer):
        left = {prompt: iter(group) for prompt, group in groups.items()}
        completions = [list(next(left[prompt])) for prompt in prompts]
        prompt_ids = trainer.processing_class(prompts).input_ids
        return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}

    return rollout


CLIPPING = {"num_iterations": 2, "epsilon": 0.05, "epsilon_high": 0.1}
GRPO_CASES = {
    "dapo": {},
    "grpo": {"loss": "grpo", "scale_rewards": "batch"},
    "dr_grpo": {"loss": "dr_grpo", "scale_rewards": "none"},
    "temperature": {"temperature": 0.7},
    "kl": {"beta": 0.5, "temperature": 1.3},
    "clipping": CLIPPING,
    "clipping and kl": {**CLIPPING, "beta": 0.5, "loss": "grpo", "temperature": 0.8},
    "lora": {**CLIPPING, "beta": 0.5},
}
"""Settings of `objective`, which TRL names alike but for `loss`. Under LoRA the reference is the start."""


@pytest.mark.parametrize("case", GRPO_CASES)
def test_grpo_has_the_gradients_of_trl(bases, tunes, reference, backend, case):
    settings, lora = dict(GRPO_CASES[case]), case == "lora"
    steps = settings.get("num_iterations", 1)
    both = Comparison(tunes, backend, bases["llama"], PROMPTS, lora=lora, steps=steps, rate=0.1)
    rewards = (
        f"[{{function: '{__name__}:low_ids', weight: 2}}, {{function: '{__name__}:length', weight: -0.3}}]"
    )
    own = settings | {
        "rewards": rewards,
        "stop": "[a, e, o, t]",
        "num_generations": GROUP,
        "max_tokens": MAX_TOKENS,
    }
    if "beta" in settings and not lora:
        own["reference"] = reference
        # TRL loads its reference from the folder that the model came from.
        policy, both.model = both.model, in_transformers(reference)
        both.model.load_state_dict(policy.state_dict())
    overrides = [f"objective.{key}={value}" for key, value in own.items()]
    rows = both.train_ours("objective.type=grpo", *overrides, "training.micro_batch_size=4")

    groups = dict(SAMPLED)
    assert len({len(ids) for group in groups.values() for ids in group}) > 3
    assert rows[0]["no_signal"] == 1 / len(PROMPTS)
    assert steps == 1 or 0.05 < rows[1]["clip_ratio"] < 0.95
    assert "beta" not in settings or rows[-1]["kl"] > 1e-3

    settings["loss_type"] = settings.pop("loss", "dapo")
    settings |= {"num_generations": GROUP, "max_completion_length": MAX_TOKENS, "reward_weights": [2, -0.3]}
    sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 3}
    config = GRPOConfig(**settings, **sizes, **both.trl_settings)
    trainer = GRPOTrainer(
        both.model, [low_ids, length], config, rollout_func=replay(groups), **both.trl_arguments
    )
    both.assert_equal_to(trainer, {"loss": "loss"})


@pytest.mark.parametrize(("teacher", "temperature", "weight"), [("gpt2", 2, 0.3), ("qwen3", 1, 0)])
def test_distillation_equals_a_plain_loop(bases, tunes, backend, teacher, temperature, weight):
    settings = f"backend={backend}", "training.batch_size=3", "training.micro_batch_size=2"
    assert_distils_as_a_plain_loop(
        tunes, bases["llama"], bases[teacher], *settings, temperature=temperature, next_token_weight=weight
    )
