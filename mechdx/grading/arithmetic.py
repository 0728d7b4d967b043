"""The equations that a text writes out, checked exactly; and its chain replayed with the errors put right.

What could be algebra, a change of unit or part of a longer expression is left unread: a false flag is the worse fault.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Context, Decimal
from fractions import Fraction
from itertools import pairwise
from math import trunc
from typing import NamedTuple

from mechdx.grading import numbers, phrases, spans
from mechdx.grading.expressions import MATH_KINDS, Program, Token, UnreadableError, program_of, tokens_of, value_of
from mechdx.grading.normalization import blank, plain

_NAMES = {"+": "addition", "-": "subtraction", "*": "multiplication", "/": "division", "^": "power"}
OPERATIONS = (*_NAMES.values(), "mixed")

_LINE = re.compile(r"[^\n]++(?:\n(?= {0,20}&?=)[^\n]++)*+")
"""A line, with any following lines that continue it from an equals sign."""
_EQUALS = re.compile(r"[=≈]|equal|\\approx")
CALCULATOR = re.compile(r"<<([^<>\n]{1,400})>>")
"""GSM8K's calculator note, as in <<6*7=42>>."""
_GOVERNED = re.compile(
    r"(?:\b(?:half|thirds?|quarters?|fourths?|fifths?|percent|roots?|square|cube|average|mean|double|twice|triple|times"
    r"|than|mod|modulo|log|ln|sin|cos|tan|sqrt|if|negative|(?<!')[b-z])(?: of| the| that)?|[%\d] of|[√∛|_'!%]"
    r"|\\(?!begin)[a-z]{2,12})[ $]{0,3}$",
    re.I,
)
"""What may stand just before an expression and apply to it: "half of", "sqrt", a variable, a LaTeX command."""
_GOES_ON = re.compile(
    r"(?!(?:km|kg|cm|mm|ml|mph|lbs?|oz|ft|hrs?|min)\b)[A-Za-z_√π]|[:,]\d| ?\\(?!text|end|q?quad)[a-z]| ?[√π]"
    r"| [b-fi-km-rt-z]\b| (?:squared|cubed|and an? (?:half|third|quarter))| ?[(\\]{0,2}p?mod\b| times [a-z]\b"
    r"| (?:hours?|minutes?|feet|foot|pounds?|years?|weeks?|days?|dollars?),? (?:and )?\d{1,3} (?:min|sec|inch|ounce|"
    r"month|day|hour|cent)| ?(?i:[ap]\.?m\b|o'clock)| in (?:binary|hex|octal|base)"
)
"""What may follow a result and show that it is not the whole value: a variable, "squared", "hours 20 min", "pm"."""
_NUMBERED = re.compile(r"(?:day|step|week|month|year|round|part|case|option) \d{1,4} - ", re.I)
_ASKS_WHOLE_NUMBER = re.compile(
    r"\b(?:round|remainder|left ?over|whole|full|complete|at least|at most|maximum|minimum|R ?\d|r ?\d)"
)
"""Wording that asks for a whole number, so that a result may be rounded either way."""
_DIFFERENCE = re.compile(r" (?:\w{1,20} )?(?:less|fewer|short|lower)\b")
_UNSPACED = re.compile(f"[{phrases.UNSPACED}]")
_COMMON_FACTORS = (12, 24, 60, 100, 1000)
_FACTORS = (*_COMMON_FACTORS, 3, 7, 16, 36, 52, 365, 3600, 5280)
"""Factors between units. A result that is off by one of them may be a conversion."""
_NAME = re.compile(r"[A-Za-z](?:_?\d{1,2})?")
_FRACTION_TAIL = ["over", "number"]
_NOISE = Fraction(1, 10**12)
"""The relative error of floating point that a stated decimal may have."""
_ROUGHLY = Fraction(1, 20)
"""The relative error that "≈" allows."""


