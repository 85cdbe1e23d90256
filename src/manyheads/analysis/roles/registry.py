"""Every role, in the order in which they are measured and shown. This file imports no torch.

To add one, write a module here with a function from a `RoleContext` to `Findings`, and add its line to `ROLES`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Role:
    title: str
    meaning: str  # what the score is
    measure: str  # `module:function` in this package. A function that several roles name runs once.
    needs_text: bool = False  # it is measured on the user's text, and not on probes of its own
    speciality: bool = True  # False where the role says that a head is inactive
    low: bool = False  # a score below the threshold earns it
    subject: str | None = None  # how a note that it was not measured begins, if not with its title
    # What the model reads. For images or sound, the function is given a `MediaContext`.
    media: tuple[str, ...] = ("text",)

    @property
    def adjective(self) -> str:
        """As in "a previous-token head"."""
        return self.title.lower().replace(" ", "-")


ROLES = {
    "previous_token": Role(
        "Previous token",
        "Mean attention to the token before, on random tokens.",
        "repeats:repeated_token_roles",
        subject="Positional, duplicate-token and induction heads were",
    ),
    "next_token": Role(
        "Next token", "Mean attention to the token after, on random tokens.", "repeats:repeated_token_roles"
    ),
    "fixed_offset": Role(
        "Fixed offset",
        "Mean attention at the best single offset other than one, on random tokens.",
        "repeats:repeated_token_roles",
    ),
    "duplicate_token": Role(
        "Duplicate token",
        "In a random run said twice, the second copy's attention to the same token in the first.",
        "repeats:repeated_token_roles",
    ),
    "induction": Role(
        "Induction",
        "In a random run said twice, the second copy's attention to the token that came next in the first.",
        "repeats:repeated_token_roles",
    ),
    "retrieval": Role(
        "Retrieval",
        "Asked for a value that a long text stated once, how often its largest weight is on the token to copy.",
        "retrieval:retrieval_role",
        needs_text=True,
        subject="Retrieval and the far past were",
    ),
    "rare_token": Role(
        "Rare token",
        "How often the largest weight falls on one of the sentence's two rarest tokens.",
        "rare_token:rare_token_role",
        needs_text=True,
    ),
    "syntactic": Role(
        "Syntactic",
        "For its best dependency relation, how often a word's most attended word is its partner.",
        "syntax:syntactic_role",
        subject="Syntax was",
    ),
    "bracket": Role(
        "Bracket matching",
        "A closing bracket's attention to its own opening one.",
        "bracket:bracket_role",
        subject="Bracket matching was",
    ),
    "coreference": Role(
        "Coreference",
        "How often a pronoun attends more to the right candidate than to the wrong one.",
        "coreference:coreference_role",
        subject="Coreference was",
    ),
    "name_mover": Role(
        "Name mover",
        "On indirect-object prompts, how much it directly raises the right name's logit over the wrong name's.",
        "name_movers:name_mover_roles",
        subject="Name movers were",
    ),
    "negative_name_mover": Role(
        "Negative name mover",
        "On indirect-object prompts, how much it directly lowers the right name's logit against the wrong name's.",
        "name_movers:name_mover_roles",
    ),
    "successor": Role(
        "Successor",
        "How often, of all the numbers, days, months or letters, it most raises the one after the one it was given.",
        "successor:successor_role",
    ),
    "local": Role(
        "Local",
        "How many patches away from its own a patch looks, on average. Low is local.",
        "local:local_role",
        low=True,
        media=("images",),
    ),
    "alignment": Role(
        "Alignment",
        "As the output is written, its attention to the matching place in the input.",
        "alignment:alignment_role",
        media=("text", "sound"),
    ),
    "sink": Role(
        "Sink",
        "Mean attention to the first token and to separators.",
        "inactive:sink_role",
        needs_text=True,
        speciality=False,
    ),
    "idle": Role(
        "Idle",
        "How much its output varies, against the residual stream. Low, with an importance near zero, is idle.",
        "inactive:idle_role",
        needs_text=True,
        speciality=False,
        low=True,
        media=("text", "images", "sound"),
    ),
}
