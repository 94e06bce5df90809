"""Which lines of the surface a manual promises, and which breaks the changelog excuses.

``python -m tests.promises.promised`` prints the lines that the present manual promises.
"""

import re

from outboard import pytorch
from outboard.wire import WORKERS
from tests.promises.surface import REQUIRED, offered
from tests.support import ROOT

LANGUAGES = ("java", "node", "go")
_OPTIMIZERS = "|".join(
    name for name in pytorch.__all__ if hasattr(getattr(pytorch, name), "get_lr")
)
#: The manual shows these by referring to values.yaml, ``torch.optim`` and the workers' names.
_BY_REFERENCE = re.compile(
    rf"chart |outboard\.pytorch\.`({_OPTIMIZERS})`|variable `OUTBOARD_({'|'.join(WORKERS).upper()})"
)
_CODE = re.compile(r"```.*?```|`[^`]+`", re.DOTALL)


def words_in_code(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*|\w+(?:-\w+)*", " ".join(_CODE.findall(text))))


def _owner(line):
    return line.partition(":")[0]


def _parent(line):
    """The line of the function, command, class or module that this one belongs to."""
    if ":" in line:
        return _owner(line)
    return re.sub(r"([\w-]+)[. ]`?[\w-]+`?$", r"`\1`", line)


def promised(lines, pages):
    """The lines whose words all stand in the code of one page, of their own language."""
    words = {}
    for name, text in pages.items():
        languages = [each for each in LANGUAGES if re.search(rf"\b{each}", name)]
        for language in languages or [None]:
            words.setdefault(language, []).append(words_in_code(text))

    def is_shown(line):
        language = line.split()[0] if line.startswith(LANGUAGES) else None
        # An argument that was required all along is recorded, so that it never looks new.
        wanted = words_in_code(_owner(line) if line.endswith(REQUIRED) else line)
        return _BY_REFERENCE.match(line) or any(wanted <= page for page in words.get(language, ()))

    return list(filter(is_shown, lines))


def breaks(released, current):
    """What is lost or newly required. The loss of a whole stands for the loss of its parts."""
    released, current = set(released), set(current)
    lost = {line for line in released - current if not line.endswith(REQUIRED)}
    required = {line for line in current - released if line.endswith(REQUIRED)}
    return [f"gone: {line}" for line in sorted(lost) if _parent(line) not in lost - {line}] + [
        f"new: {line}" for line in sorted(required) if _owner(line) in released
    ]


def without_upgrade_step(found, changelog):
    """The breaks that no single item of the unreleased version's "Upgrading" list names in code."""
    unreleased = changelog.partition("\n## Unreleased\n")[2].partition("\n## ")[0]
    upgrading = unreleased.partition("\n### Upgrading\n")[2].partition("\n### ")[0]
    steps = [words_in_code(step) for step in upgrading.split("\n- ")[1:]]

    def names(each):
        return words_in_code(each) or {re.findall(r"\w+", each)[-2]}  # As in Model.__enter__.

    return [each for each in found if not any(names(each) <= step for step in steps)]


if __name__ == "__main__":
    paths = [ROOT / "README.md", *(p for p in ROOT.glob("docs/**/*.md") if p.parent.name != "rpc")]
    print(*promised(offered(), {path.stem: path.read_text() for path in paths}), sep="\n")