class Equation(NamedTuple):
    """One link of a chain of equalities."""

    start: int
    stop: int
    program: Program
    """Its left side, in the terms in which the result is written."""
    stated: Fraction
    exact: Fraction
    holds: bool
    step: Fraction
    """The worth of the result's last digit."""
    left: str = ""
    """Its left side as it is written."""
    name: str = ""
    """What the chain that it opens defines: the A of "A = 3 + 4 = 7"."""
    formula: tuple[Token, ...] = ()
    """A side in names just before it: the A - B of "A - B = 7 - 2 = 5". Each name is a word, spelt in its `unit`."""

    @property
    def operation(self) -> str:
        used = {_NAMES[item] for item in self.program if isinstance(item, str) and item in _NAMES}
        return used.pop() if len(used) == 1 else "mixed"


def equations(text: str) -> list[Equation]:
    """Return a text's readable equations, in order. A calculator's `<<6*7=42>>` and the one around it count once."""
    text = plain(text)
    all_equations = []
    rounded: dict[Fraction, Fraction] = {}
    named: dict[str, Fraction] = {}
    for line in _LINE.finditer(text):
        if not _EQUALS.search(line[0]):
            continue
        for equation in _with_substitutions(_in_line(line[0]), named):
            if not equation.holds and rounded:  # 10/3 = 3.33, and then 3.33 * 300 = 1000
                with suppress(UnreadableError):
                    equation = equation._replace(
                        holds=_rounds_to(value_of(equation.program, rounded), equation.stated, equation.step)
                    )
            if equation.holds and equation.stated != equation.exact:
                rounded[equation.stated] = equation.exact
            all_equations.append(
                equation._replace(start=equation.start + line.start(), stop=equation.stop + line.start())
            )
    return all_equations


def replayed(
    steps: Sequence[Equation], result: Fraction, given: Collection[Fraction] = (), question: str = ""
) -> Fraction | None:
    """Return what `result` becomes if each error is corrected wherever later steps reuse it.

    A chain `A = e1 = e2 = v` is one value, whose true worth is that of its first side. Later chains reuse it by the
    name A, or as the number v. The result is None if a step then has no value.

    Args:
        steps: A text's equations, in order.
        result: The number that the text arrives at.
        given: Operands that are taken for the question's own numbers, and stay.
        question: A first side that is copied from it reuses nothing.
    """
    question = "".join(plain(question).split())
    corrected: dict[Fraction, Fraction] = {}
    swaps: dict[Fraction, Fraction] = {}
    named: dict[str, Fraction] = {}
    for chain in _chains(steps):
        first, last = chain[0], chain[-1]
        try:
            copied = "".join(first.left.split()) in question
            numeric = first.program if copied else _reusing(first.program, swaps)
            value = value_of(_substituted(first.formula, named) or numeric)
        except UnreadableError:
            return None
        if all(equation.holds for equation in chain):
            if value == first.exact:
                value = last.stated
            elif last.stated != last.exact and last.step:
                value = round(value / last.step) * last.step
        corrected[last.stated] = value
        if abs(last.stated) not in given and last.stated not in given:
            swaps[last.stated] = value
        if first.name:
            named[first.name] = value
    return corrected.get(result, result)


def _chains(steps: Sequence[Equation]) -> list[list[Equation]]:
    """Group equations into chains, in which each one's left side is the right side of the one before."""
    chains: list[list[Equation]] = []
    for equation in steps:
        if chains and equation.start < chains[-1][-1].stop and equation.exact == chains[-1][-1].stated:
            chains[-1].append(equation)
        else:
            chains.append([equation])
    return chains


def _substituted(formula: Sequence[Token], named: Mapping[str, Fraction]) -> Program:
    """Return a formula with a value for each name; nothing if one of them has none."""
    if not formula or any(token.kind == "word" and token.unit not in named for token in formula):
        return ()
    return program_of(
        [token._replace(kind="number", value=named[token.unit]) if token.kind == "word" else token for token in formula]
    )


