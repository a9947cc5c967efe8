"""`og.Trainer` against the stock `Trainer`."""

import os
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import outgrow as og
from outgrow.integrations import internals
from tests import ranks
from tests.support import tiny

STOCK = transformers.Trainer


def rows(count=22, seed=0):
    """Unequal numbers of targets, so that a mean of the micro-batches' means would differ."""
    ids = torch.randint(tiny.VOCAB, (count, 12), generator=torch.Generator().manual_seed(seed))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(12) < at % 9, -100)} for at, row in enumerate(ids)
    ]


def make(kind, folder, model=None, arguments=(), **keywords):
    settings = {
        "use_cpu": True,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.3,
        "warmup_steps": 1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }
    args = transformers.TrainingArguments(str(folder), **settings | dict(arguments))
    keywords = {"train_dataset": rows(), "eval_dataset": rows(8, seed=1)} | keywords
    return kind(tiny.model() if model is None and "model_init" not in keywords else model, args, **keywords)


def outcome(trainer, **keywords):
    trainer.train(**keywords)
    names = ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_right")
    log = {
        (line["step"], name): float(line[name]) for line in trainer.state.log_history for name in names if name in line
    }
    return log, og.state_dict(trainer.model)


def assert_same(ours, theirs, tolerance=1e-4):
    assert ours[0] == pytest.approx(theirs[0], rel=tolerance)
    assert_close(ours[1], theirs[1], rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return outcome(make(STOCK, tmp_path_factory.mktemp("stock")))


def with_lora():
    return peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))


def with_dropout():
    return tiny.model(attention_dropout=0.3)


class Substeps(transformers.TrainerCallback):
    """Notes the gradient between micro-batches."""

    def __init__(self):
        self.seen = []

    def on_substep_end(self, args, state, control, model, **_):
        self.seen.append(model.model.norm.weight.grad.clone())


def accuracy(prediction):
    return {"right": (prediction.predictions.argmax(-1)[:, :-1] == prediction.label_ids[:, 1:]).mean()}


CASES = {
    "plain": (tiny.model, {}, {}),
    "unclipped SGD": (tiny.model, {"optim": "sgd", "max_grad_norm": 0, "lr_scheduler_type": "cosine"}, {}),
    "no native kernel": (tiny.model, {"optim": "rmsprop", "learning_rate": 1e-4}, {}),
    "dropout, checkpointed": (with_dropout, {"gradient_checkpointing": True, "gradient_accumulation_steps": 1}, {}),
    "dropout, in order": (with_dropout, {"gradient_checkpointing": True}, {"callbacks": [Substeps]}),
    "LoRA, checkpointed": (with_lora, {"gradient_checkpointing": True}, {}),
    "experts": (lambda: tiny.model("mixtral"), {}, {}),
    "logits wanted": (tiny.model, {"label_smoothing_factor": 0.2}, {"compute_metrics": accuracy}),
}


@pytest.mark.parametrize("case", CASES)
def test_gives_the_stock_logs_and_weights(case, tmp_path):
    build, arguments, keywords = CASES[case]
    expected = outcome(make(STOCK, tmp_path, build(), arguments, **keywords))
    stored = {"host_cache": {"plain": 0, "unclipped SGD": None}.get(case, "4MiB"), "disk": tmp_path}
    assert_same(outcome(make(og.Trainer, tmp_path, build(), arguments, **keywords, **stored)), expected)


def test_dropout_in_micro_batches_is_the_same_under_any_budget(tmp_path, stock):
    fitting = outcome(make(og.Trainer, tmp_path, with_dropout()))
    assert_same(outcome(make(og.Trainer, tmp_path, with_dropout(), host_cache=0, disk=tmp_path)), fitting)
    assert fitting[0][1, "loss"] != pytest.approx(stock[0][1, "loss"], rel=1e-4)


def step_traffic(kind, folder, count, **keywords):
    """The bytes that two steps of `count` micro-batches move to and from the disk."""
    model = tiny.model(hidden_size=256, intermediate_size=1024, num_hidden_layers=3)
    arguments = {"gradient_accumulation_steps": count, "per_device_train_batch_size": 1, "max_steps": 2}
    trainer = make(
        kind, folder, model, arguments | {"eval_strategy": "no"}, host_cache="12MiB", disk=folder, **keywords
    )
    with og.MemoryTracer() as tracer:
        trainer.train()
    return tracer.disk_read_bytes + tracer.disk_written_bytes


def test_a_step_streams_the_model_once(tmp_path):
    one = step_traffic(og.Trainer, tmp_path, 1)
    assert 0 < step_traffic(og.Trainer, tmp_path, 6) < 1.25 * one
    assert step_traffic(og.Trainer, tmp_path, 6, callbacks=[Substeps]) > 2 * one


