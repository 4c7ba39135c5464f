"""A finding's heading: the call, and what it gave against what was due.

It is cut from the message, so nothing but its own words may depend on how it comes out.
"""

import re
import textwrap

from subclass_lab.vocabulary.cells import Cell
from subclass_lab.vocabulary.outcomes import Outcome

_LENGTH = 150
_TRANSPORTS = {
    "deepcopy": "copy.deepcopy(x)",
    "copy": "copy.copy(x)",
    "pickle": "pickle.dumps(x)",
    "save": "torch.save(x, file)",
    "forking": "ForkingPickler.dumps(x)",
}
_LONG_ARGUMENTS = re.compile(r"(?<=\w)\(<[^`:]{70,}\)(?=`|:)")
_OPERANDS = re.compile(r", with \w+ = .*?[>)](?=: |, must |\)$)")
# An instance that is no plain matrix from the factory, such as a batch or a vector.
_UNUSUAL_OPERAND = re.compile(r", with (x = (?:[\w.]+\(|<instance \[\d+\]))")
_NOISE = re.compile(r"^on rank \d+ of \d+: |; underneath, .*|; it overrides `\w+`$")
_IN_A_PROGRAM = re.compile(r"(?s)(.*) \(in (.*)\)$")
_SAYS_SO = re.compile(r"[^:]* raises: ")
_EXPECTED = re.compile(r"(?:^|: )expected (.+?), got (.+?)(?: at \[[\d, ]*\])?(?:; (.* differ))?$")


def call_of(seen: Outcome) -> str:
    """The line of torch code that went wrong, if that is known."""
    if seen.call:
        return seen.call.code
    quoted = re.search(r"`([^`]*[(\[ ][^`]*)`", seen.message)
    ran = _IN_A_PROGRAM.match(_NOISE.sub("", seen.message)) if seen.ending == "raised" else None
    return ran[2].strip("`") if ran else quoted[1] if quoted else ""


def transport_of(cell: Cell) -> str | None:
    """The stock call by which a cell copies an instance."""
    words = [dict(cell.labels).get("transport"), *cell.check.partition(".")[2].split("-")]
    calls = (_TRANSPORTS[word] for word in words if word in _TRANSPORTS)
    return next(calls, None) if cell.reducer == "torch" else None


def heading_of(seen: Outcome, mistake: str | None, called: str | None, rule: str = "") -> str:
    """``mistake`` is what its cause says, and ``called`` the operator, if the message has none.

    ``rule`` is added where the symptom leaves open what was done, or what was due.
    """
    message = _NOISE.sub("", seen.message)
    said, ran = _OPERANDS.sub("", message), None
    if seen.ending == "raised" and not said.startswith("`") and not _SAYS_SO.match(said):
        ran = _IN_A_PROGRAM.match(said)
        call = (ran and ran[2]) or called
        call = f"`{call}`" if call and "`" not in call else call
        said = f"{call or 'it'} raises {ran[1] if ran else said}"
    else:
        said = _EXPECTED.sub(_as_a_sentence, said).replace("`, must ", "` must ")
        said = said.replace("`: its result cannot be read", "` gives what cannot be read")
        if "`" not in said and re.search(r"`[^`]*[(=][^`]*`", mistake or ""):
            return str(mistake)  # which has the call
        said = (
            f"`{called}`: {said}"
            if called and not re.search(rf"`|{re.escape(called)}", said)
            else said
        )
    said = _LONG_ARGUMENTS.sub("(...)", said)
    if operand := _UNUSUAL_OPERAND.search(message):
        closing = "...)" if operand[1].endswith("(") else ">"
        said = said.replace("` ", f"`, for {operand[1]}{closing}, ", 1)
    whole = textwrap.shorten(f"{mistake}: {said}" if mistake else said, _LENGTH, placeholder=" ...")
    is_complete = ran or not rule or " works, but " in said
    return whole if is_complete else f"{whole} (due: {_first_sentence(rule)})"


def _first_sentence(rule: str) -> str:
    sentence = re.split(r"\.(?: |$)", rule)[0]
    return re.sub(r"^[A-Z](?=[a-z]* )", lambda found: found[0].lower(), sentence)


def _as_a_sentence(found: re.Match[str]) -> str:
    due, got = (re.sub(r"-?\d+\.\d{5,}(e-?\d+)?", _rounded, found[n]) for n in (1, 2))
    due, got = (found[1], found[2]) if due == got else (due, got)
    got = f"shape {got}" if due.startswith("shape ") else got
    got = re.sub("^one on ", "a tensor on ", got)
    share = f" ({found[3]})" if found[3] else ""
    if re.fullmatch(r"`[^`]*`( under .*)?", found.string[: found.start()]):
        return f" gives {got}, not {due}{share}"
    return ": " * bool(found.start()) + f"expected {due}, got {got}{share}"


def _rounded(number: re.Match[str]) -> str:
    return f"{float(number[0]):.4g}"
