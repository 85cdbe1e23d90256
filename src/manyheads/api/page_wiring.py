"""A model's circuits as the page's plain data."""

from typing import Any

from manyheads.analysis.circuits.wiring import HeadCircuit, Partner, Wiring, WritesLittle

# The share of the heads that write least which must also matter least. Chance is a quarter.
_VERDICTS = ((0.9, "holds"), (0.7, "mostly holds"), (0.45, "partly holds"), (0.0, "does not hold"))


def wiring_data(wiring: Wiring) -> dict[str, Any]:
    return {
        "chance": wiring.chance,
        "notes": wiring.notes,
        "heads": {str(head): _circuit_data(circuit) for head, circuit in wiring.heads.items()},
        "induction_circuits": wiring.induction_circuits,
        "likeness": wiring.likeness,
        "writes_little": {
            name: {**vars(found), "verdict": _verdict(found)} for name, found in wiring.writes_little.items()
        },
    }


def _circuit_data(circuit: HeadCircuit) -> dict[str, Any]:
    def pairs(ports: dict[str, list[Partner]]) -> dict[str, Any]:
        return {port: [(each.head, each.score) for each in partners] for port, partners in ports.items()}

    return {**vars(circuit), "composes_with": pairs(circuit.composes_with), "feeds": pairs(circuit.feeds)}


def _verdict(found: WritesLittle) -> str:
    return next(words for least, words in _VERDICTS if found.unimportant >= least * found.quiet)