def _with_substitutions(steps: Sequence[Equation], named: dict[str, Fraction]) -> Iterator[Equation]:
    """Yield a line's equations, and any false link such as "A - B = 20 - 32" where B is -32.

    Such a link is read only if it has the names' own numbers, since a name may have been given another value in
    words. `named` has the value that each name was last said to have, and takes this line's.
    """
    for chain in _chains(steps):
        first = chain[0]
        program = _substituted(first.formula, named)
        with suppress(UnreadableError):
            if program and _magnitudes(program) == _magnitudes(first.program) and value_of(program) != first.exact:
                span = (first.formula[0].start, first.start + len(first.left))
                link = Equation(*span, program, first.exact, value_of(program), False, Fraction(0))
                yield link._replace(name=first.name, formula=first.formula)
        yield from chain
        if first.name:
            named[first.name] = chain[-1].stated


def _magnitudes(program: Program) -> list[Fraction]:
    return [abs(item) for item in program if not isinstance(item, str)]


def _reusing(program: Program, swaps: Mapping[Fraction, Fraction]) -> Program:
    """Return a program with each earlier result replaced by its true worth.

    A program's operands have no sign, so a result of -14 comes back as 14, negated or subtracted.
    """
    swapped: list[Fraction | str] = []
    for item, following in pairwise((*program, "")):
        if not isinstance(item, str) and -item in swaps and (following == "~" or item not in swaps) and item:
            swapped.append(-swaps[-item])
        else:
            swapped.append(item if isinstance(item, str) else swaps.get(item, item))
    return tuple(swapped)


def written(value: Fraction) -> str:
    """Return a value as a whole number, or else as a decimal of at most 12 significant digits."""
    if value.denominator == 1:
        return str(value)
    return f"{Context(prec=12).divide(Decimal(value.numerator), Decimal(value.denominator)):f}"


def _in_line(line: str) -> list[Equation]:
    """Return a line's equations, merging each calculator note with the equation that is written around it."""
    notes = list(CALCULATOR.finditer(line)) if "<<" in line else []
    if not notes:
        return list(_equations_in(line))
    prose = {equation.start: equation for equation in _equations_in(blank(line, [note.span() for note in notes]))}
    around = iter(list(prose.values()))
    merged = []
    outer = next(around, None)
    for note in notes:
        while outer and outer.stop <= note.start():
            outer = next(around, None)
        if outer and outer.start < note.start() and outer.holds:
            continue
        inner = next(_equations_in(note[1]), None)
        if inner is None:
            continue
        inner = inner._replace(start=note.start(), stop=note.end(), formula=())
        if outer and outer.start < note.start() and prose.pop(outer.start, None):
            # "40 * 20 = <<40*20*.01=8>>8" only abbreviates what was calculated.
            abbreviates = _operands(outer) <= _operands(inner) and _rounds_to(inner.exact, outer.stated, outer.step)
            abbreviates &= "%" not in outer.program or _operands(outer) != _operands(inner)
            # What the calculator got right may then be rounded either way, or be given as a difference without sign.
            gap = abs(abs(outer.exact) - abs(outer.stated))
            if inner.holds and inner.exact == outer.exact and (not gap or gap < outer.step):
                outer = outer._replace(holds=True)
            inner = inner._replace(start=outer.start, stop=outer.stop) if abbreviates and not outer.holds else outer
        merged.append(inner)
    return sorted([*merged, *prose.values()])


def _operands(equation: Equation) -> set[Fraction]:
    return {item for item in equation.program if not isinstance(item, str)}


def _equations_in(line: str) -> Iterator[Equation]:
    """Yield an equation for each equals sign that has readable arithmetic on both sides."""
    tokens = tokens_of(line, 0, len(line))
    breaks = [-1, *(at for at, token in enumerate(tokens) if token.kind not in MATH_KINDS), len(tokens)]
    for (before, sign), (_, after) in pairwise(pairwise(breaks)):
        if tokens[sign].kind not in ("equals", "about"):
            continue
        left = _balanced(tokens[before + 1 : sign], "open")
        right = _balanced(tokens[sign + 1 : after], "close")
        if len(left) < 3 or not right or _GOES_ON.match(line, right[-1].stop):
            continue
        opens = before < 0 or tokens[before].kind in ("equals", "about")
        if not opens and _is_governed(line, tokens[before], tokens[before + 1]):
            continue
        with suppress(UnreadableError):
            equation = _check_equation(line, left, right, tokens[sign].kind == "about")
            equation = equation._replace(left=line[left[0].start : left[-1].stop])
            yield _with_names(equation, line, tokens, before) if left[0] is tokens[before + 1] else equation


