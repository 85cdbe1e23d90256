"""Uses saved checkpoints as their users would, in a process that cannot import manyheads."""

import sys
from pathlib import Path

sys.modules["manyheads"] = None

import torch  # noqa: E402
import transformers  # noqa: E402

PIPELINES = {
    "AutoModelForCausalLM": ("text-generation", "The ferry", {"max_new_tokens": 3}),
    "AutoModelForMaskedLM": ("fill-mask", "The <mask> left", {}),
    "AutoModelForSequenceClassification": ("text-classification", "The ferry left", {}),
}


def use(folder, auto_name, inputs, expected):
    auto_class, trust = getattr(transformers, auto_name), {"trust_remote_code": any(folder.glob("*.py"))}
    model, report = auto_class.from_pretrained(folder, output_loading_info=True, **trust)
    assert not any(report.values()), report
    torch.testing.assert_close(model(**inputs).logits, expected)
    assert transformers.AutoTokenizer.from_pretrained(folder, **trust)("The ferry")["input_ids"]
    assert (
        transformers.AutoModel.from_pretrained(folder, **trust)(**inputs).last_hidden_state.isfinite().all()
    )
    if model.can_generate():
        assert model.generate(inputs["input_ids"][:1], max_new_tokens=3).numel()
    if auto_name in PIPELINES:
        task, text, options = PIPELINES[auto_name]
        assert transformers.pipeline(task, model=str(folder), **trust)(text, **options)

    ids = inputs["input_ids"][0]
    labels = 1 if auto_name.endswith("Classification") else ids
    arguments = transformers.TrainingArguments(
        folder.with_suffix(".log"),
        max_steps=2,
        learning_rate=0.01,
        use_cpu=True,
        save_strategy="no",
        gradient_checkpointing=True,
    )
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": labels}] * 2).train()
    trained = model.eval()(**inputs).logits
    assert not torch.allclose(trained, expected)
    model.save_pretrained(folder.with_suffix(".again"))
    again = auto_class.from_pretrained(folder.with_suffix(".again"), **trust)
    torch.testing.assert_close(again(**inputs).logits, trained)
    assert again.config.manyheads == model.config.manyheads


for name, case in torch.load(sys.argv[1]).items():
    print("using", name, flush=True)
    use(Path(sys.argv[1]).parent / name, *case)
print("all used")
