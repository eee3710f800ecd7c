"""What a submission's scripts are allowed."""

import math
from dataclasses import dataclass

from steelyard.core.errors import SteelyardError


@dataclass(frozen=True, kw_only=True)
class CodePolicy:
    allowed: bool = True
    """If not, a submission that needs one is invalid, and none is run."""
    trusted: bool = False
    """Run them with all of the user's rights, and no limit on memory, in place of the sandbox."""
    private: bool = False
    """The data is secret. An error then names the script and repeats nothing that came from it,
    since any text or number of its choosing could spell out a prompt."""
    seconds: float = 30
    """For one step: importing a script, building a featurizer, or one batch."""
    memory_gb: float = 8
    output_kb: int = 1024
    """What one step may print."""

    def __post_init__(self) -> None:
        for name in ("seconds", "memory_gb", "output_kb"):
            if not 0 < getattr(self, name) < math.inf:
                raise SteelyardError(f"A script's limit of {name} must be a number above 0.")

    @property
    def flags(self) -> dict[str, object]:
        """As the command line spells what is not the default."""
        usual = CodePolicy()
        return {
            "trust_code": self.trusted,
            "private_data": self.private,
            "code_seconds": self.seconds != usual.seconds and self.seconds,
            "code_memory": self.memory_gb != usual.memory_gb and self.memory_gb,
        }