class Stepping(STOCK):
    def training_step(self, model, inputs, *args):
        self.calls = getattr(self, "calls", 0) + 1
        return super().training_step(model, inputs | {"input_ids": inputs["input_ids"] // self.calls}, *args)


class Remembering(STOCK):
    def compute_loss(self, model, inputs, **keywords):
        self.factor = inputs["input_ids"].float().mean() / 100
        return super().compute_loss(model, inputs, **keywords) * self.factor


@pytest.mark.parametrize("own", [Stepping, Remembering])
def test_a_subclass_sees_the_micro_batches_in_order(own, tmp_path):
    arguments = {"max_steps": 2, "eval_strategy": "no"}
    expected = outcome(make(own, tmp_path, None, arguments))
    for bases in ((og.Trainer, own), (own, og.Trainer)):
        ours = make(type("Both", bases, {}), tmp_path, None, arguments, host_cache=0, disk=tmp_path)
        assert_same(outcome(ours), expected)


def test_a_callback_sees_each_micro_batchs_gradient(tmp_path):
    ours, theirs = Substeps(), Substeps()
    make(og.Trainer, tmp_path, callbacks=[ours], host_cache=0, disk=tmp_path).train()
    make(STOCK, tmp_path, callbacks=[theirs]).train()
    assert len(ours.seen) == 4
    assert_close(ours.seen, theirs.seen, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("flag", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_the_precision_flags_choose_the_precision(flag, dtype, tmp_path, stock):
    scaler = {"scaler": og.LossScaler(initial_scale=256)} if flag == "fp16" else {}
    ours = make(og.Trainer, tmp_path, arguments={flag: True}, **scaler)
    assert_same(outcome(ours), stock, tolerance=0.05)
    assert ours.model.dtype == dtype


def test_an_overflow_holds_the_schedule_back(tmp_path):
    scaler = og.LossScaler(initial_scale=2.0**40, backoff_factor=2.0**-32, hysteresis=1)
    trainer = make(og.Trainer, tmp_path, arguments={"fp16": True, "max_steps": 3}, scaler=scaler)
    trainer.train()
    assert (trainer.lr_scheduler.last_epoch, trainer.optimizer.loss_scale) == (2, 256)


def test_makes_logits_only_for_code_that_may_want_them(tmp_path):
    class Own(og.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"]).logits.square().mean()

    for kind, wanted in ((og.Trainer, False), (Own, True)):
        trainer, made = make(kind, tmp_path, arguments={"max_steps": 1, "eval_strategy": "no"}), []
        trainer.model.lm_head.register_forward_hook(lambda _, __, out, made=made: made.append(torch.is_tensor(out)))
        trainer.train()
        assert made[-2:] == [wanted, wanted]


def test_an_empty_model_evaluates_trains_and_saves(tmp_path, stock):
    source = tiny.save(tmp_path / "source")
    with og.empty():
        model = tiny.model()
    ours = make(
        og.Trainer,
        tmp_path,
        model,
        weights=source,
        processing_class=tiny.tokenizer(),
        data_collator=transformers.default_data_collator,
    )
    theirs = make(STOCK, tmp_path)
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"])
    result = outcome(ours)
    assert_same(result, stock)
    ours.save_model(tmp_path / "saved")
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").state_dict(), result[1])
    assert (tmp_path / "saved" / "tokenizer.json").exists()


def test_extends_another_subclass(tmp_path):
    class Both(og.Trainer, transformers.Seq2SeqTrainer):
        pass

    results = []
    for kind, options in ((Both, {"host_cache": "4MiB", "disk": tmp_path}), (transformers.Seq2SeqTrainer, {})):
        torch.manual_seed(0)
        sizes = {"vocab_size": tiny.VOCAB, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
        settings = {"max_steps": 2, "use_cpu": True, "report_to": "none", "save_strategy": "no", "learning_rate": 1e-2}
        args = transformers.Seq2SeqTrainingArguments(str(tmp_path), predict_with_generate=True, **settings)
        trainer = kind(model, args, train_dataset=rows(), **options)
        trainer.train()
        results.append((og.state_dict(model), trainer.predict(rows(2), max_new_tokens=3).predictions))
    assert_close(*results, rtol=0, atol=1e-4)


def test_model_init_starts_each_run_afresh(tmp_path):
    trainer = make(og.Trainer, tmp_path, arguments={"max_steps": 2}, model_init=lambda: tiny.model())
    assert_same(outcome(trainer), outcome(trainer), tolerance=0)


@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (lambda: tiny.model(attention_dropout=0.3), {"bf16": True}),
        (with_lora, {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}),
    ],
)
def test_resuming_gives_the_unbroken_run_and_pickles_nothing(build, arguments, tmp_path):
    arguments = arguments | {"save_strategy": "steps", "save_steps": 2}
    with mock.patch("torch.save", side_effect=AssertionError), mock.patch("torch.load", side_effect=AssertionError):
        expected = outcome(make(og.Trainer, tmp_path, build(), arguments))
        trainer = make(og.Trainer, tmp_path / "again", build(), arguments)
        assert_same(outcome(trainer, resume_from_checkpoint=str(tmp_path / "checkpoint-2")), expected, tolerance=0)


def test_a_save_that_was_cut_short_is_passed_over(tmp_path, monkeypatch, caplog):
    def fsync(descriptor, real=os.fsync):
        synced.add(os.fstat(descriptor).st_ino)
        real(descriptor)

    arguments, synced = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "eval_strategy": "no"}, set()
    monkeypatch.setattr(os, "fsync", fsync)
    expected = outcome(make(og.Trainer, tmp_path, None, arguments))
    last = tmp_path / "checkpoint-2" / "trainer_state.json"
    assert last.stat().st_ino in synced
    last.unlink()
    resumed = make(og.Trainer, tmp_path, None, arguments)
    assert_same(outcome(resumed, resume_from_checkpoint=True), expected, tolerance=0)
    assert f"Passing over {last.parent}" in caplog.text


def test_callbacks_stop_early_and_the_best_model_comes_back(tmp_path):
    arguments = {"save_strategy": "steps", "save_steps": 1, "eval_steps": 1, "save_total_limit": 1, "warmup_steps": 0}
    arguments |= {"load_best_model_at_end": True, "metric_for_best_model": "right"}

    def build(kind, folder):
        scores, stop = iter([0.5, 0.9, 0.7]), transformers.EarlyStoppingCallback(1)
        return make(kind, folder, None, arguments, callbacks=[stop], compute_metrics=lambda _: {"right": next(scores)})

    ours = build(og.Trainer, tmp_path / "ours")
    assert_same(outcome(ours), outcome(build(STOCK, tmp_path / "theirs")))
    assert (ours.state.best_global_step, ours.state.global_step) == (2, 3)


def _on_ranks(folder):
    with mock.patch.dict(os.environ):
        with pytest.raises(og.OutgrowError, match="use_cpu=True"):
            make(og.Trainer, folder, arguments={"use_cpu": False})
        arguments = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4}
        arguments |= {"save_strategy": "steps", "save_steps": 2}
        results = [outcome(make(og.Trainer, folder, None, arguments, train_dataset=rows(24), zero=z)) for z in (1, 3)]
        resumed = make(og.Trainer, folder / "again", None, arguments, train_dataset=rows(24), zero=2)
        return [*results, outcome(resumed, resume_from_checkpoint=str(folder / "checkpoint-2"))]


def test_two_ranks_give_the_result_of_one(tmp_path):
    expected = outcome(make(STOCK, tmp_path, train_dataset=rows(24)))
    for results in ranks.run(2, _on_ranks, tmp_path):
        for result in results:
            assert_same(result, expected)


@pytest.mark.parametrize(
    ("arguments", "options", "way_out"),
    [
        ({}, {"max_grad_norm": 1.0}, "TrainingArguments"),
        ({}, {"tensor_parallel": "auto"}, "zero=3"),
        ({}, {"memory": "lots"}, "memory"),
        ({"bf16": True}, {"precision": "fp16"}, "Keep one"),
        ({"bf16_full_eval": True}, {}, "bf16=True"),
        ({"optim": "adalomo"}, {}, "memory="),
        ({"save_only_model": True, "load_best_model_at_end": True, "save_strategy": "steps"}, {}, "save_only_model"),
    ],
)
def test_refuses_what_cannot_work(arguments, options, way_out, tmp_path):
    with pytest.raises(og.OutgrowError, match=way_out):
        make(og.Trainer, tmp_path, arguments=arguments, **options)


def test_refuses_what_would_silently_differ(tmp_path):
    model = tiny.model()
    trainer = make(og.Trainer, tmp_path, model, optimizers=(torch.optim.SGD(model.model.layers.parameters()), None))
    with pytest.raises(og.OutgrowError, match=r"lacks model\.embed_tokens"):
        trainer.train()
    trainer = make(og.Trainer, tmp_path)
    with pytest.raises(og.OutgrowError, match="weights="):
        trainer.train(resume_from_checkpoint=str(tiny.save(tmp_path / "model")))
    trainer.evaluate()
    trainer.args.max_grad_norm = 2.0
    with pytest.raises(og.OutgrowError, match="new Trainer"):
        trainer.train()


def test_a_transformers_that_lacks_a_private_method_is_refused_by_name(tmp_path, monkeypatch):
    overridden = {name for name in vars(og.Trainer) if name[0] == "_" != name[1] and hasattr(STOCK, name)}
    assert overridden == set(internals.TRAINER_METHODS)
    monkeypatch.delattr(STOCK, "_load_rng_state")
    with pytest.raises(og.OutgrowError, match=f"_load_rng_state, which transformers {transformers.__version__} lacks"):
        make(og.Trainer, tmp_path)
