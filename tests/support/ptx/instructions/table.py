"""The table of instructions. An entry takes an Opcode, and returns the function that executes it."""

from functools import cache
from typing import NamedTuple

from tests.support.ptx.faults import Unsupported
from tests.support.ptx.formats import TYPES

_ENTRIES = {}


class Opcode(NamedTuple):
    name: str
    # In order, and without their qualifiers: "shared" for "shared::cta".
    modifiers: list[str]
    types: list
    text: str

    def choice(self, table, default=None):
        """The table's value for the modifier that it has."""
        return next((table[modifier] for modifier in self.modifiers if modifier in table), default)


def instruction(*names, modifiers="", collective=False):
    """Any other modifier is unsupported. A collective instruction acts for a whole warp or block."""

    def register(build):
        _ENTRIES.update(dict.fromkeys(names, (build, modifiers.split(), collective)))
        return build

    return register


@cache
def decode(text):
    """The function, and whether it is collective. One that is unsupported raises only if it is reached."""
    words = [word.partition("::")[0] for word in text.split(".")]
    if words[0] in ("bra", "ret"):
        return None, False
    try:
        return _build(words, text)
    except Unsupported as error:
        reason = str(error)

    def refuse(warp, *operands):
        raise Unsupported(reason)

    return refuse, False


def _build(words, text):
    for length in range(len(words), 0, -1):
        if (name := ".".join(words[:length])) in _ENTRIES:
            break
    else:
        raise Unsupported(f"the instruction {text}")
    build, known, is_collective = _ENTRIES[name]
    modifiers = [word for word in words[length:] if word not in TYPES]
    # Shapes, such as m16n8k32, are for the entry to check.
    if unknown := [word for word in modifiers if word not in known and not ("SHAPE" in known and _is_shape(word))]:
        raise Unsupported(f"{unknown[0]} in {text}")
    return build(Opcode(name, modifiers, [TYPES[word] for word in words if word in TYPES], text)), is_collective


def _is_shape(word):
    return word[0].isdigit() or (word[0] in "mx" and word[1:2].isdigit())
