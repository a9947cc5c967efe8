"""Hugging Face's Trainer in 1 GiB: fine-tunes SmolLM2-135M on Python's language reference."""

from pydoc_data.topics import topics

import torch
import transformers

import outgrow as og

MODEL = "HuggingFaceTB/SmolLM2-135M"

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
ids = tokenizer(topics["specialnames"], verbose=False).input_ids
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(ids[: 44 * 128]).view(44, 128)]

with og.empty():  # takes no memory; weights= streams the values in
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(MODEL))

arguments = transformers.TrainingArguments(
    "run/trainer",
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=2e-4,
    num_train_epochs=1,
    logging_steps=2,
    save_strategy="no",
    use_cpu=True,
)
trainer = og.Trainer(
    model,
    arguments,
    train_dataset=rows[:40],
    eval_dataset=rows[40:],
    processing_class=tokenizer,
    data_collator=transformers.default_data_collator,
    memory="1GiB",
    weights=MODEL,
)
print(f"held-out loss {trainer.evaluate()['eval_loss']:.4f}")
trainer.train()
print(f"held-out loss {trainer.evaluate()['eval_loss']:.4f}")
trainer.save_model()
