"""The contracts by which families, penalties, metrics, solvers and models are added."""

from jaxml._core.contracts import Bound, Model, Predictor, Problem, Solution, Solver, Work
from jaxml._data.designs import Design
from jaxml._data.rows import Data
from jaxml._input.domains import Domain
from jaxml._math.arrays import namespace
from jaxml._runtime.trees import frozen, static
from jaxml.families import Family
from jaxml.metrics._scoring import scoring
from jaxml.penalties._penalty import Face, Penalty
from jaxml.solvers._generic import Converging

__all__ = [
    "Bound",
    "Converging",
    "Data",
    "Design",
    "Domain",
    "Face",
    "Family",
    "Model",
    "Penalty",
    "Predictor",
    "Problem",
    "Solution",
    "Solver",
    "Work",
    "frozen",
    "namespace",
    "scoring",
    "static",
]
