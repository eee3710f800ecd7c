"""Indirect object identification: "Ann and Bob met. Bob gave a pen to" should go on with Ann."""

from collections.abc import Sequence

from steelyard.core.downloads import HubFile
from steelyard.core.errors import quote
from steelyard.core.rows import Row
from steelyard.tasks import ioi_starter
from steelyard.tasks.pairs import Pair
from steelyard.tasks.sources import refuse_unsent
from steelyard.tasks.task import Task

_REPO = "mib-bench/ioi"
_COMMIT = "e5f3468f3af4c0883be35cd3bced8c711c95d286"
_FILES = {"train": "train.json", "validation": "dev.json", "test": "test.json"}


def to_pairs(
    rows: Sequence[Row], *, counterfactual: str | None, verbatim: bool
) -> tuple[list[Pair], list[str]]:
    def pair(row: Row) -> Pair:
        prompts = row.text("prompt"), row.text(f"{counterfactual}_counterfactual.prompt")
        clean, other = prompts if verbatim else (prompt.strip() for prompt in prompts)
        # MIB asks the third name to match in length too, whichever counterfactual is used.
        names = tuple(
            " " + row.text(f"metadata.{role}").strip()
            for role in ("indirect_object", "subject", "random_c")
        )
        # A name that is spelled otherwise than in the prompt is another token, and no answer.
        if strays := [name[1:] for name in names[:2] if name[1:] not in clean]:
            raise row.error(
                f"the prompt does not hold the name {quote(strays[0])}, which 'metadata' gives "
                "as an answer"
            )
        return Pair(clean, other, names[0], names[1], alike=names, where=row.where)

    return [pair(row) for row in rows], []


TASK = Task(
    columns={"prompt": ()},
    to_pairs=to_pairs,
    check=refuse_unsent,
    counterfactuals=tuple(ioi_starter.COUNTERFACTUALS),
    official={split: HubFile(_REPO, _COMMIT, name) for split, name in _FILES.items()},
    official_rows={"train": 10_000, "validation": 10_000, "test": 1000},
    starter=ioi_starter.generate,
    credit="MIB (Mueller et al., 2025), MIT licence",
)
