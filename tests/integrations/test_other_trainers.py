"""TRL's trainers on `og.Trainer`, and Lightning on a prepared model, against the stock ones."""

import gc
import subprocess
import sys

import datasets
import lightning
import peft
import pytest
import safetensors.torch
import torch
import transformers
import trl
from torch.nn.functional import cross_entropy, linear
from torch.testing import assert_close

import outgrow as og
from outgrow.integrations import trl_support
from tests.support import tiny

WORDS = ["one", "three words here", "to", "a longer answer", "yes", "not at all", "maybe so", "never"]
COLUMNS = {
    "SFT": {"prompt": WORDS, "completion": WORDS[::-1]},
    "DPO": {"prompt": WORDS, "chosen": WORDS[::-1], "rejected": WORDS[2:] + WORDS[:2]},
    "GRPO": {"prompt": WORDS},
}
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.1,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
}


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")  # TRL then reports nothing to the hub


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def train(name, ours, model, folder, arguments=(), **keywords):
    """The logs and the weights. `model` is a folder, or a model."""
    stock = getattr(trl, f"{name}Trainer")
    if ours:
        keywords = {"host_cache": 0, "disk": folder} | keywords
    if name == "GRPO":
        keywords["reward_funcs"] = reward
    trainer = (type("Both", (og.Trainer, stock), {}) if ours else stock)(
        model=model,
        args=getattr(trl, f"{name}Config")(str(folder), **SETTINGS | dict(arguments)),
        train_dataset=datasets.Dataset.from_dict(COLUMNS[name]),
        processing_class=tiny.tokenizer(),
        **keywords,
    )
    trainer.train()
    timed = ("time", "second", "flos", "mfu", "perf")
    lines = enumerate(trainer.state.log_history)
    log = {(at, key): float(line[key]) for at, line in lines for key in line if not any(map(key.count, timed))}
    if abs(log.get((0, "rewards/margins"), 1)) < 1e-5:  # While the model is its reference, rounding breaks ties.
        del log[0, "rewards/accuracies"]
    return log, og.state_dict(trainer.model)


def assert_same(ours, theirs):
    assert ours[0] == pytest.approx(theirs[0], rel=1e-3, abs=2e-5)
    assert_close(ours[1], theirs[1], rtol=0, atol=1e-4)


