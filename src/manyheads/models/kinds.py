"""What a model predicts, judged by its class."""

from enum import StrEnum
from typing import Any

import transformers
from transformers.models.auto import modeling_auto


class Kind(StrEnum):
    CAUSAL = "causal language model"
    MASKED = "masked language model"
    SEQ2SEQ = "sequence-to-sequence model"
    CLASSIFIER = "classifier"
    MULTI_LABEL = "multi-label classifier"
    REGRESSOR = "regression model"
    RANKER = "multiple-choice model"
    TAGGER = "token classifier"
    SPANS = "question-answering model"
    EMBEDDING = "model for embeddings"
    FEATURES = "model without a task head"


LANGUAGE_MODELS = (Kind.CAUSAL, Kind.MASKED, Kind.SEQ2SEQ)

# Each Auto class with its table of stock classes. A class in two tables takes the first.
AUTO_CLASSES = {
    "AutoModelForSeq2SeqLM": (Kind.SEQ2SEQ, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "AutoModelForSpeechSeq2Seq": (Kind.SEQ2SEQ, modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
    "AutoModelForCausalLM": (Kind.CAUSAL, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    # On text alone, a vision-language model is the language model inside it.
    "AutoModelForImageTextToText": (Kind.CAUSAL, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    "AutoModelForMaskedLM": (Kind.MASKED, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "AutoModelForSequenceClassification": (
        Kind.CLASSIFIER,
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    ),
    "AutoModelForImageClassification": (
        Kind.CLASSIFIER,
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    ),
    "AutoModelForTokenClassification": (
        Kind.TAGGER,
        modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    ),
    "AutoModelForQuestionAnswering": (Kind.SPANS, modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES),
    "AutoModelForMultipleChoice": (Kind.RANKER, modeling_auto.MODEL_FOR_MULTIPLE_CHOICE_MAPPING_NAMES),
    "AutoModelForNextSentencePrediction": (
        Kind.CLASSIFIER,
        modeling_auto.MODEL_FOR_NEXT_SENTENCE_PREDICTION_MAPPING_NAMES,
    ),
    "AutoModelForPreTraining": (Kind.MASKED, {"bert": "BertForPreTraining"}),
    "AutoModelForZeroShotImageClassification": (
        Kind.FEATURES,
        modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    ),
    "AutoModel": (Kind.FEATURES, modeling_auto.MODEL_MAPPING_NAMES),
}


def kind_of_class(name: str) -> Kind | None:
    for auto_name, (kind, classes) in AUTO_CLASSES.items():
        # Classes from a checkpoint's own code are in no table, but follow the naming habit.
        if name in classes.values() or (
            kind != Kind.FEATURES and name.endswith(auto_name.removeprefix("AutoModel"))
        ):
            return kind
    return None


def kind_of(model: Any) -> Kind:
    known = (kind_of_class(ancestor.__name__) for ancestor in type(model).__mro__)
    kind = next(filter(None, known), Kind.FEATURES)
    if kind == Kind.CAUSAL and model.config.is_encoder_decoder:
        return Kind.SEQ2SEQ
    if kind == Kind.CLASSIFIER and model.config.problem_type == "multi_label_classification":
        return Kind.MULTI_LABEL
    if kind == Kind.CLASSIFIER and (
        model.config.problem_type == "regression" or model.config.num_labels == 1
    ):
        return Kind.REGRESSOR
    return kind


def twin_class(stock: Any, model_type: str) -> Any:
    """The class of another family that has the same task head, or None."""
    for _, classes in AUTO_CLASSES.values():
        if stock.__name__ in classes.values() and model_type in classes:
            return getattr(transformers, classes[model_type])
    return None


def auto_class_name(model: Any) -> str:
    """The Auto class that loads this model with its task head."""
    names = [ancestor.__name__ for ancestor in type(model).__mro__]
    fitting = (
        auto for auto, (_, classes) in AUTO_CLASSES.items() for name in names if name in classes.values()
    )
    return next(fitting, "AutoModel")


def body_tensors(model: Any) -> set[str]:
    """The names of the tensors below the task head. A pooler counts as part of the head."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    return {
        key
        for key in model.state_dict()
        if key.startswith(prefix) and "pooler" not in key and "lm_head" not in key
    }
