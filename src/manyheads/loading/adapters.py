"""PEFT adapters, such as LoRA. The model that one stands for is its base model with the adapter merged in."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from manyheads.errors import ManyheadsError
from manyheads.files.extras import import_extra
from manyheads.files.source import Source
from manyheads.models.kinds import AUTO_CLASSES

_AUTO_CLASS_OF_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_LABEL_WEIGHTS = (".classifier.weight", ".classifier.out_proj.weight", ".score.weight")
_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Adapter:
    name: str
    config: Any
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, source: Source) -> "Adapter":
        peft = import_extra("peft", f"the adapter {source.name}", extra="lora")
        arguments = {name: value for name, value in source.arguments.items() if value}
        with source.reading("adapter"):
            config = peft.PeftConfig.from_pretrained(source.location, **arguments)
            tensors = peft.load_peft_weights(source.location, device="cpu", **arguments)
        if config.is_prompt_learning:
            raise ManyheadsError(
                f"{source.name} is a learned prompt, which cannot be merged into weights; its base model "
                f"{config.base_model_name_or_path} has the same heads"
            )
        if not config.base_model_name_or_path:
            raise ManyheadsError(
                f"{source.name} does not say what it adapts; set base_model_name_or_path in its adapter_config.json"
            )
        return cls(source.name, config, tensors)

    @property
    def base(self) -> Source:
        return Source(self.config.base_model_name_or_path, self.config.revision)

    def configure(self, config: Any) -> None:
        """Give the base model's config the task head that the adapter was trained with."""
        if self.config.task_type:
            _, classes = AUTO_CLASSES[_AUTO_CLASS_OF_TASK[self.config.task_type]]
            architecture = classes.get(config.model_type)
        else:
            architecture = (self.config.auto_mapping or {}).get("base_model_class")
        if architecture:
            config.architectures = [architecture]
        for name, tensor in self.tensors.items():
            if name.endswith(_LABEL_WEIGHTS) and len(tensor) != config.num_labels:
                config.num_labels = len(tensor)

    def supplies(self, tensor_name: str) -> bool:
        return _PREFIX + tensor_name in self.tensors

    def merge_into(self, model: Any) -> Any:
        peft = import_extra("peft", f"the adapter {self.name}", extra="lora")
        self._resize_vocabulary(model)
        wrapped = peft.get_peft_model(model, self.config)
        report = peft.set_peft_model_state_dict(wrapped, self.tensors)
        lacking = [name for name in report.missing_keys if wrapped.base_model.prefix in name]
        if wrong := [*report.unexpected_keys, *lacking]:
            raise ManyheadsError(
                f"{self.name} does not fit {self.base.name}: only one of them has {wrong[0]}; set "
                "base_model_name_or_path in its adapter_config.json to the model that it was trained on"
            )
        return wrapped.merge_and_unload().eval().requires_grad_(True)

    def _resize_vocabulary(self, model: Any) -> None:
        """An adapter that was trained with added tokens holds the whole embedding."""
        embedding = model.get_input_embeddings()
        path = next(name for name, module in model.named_modules() if module is embedding)
        for name in (f"{_PREFIX}{path}.weight", f"{_PREFIX}{path}.base_layer.weight"):
            if name in self.tensors and len(self.tensors[name]) != len(embedding.weight):
                model.resize_token_embeddings(len(self.tensors[name]), mean_resizing=False)