def _with_names(equation: Equation, line: str, tokens: list[Token], sign: int) -> Equation:
    """Return an equation with the name and the formula that it is set equal to, if the token at `sign` is an "="."""
    while sign > 0 and tokens[sign].kind == "equals":
        side = _side_in_names(line, tokens, sign)
        if not any(token.kind == "word" for token in side):
            break
        if len(side) == 1:
            return equation._replace(name=side[0].unit)
        with suppress(UnreadableError):
            program_of([token._replace(kind="number") if token.kind == "word" else token for token in side])
            equation = equation._replace(formula=tuple(side))
        sign -= len(side) + 1
    return equation


def _side_in_names(line: str, tokens: list[Token], stop: int) -> list[Token]:
    """Return the run of arithmetic and one-letter names that ends before the token at `stop`."""
    side: list[Token] = []
    for at in range(stop - 1, -1, -1):
        token = tokens[at]
        if token.kind == "word" and _NAME.fullmatch(line, token.start, token.stop):
            if side and side[-1].kind == "word":  # the s of "let's A"
                break
            side.append(token._replace(unit=line[token.start : token.stop]))
        elif token.kind in MATH_KINDS:
            side.append(token)
        else:
            break
    return side[::-1]


def _is_governed(line: str, before: Token, first: Token) -> bool:
    """Return whether the expression is the tail of a longer one: "half of 4 + 2", "x - 3 + 4", "f(2) + 1"."""
    if first.kind == "minus":
        symbol = before.kind == "word" and before.stop - before.start == 1
        return symbol or before.stop == first.start or line[first.stop] == " " or line[before.stop - 1].isdigit()
    if _NUMBERED.fullmatch(line, before.start, min(first.stop + 3, len(line))):
        return True
    if before.kind == "word" and before.stop == first.start and not _UNSPACED.match(line, before.start):
        return True
    return bool(_GOVERNED.search(line, max(first.start - 24, 0), first.start))


def _balanced(side: list[Token], loose: str) -> list[Token]:
    """Cut a side off at a bracket that opens before the equation or closes after it, as `loose` says."""
    outward = side[::-1] if loose == "open" else side
    depth = 0
    for at, token in enumerate(outward):
        if token.kind in ("open", "close"):
            depth += -1 if token.kind == loose else 1
        if depth < 0:
            return side[len(side) - at :] if loose == "open" else side[:at]
    if loose == "close" and depth:  # an aside in words: "= 7 (2 are red)"
        at = max(at for at, token in enumerate(side) if token.kind == "open")
        return side[:at] if at and side[at - 1].stop < side[at].start else side
    return side


