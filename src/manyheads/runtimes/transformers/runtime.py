"""transformers runs every plan, with the files of `modeling/` where no stock config can hold it."""

from manyheads.plan import Plan
from manyheads.runtimes.runtime import Config, Runtime

BUNDLED_NOTICE = (
    "No stock config of this family can hold the new shape, so the result will be bundled. Both the model and "
    "its tokenizer then load with trust_remote_code=True, and the model does not run under generate_batch."
)


class Transformers(Runtime):
    name = "transformers"
    title = "transformers"

    def refusal(self, plan: Plan, config: Config) -> None:
        return None
