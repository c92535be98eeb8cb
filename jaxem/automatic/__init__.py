"""Finding `log_joint = h(x) + W(params, z) · φ(x)` in a function's jaxpr.

`graph` flattens the jaxpr, `rewriting` and `lookups` reduce it to sums, products and selections, and `splitting`
multiplies those out into `polynomials` of the data. `expansion` is the result, and `expanded` serves it as a form.

Every identity used either holds or gives a value that is not finite. Whoever uses an expansion must then ask the
function itself.
"""

from jaxem.automatic.expansion import Expansion, expand

__all__ = ["Expansion", "expand"]