def _check_equation(line: str, left: list[Token], right: list[Token], roughly: bool) -> Equation:
    """Return the equation of two sides, with whether it holds. Raise `UnreadableError` if that cannot be told."""
    program = program_of(left)
    if not any(isinstance(item, str) and item in _NAMES for item in program):
        raise UnreadableError
    results = [token for token in right if token.kind == "number"]
    exact = value_of(program)
    stated = value_of(program_of(right))
    step = results[0].step if len(results) == 1 else Fraction(0)
    span = (left[0].start, right[-1].stop)
    if len(results) == 1 and results[0].percent:
        program = (*program, Fraction(100), "*")
        exact *= 100
        stated *= 100
    equation = Equation(*span, program, stated, exact, True, step)
    if _rounds_to(exact, stated, step) or (roughly and abs(exact - stated) <= _ROUGHLY * abs(exact)):
        return equation
    for other in _other_readings(left, results):
        with suppress(UnreadableError):
            if _rounds_to(value := value_of(other), stated, step):
                return equation._replace(program=other, exact=value)
    if step == 1 and abs(exact - stated) < 1 and _ASKS_WHOLE_NUMBER.search(line, max(span[0] - 80, 0), span[1] + 80):
        return equation
    if exact == -stated and _DIFFERENCE.match(line, span[1]):
        return equation
    if len(results) > 1 and right[0].kind == "number":  # "3 + 4 = 7 * 2 = 14" runs on from its result
        lead = right[0]
        running = equation._replace(stop=lead.stop, stated=lead.value, step=lead.step)
        if _rounds_to(exact, lead.value, lead.step):
            return running
        if len(program) == 3 and lead.value not in program and [token.kind for token in right[1:]] != _FRACTION_TAIL:
            equation = running
    if _is_doubtful(line, left, results[0], equation):
        raise UnreadableError
    return equation._replace(holds=False)


def _rounds_to(exact: Fraction, stated: Fraction, step: Fraction) -> bool:
    """Return whether `stated` is `exact`, rounded to its digits. From two decimals on, the rest may be cut off."""
    if exact == stated:
        return True
    gap = abs(exact - stated)
    if 2 * gap <= step or (step < 1 and gap <= _NOISE * abs(exact)):
        return True
    return 0 < 100 * step <= 1 and trunc(exact / step) * step == stated


def _other_readings(left: list[Token], results: list[Token]) -> Iterator[Program]:
    """Yield what a loosely written left side may have been meant as."""
    operands = [token for token in left if token.kind == "number"]
    program = program_of(left)
    with suppress(UnreadableError):
        yield program_of(left, tight=True)
    if results[0].percent:  # 20/80 * 100 = 25%
        yield program
    elif all(token.percent for token in operands):  # 100% - 20% = 80
        yield (*program, Fraction(100), "*")
    if any(token.scale > 1 for token in (*operands, *results)):  # 2 * 3 = 6 million
        yield (*program_of(left, scaled=False), Fraction(results[0].scale), "*")
    for at, token in enumerate(left[1:-3], 1):  # a dash that is punctuation
        if token.kind == "minus" and left[at - 1].unit:
            yield program_of(left[at + 1 :])


def _is_doubtful(line: str, left: list[Token], result: Token, equation: Equation) -> bool:
    """Return whether an equation that is false as it stands may be meant otherwise."""
    operands = [token for token in left if token.kind == "number"]
    if spans.denied(line, equation.start, equation.stop) or line.startswith("?", equation.stop):
        return True
    unit = _unit_of(line, result)
    units = {_unit_of(line, token) for token in operands}
    if any(token.kind in ("plus", "minus") for token in left):
        named = {token.unit.rstrip("s") for token in operands} - {""}
        if len(named) > 1 or len(units - {None}) > 1 or (named and unit and unit not in units):
            return True  # 2 hours + 30 minutes; 2 adults + 3 children = $31
        if "*" not in program_of(left) and len({token.percent for token in operands}) > 1:
            return True  # 80 + 10% = 88
    if (unit or units != {None}) and units - {None} != {unit} and equation.exact and equation.stated:
        factors = _FACTORS if unit and units != {None} else _COMMON_FACTORS
        converted = (value for factor in factors for value in (equation.exact * factor, equation.exact / factor))
        rounding = equation.step if equation.step < 1 else Fraction(0)
        return any(_rounds_to(value, equation.stated, rounding) for value in converted)
    return False


def _unit_of(line: str, token: Token) -> str | None:
    """Return a number's unit of measure, if it has a common one."""
    if line[max(token.start - 420, 0) : token.start].rstrip(" ").endswith(("$", "€", "£")):  # past a blanked note
        return "dollar"
    if token.unit:
        return numbers.with_unit(f" {token.unit}", None, 0, 0).unit
    return numbers.with_unit(line, None, token.start, token.stop).unit
