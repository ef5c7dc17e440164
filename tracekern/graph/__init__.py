"""The typed, jaxpr-style graph that tracing produces and the GPU backends compile."""

from tracekern.graph.core import Atom, Combine, Eqn, Graph, Literal, Number, Shape, Size, Var
from tracekern.graph.verify import verify

__all__ = ["Atom", "Combine", "Eqn", "Graph", "Literal", "Number", "Shape", "Size", "Var", "verify"]