LORA = {"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
CASES = {
    "SFT": ("SFT", "gemma2", {}, False),
    "SFT, LoRA, a bias": ("SFT", "phi", {"gradient_checkpointing": False}, True),
    "DPO": ("DPO", "granite", {"use_weighting": True}, False),
    "DPO, LoRA": ("DPO", "llama", {}, True),
    "DPO, reference first": ("DPO", "llama", {"precompute_ref_log_probs": True}, False),
    "GRPO": (
        "GRPO",
        "llama",
        {"num_generations": 2, "max_completion_length": 3, "beta": 0.1, "temperature": 0.7},
        False,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_trl_gives_its_stock_logs_and_weights(case, tmp_path, monkeypatch):
    monkeypatch.setattr(trl_support, "_TILE_NUMEL", 1)
    name, family, arguments, lora = CASES[case]
    source = str(tiny.save(tmp_path / "source", family))
    results = []
    for ours in (True, False):
        if lora:  # Loading draws random numbers, so the adapters are seeded as they are made.
            monkeypatch.setattr(f"trl.trainer.{name.lower()}_trainer.get_peft_model", seeded_adapter)
        adapter = {"peft_config": peft.LoraConfig(**LORA, target_modules=["q_proj", "v_proj"])} if lora else {}
        results.append(train(name, ours, source, tmp_path, arguments, **adapter))
    assert_same(*results)


def seeded_adapter(*args, **keywords):
    torch.manual_seed(0)
    return peft.get_peft_model(*args, **keywords)


def test_a_reference_model_of_ones_own_may_be_loaded_or_empty(tmp_path):
    source = tiny.save(tmp_path / "reference", initializer_range=0.1)
    expected = train("DPO", False, tiny.model(), tmp_path, ref_model=tiny.model(initializer_range=0.1))
    with og.empty():
        empty = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(source))
    for reference in (tiny.model(initializer_range=0.1), empty):
        assert_same(train("DPO", True, tiny.model(), tmp_path, ref_model=reference), expected)


REFERENCE_FIRST = {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 8}


@pytest.mark.parametrize(("name", "arguments"), [("SFT", {}), ("DPO", REFERENCE_FIRST)])
def test_a_step_streams_the_model_once(name, arguments, tmp_path):
    class Meter(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            moved.append(tracer.disk_read_bytes + tracer.disk_written_bytes)

    moved = []
    for count in (1, 4):
        model = tiny.model(hidden_size=256, intermediate_size=1024, num_hidden_layers=3)
        steps = {"gradient_accumulation_steps": count, "per_device_train_batch_size": 4 // count, "max_steps": 3}
        steps["max_length"] = 18
        steps["pad_to_multiple_of"] = None
        with og.MemoryTracer() as tracer:
            train(name, True, model, tmp_path, arguments | steps, host_cache="12MiB", callbacks=[Meter])
    # In its first step the store learns the order of the weights.
    assert 0 < moved[5] - moved[3] < 1.5 * (moved[2] - moved[0])


def test_metrics_count_once_when_turns_are_given_up(tmp_path):
    def build():
        model = tiny.model()
        model.model.norm.forward = lambda hidden, norm=model.model.norm: counting(norm, hidden)
        return model

    def counting(norm, hidden):
        norm.calls = getattr(norm, "calls", 0) + 1
        return type(norm).forward(norm, hidden)

    with pytest.warns(UserWarning, match="one after another"):
        ours = train("SFT", True, build(), tmp_path)
    assert_same(ours, train("SFT", False, build(), tmp_path))


def test_a_loss_on_the_entropy_has_its_gradient(tmp_path):
    plain = tiny.model()
    model = tiny.model()
    for each in (plain, model):
        trl.trainer.utils.add_fused_lm_head(each, temperature=0.5, outputs=("log_probs", "entropy"))
    model, optimizer = og.prepare(model, torch.optim.SGD(model.parameters()), host_cache=0, disk=tmp_path)
    ids = torch.arange(10).view(2, 5)
    plain(ids, labels=ids, fused_lm_head=True).entropy.sum().backward()
    with trl_support.tiled_loss():
        optimizer.backward(model(ids, labels=ids, fused_lm_head=True).entropy.sum())
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad.clone(), theirs.grad, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("shift", [None, 0.5])
def test_a_new_argument_of_trls_loss_goes_to_trl_only_if_it_is_used(shift, tmp_path):
    class Newer:
        calls = 0

        @staticmethod
        def forward(
            ctx, hidden, weight, targets, temperature, chunk_size, final_logit_softcapping, logit_scale, outputs, shift
        ):
            Newer.calls += 1
            return (-cross_entropy(linear(hidden, weight), targets, reduction="none") + (shift or 0),)

        @staticmethod
        def apply(*arguments):
            return Newer.forward(None, *arguments)

    layer = torch.nn.Linear(64, 512, bias=False)
    hidden = torch.randn(6, 64)
    rest = (torch.arange(6), 1.0, 128, None, 1.0, (), shift)
    expected = Newer.apply(hidden, layer.weight, *rest)[0]
    layer, _ = og.prepare(layer, torch.optim.SGD(layer.parameters()), host_cache=0, disk=tmp_path)
    assert_close(trl_support._TiledLogProbs(Newer).apply(hidden, layer.weight, *rest)[0], expected)
    assert Newer.calls == (1 if shift is None else 2)


WITHIN_THE_BUDGET = """
import sys, datasets, transformers, trl
import outgrow as og
from outgrow import system
class Both(og.Trainer, trl.DPOTrainer):
    pass
folder = sys.argv[1]
rows = datasets.Dataset.from_dict({"prompt": ["Why?"], "chosen": ["So. " * 4], "rejected": ["No. " * 4]})
args = trl.DPOConfig(folder, use_cpu=True, bf16=False, optim="sgd", max_steps=1, save_strategy="no", report_to="none")
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
budget = system.resident_bytes() + (300 << 20)
Both(folder, args=args, train_dataset=rows, processing_class=tokenizer, memory=budget, disk=folder).train()
assert system.peak_resident_bytes() <= budget
"""


def test_dpo_holds_a_budget_that_neither_model_nor_its_output_layer_fits(tmp_path):
    with torch.device("meta"):
        model = tiny.model(vocab_size=80_000, hidden_size=1024, num_hidden_layers=1, max_position_embeddings=512)
    zeros = {name: torch.zeros(value.shape, dtype=torch.bfloat16) for name, value in model.named_parameters()}
    safetensors.torch.save_file(zeros, tmp_path / "model.safetensors")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    subprocess.run([sys.executable, "-c", WITHIN_THE_BUDGET, tmp_path], check=True)
    (tmp_path / "model.safetensors").unlink()


class Module(lightning.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.model = tiny.model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2, eps=1e-3, weight_decay=0.3)
        if options:
            self.model, self.optimizer = og.prepare(self.model, self.optimizer, **options)

    def training_step(self, ids):
        return self.model(ids, labels=ids).loss

    def configure_optimizers(self):
        return self.optimizer


def test_lightning_trains_a_prepared_model(tmp_path):
    batches = torch.utils.data.DataLoader(torch.arange(96).view(8, 12), batch_size=2)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    results = []
    for options in ({"host_cache": 0, "disk": tmp_path}, {}):
        module = Module(**options)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, **quiet)
        trainer.fit(module, batches)
        results.append(og.state_dict(module.model))
    gc.collect()
    assert_close(*results, rtol=0, atol=1e-4)
    assert not torch.equal(results[0]["model.norm.weight"], tiny.model().model.norm.weight)
