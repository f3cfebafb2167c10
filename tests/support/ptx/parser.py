"""The text of a kernel, as a list of instructions.

An operand is a Register, an Address, a Negation, a list of operands, or an int that holds a literal's bits.
"""

import re
import struct
from collections import ChainMap
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tests.support.ptx.faults import Unsupported
from tests.support.ptx.formats import TYPES

_IGNORED = re.compile(r"//.*|^\s*\.(?:loc|file)\s.*", re.MULTILINE)
_TOKEN = re.compile(r"\s*(?:(?P<mark>[{};])|(?P<label>[$\w]+):(?!:)|(?P<statement>[^;]+);)")
_STATEMENT = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^]]*\]|\{[^}]*\}|[^,\s][^,]*")
_DECLARATION = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.DOTALL)
_PARAMETER = re.compile(r"\.param\s+\.(\w+)[^,)]*?(\w+_param_\d+)")
SPECIAL_REGISTERS = ["%laneid", "%warpid", *(f"%{n}.{axis}" for n in ("tid", "ctaid", "nctaid") for axis in "xyz")]


class Register(NamedTuple):
    name: str
    bits: int


class Negation(NamedTuple):
    predicate: Register


class Address(NamedTuple):
    base: Register | int
    offset: int = 0
    # Where a TMA copy starts in its tensor.
    coordinates: list | None = None


@dataclass(slots=True)
class Instruction:
    guard: Register | Negation | None
    opcode: str
    # A branch has one: the number of its target.
    operands: list
    text: str


class Program(NamedTuple):
    name: str
    # The register that stands for each, and the name of its type.
    parameters: list[tuple[Register, str]]
    warps: int
    instructions: list[Instruction]


@lru_cache(maxsize=64)
def parse(ptx):
    code = _IGNORED.sub("", ptx.partition(".section")[0])
    header, body = code[code.index(".entry") :].split("{", 1)
    parameters = [(Register(name, 64), type_name) for type_name, name in _PARAMETER.findall(header)]
    names = {name: Register(name, 32) for name in SPECIAL_REGISTERS}
    names |= {register.name: register for register, _ in parameters}
    names["global_smem"] = 0
    names["_"] = Register("_", 64)
    threads = int(re.search(r"\.(?:reqntid|maxntid)\s+(\d+)", header)[1])
    return Program(re.search(r"\.entry\s+(\w+)", header)[1], parameters, threads // 32, _instructions(body, names))


def _instructions(body, names):
    instructions, branches = [], []
    # Inline assembly declares its registers and labels between braces.
    scope = ChainMap(names)
    for token in _TOKEN.finditer(body):
        mark, label, statement = token.groups()
        if mark == "{":
            scope = scope.new_child()
        elif mark == "}":
            scope = scope.parents
        elif label:
            scope[label] = len(instructions)
        elif statement and statement.startswith(".reg"):
            scope.update(_declared(statement, token.start()))
        elif statement and not statement.startswith("."):
            guard, opcode, operands = _STATEMENT.match(statement).groups()
            instruction = Instruction(guard and _operand(guard, scope), opcode, [], statement)
            instructions.append(instruction)
            if opcode.startswith("bra"):
                branches.append((instruction, operands.strip(), scope))
            else:
                instruction.operands = _operands(operands, scope)
    for instruction, label, scope in branches:
        instruction.operands = [scope[label]]
    return instructions


def _declared(statement, position):
    """The position tells apart registers of one name in two scopes."""
    type_name, listed = _DECLARATION.match(statement).groups()
    for entry in listed.split(","):
        stem, _, count = entry.strip().rstrip(">").partition("<")
        for name in [f"{stem}{number}" for number in range(int(count))] if count else [stem]:
            yield name, Register(f"{name}@{position}", TYPES[type_name].bits)


def _operands(text, scope):
    return [_operand(operand.strip(), scope) for operand in _OPERAND.findall(text)]


def _operand(text, scope):
    for names in scope.maps:
        if text in names:
            return names[text]
    if text[0] == "{":
        return _operands(text[1:-1], scope)
    if text[0] == "[":
        place, _, coordinates = text[1:-1].partition(",")
        base, _, offset = place.partition("+")
        corner = _operand(coordinates.strip(), scope) if coordinates else None
        return Address(_operand(base.strip(), scope), int(offset.strip() or "0", 0), corner)
    if text[0] == "!":
        return Negation(_operand(text[1:], scope))
    if "|" in text:
        return _operands(text.replace("|", ","), scope)
    return _literal(text.removeprefix("global_smem+")) % 2**64


def _literal(text):
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    try:
        if "." in text:
            return int.from_bytes(struct.pack("<f", float(text)), "little")
        return int(text.rstrip("U"), 0)
    except ValueError:
        raise Unsupported(f"the operand {text}") from None
